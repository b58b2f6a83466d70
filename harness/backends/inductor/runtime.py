"""Run a module through torch.compile. The artefact is Inductor's cache, which saves most of the time of compiling."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

RECIPE = "recipe.json"


def use_cache(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


def configure(options: Mapping[str, Any]) -> None:
    """Set Inductor's options for the whole process. Dynamo would not see them in `torch.compile(options=...)`."""
    from torch._inductor import config

    if not shutil.which("openssl"):  # Inductor runs openssl to hash the C++ headers that it precompiles.
        config.cpp_cache_precompile_headers = False
    for name, value in options.items():
        setattr(config, name, value)


def allow_many_parts() -> None:
    """Let Dynamo compile one class's code for any number of modules, each at its own fixed shapes."""
    from torch._dynamo import config

    config.recompile_limit = config.accumulated_recompile_limit
    config.automatic_dynamic_shapes = False


def compiled(module: torch.nn.Module, mode: str | None) -> Any:
    """Return the module under torch.compile.

    Dynamo normally leaves the outermost module's hooks out of its graph, and so would compute any outputs that a hook
    drops.
    """
    from torch._dynamo import config

    with config.patch(wrap_top_frame=config.wrap_top_frame or hasattr(module, "torchderby_drops_outputs")):
        return torch.compile(module, mode=mode)


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    """Load a saved folder, and return a function from a list of input tensors to the outputs."""
    cache = folder.absolute() / "artefact"
    recipe = json.loads((cache / RECIPE).read_bytes())
    use_cache(cache)
    if recipe["interleaved"]:
        allow_many_parts()
    flat = torch.load(folder / "model.pt", weights_only=False)  # The file holds the model's code too.
    flat.module = compiled(flat.module, recipe["mode"])
    free_axes = [
        (entry["position"], axis)
        for entry in json.loads((folder / "interface.json").read_bytes())["inputs"]
        for axis, (least, most) in enumerate(zip(entry["least"], entry["most"], strict=True))
        if least < most
    ]
    seen_shapes: set[tuple[torch.Size, ...]] = set()

    def run(inputs: list[torch.Tensor]) -> Any:
        if (shapes := tuple(tensor.shape for tensor in inputs)) not in seen_shapes:  # A new shape may compile.
            seen_shapes.add(shapes)
            use_cache(cache)  # The process may have loaded another model since the last call.
            configure(recipe["options"])
            for position, axis in free_axes:
                torch._dynamo.maybe_mark_dynamic(inputs[position], axis)
        return flat(*inputs)

    return run
