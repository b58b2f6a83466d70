"""Write TensorRT's artefact: the engine, its timing cache, the user's plug-ins, and how to run it."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.backends import cuda_graphs
from harness.backends.tensorrt import runtime
from harness.backends.tensorrt.network import Network
from harness.core.backend import Settings

TIMING_CACHE = "timing.cache"
_ONLY_CONVERT = ("Reformat", "NoOp", "Scale", "Shuffle")  # layer types that take int8 but do not compute in it


def _nms_notes(trt: Any, network: Network) -> Iterator[str]:
    """Yield a note for each NMS layer that may get more candidate boxes than TensorRT considers."""
    for layer in network.layers("NMS"):
        layer.__class__ = trt.INMSLayer  # This is how TensorRT's bindings cast a layer to its subclass.
        scores_shape = tuple(layer.get_input(1).shape)[1:]
        if -1 in scores_shape or math.prod(scores_shape) > layer.topk_box_limit:
            yield (
                f"TensorRT's NMS looks only at an image's best {layer.topk_box_limit:,} candidates, "
                "so with a low --score it can lose boxes."
            )


def _recipe(trt: Any, network: Network, settings: Settings) -> dict[str, Any]:
    """Return the contents of recipe.json, which tells the runtime how to run the engine.

    A CUDA graph cannot capture an engine that waits for its own intermediate results, or that reads sizes on the host.
    """
    notes = list(dict.fromkeys(_nms_notes(trt, network)))
    captures = cuda_graphs.wanted(settings)
    if captures and (network.shape_inputs() or network.layers("NMS", "NON_ZERO", "CONDITION")):
        cause = "its shapes or its branches depend on the data"
        notes.append(cuda_graphs.give_up(settings, "TensorRT cannot capture a CUDA graph", cause))
        captures = False
    return {"cuda_graph": captures, "outputs": network.output_names(), "notes": notes}


def build_engine(trt: Any, model: Path, settings: Settings, folder: Path, strict: bool) -> None:
    """Build an engine from the ONNX file `model`, and write the artefact into `folder`.

    With `strict`, the build fails if TensorRT warns that the engine cannot serve every shape.
    """
    if library := settings.options.get("plugin_library"):
        shutil.copyfile(library, folder / runtime.PLUGINS)
    logger = runtime.create_logger(trt)
    runtime.register_plugins(trt, logger, folder)
    network = Network(trt, logger, model)
    (folder / runtime.RECIPE).write_text(json.dumps(_recipe(trt, network, settings)))
    config = network.config(settings.precision == "tf32", settings.options)
    timing_cache_file = settings.options.get("timing_cache")
    timings = config.create_timing_cache(Path(timing_cache_file).read_bytes() if timing_cache_file else b"")
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
        raise logger.failure("use the timing cache")
    if settings.precision == "int8":  # `require_integers` needs the engine to record its layers' types.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    plan = network.build(config, network.profile(settings.shapes, settings.integers), strict)
    (folder / runtime.ENGINE).write_bytes(plan)
    (folder / TIMING_CACHE).write_bytes(timings.serialize() or b"")


def require_integers(trt: Any, folder: Path) -> None:
    """Raise unless the engine in `folder` has a layer that computes in int8.

    TensorRT silently computes a quantised layer in floats if it has no integer kernel for the layer.
    """
    logger = runtime.create_logger(trt)
    loader = trt.Runtime(logger)  # The runtime must outlive the engine, so it needs a variable.
    if (engine := loader.deserialize_cuda_engine((folder / runtime.ENGINE).read_bytes())) is None:
        raise logger.failure("load the engine")
    description = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    layers = json.loads(description)["Layers"]
    computing = (layer for layer in layers if layer.get("LayerType") not in _ONLY_CONVERT)
    if not any("Int8" in json.dumps(layer.get("Inputs")) for layer in computing):
        raise RuntimeError("TensorRT has no integer kernel for any layer of this graph, so it would run in fp32")
