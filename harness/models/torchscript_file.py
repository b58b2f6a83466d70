"""A model from a file that `torch.jit.save` wrote."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from harness.backends import needs
from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload
from harness.data import pickles, synthetic, tensor_files
from harness.models import inputs
from harness.models.load_context import LoadContext

_SIDE = 224


def _examples(context: LoadContext, module: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """What the user's data may mean; then noise of the shapes that it was traced with; then a picture."""
    if context.data and context.data.modality == "tensors":
        content = tensor_files.read(path := context.data.folder / context.data.files[0])
        count = len(content.keys() - set(tensor_files.LABELS))
        names = inputs.parameters_of(module)
        given = tensor_files.for_inputs(content, [name for name in names if name in content] or names[:count], path)
        tensors = [one.float() if one.is_floating_point() else one for one in given]
        yield from ([one[:1] if one.ndim else one for one in tensors], [one[None] for one in tensors], tensors)
    if traced := pickles.traced_inputs(Path(str(context.spec.file))):
        # Only 0 and 1 are valid as an index, a mask and a type alike.
        yield [
            torch.randn(shape).to(kind) if kind.is_floating_point else (torch.rand(shape) < 0.75).to(kind)
            for kind, shape in traced
        ]
    if context.spec.size or (context.data and context.data.modality == "pictures"):
        yield [synthetic.images(0, 1, context.spec.size or (_SIDE, _SIDE)) / 255]


def load(context: LoadContext) -> Workload:
    if lacking := needs.torchscript():
        raise BadInput(lacking)

    def module() -> torch.nn.Module:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            loaded: torch.nn.Module = torch.jit.load(context.spec.file, map_location="cpu")
        return loaded.eval()

    try:
        tried = module()
    except (RuntimeError, ValueError) as error:
        raise BadInput(f"it is truncated, or from a newer PyTorch ({one_line(error)})") from error
    for example in _examples(context, tried):
        with suppress(RuntimeError), torch.no_grad():
            tried(*(tensor.clone() for tensor in example))
            return Workload(module=module(), inputs=tuple(tensor.clone() for tensor in example))
    raise BadInput(
        "it holds no example that it runs; give one with --data FILE.npz, or --size if it takes pictures, "
        "or load it in a FILE.py whose build() gives one"
    )
