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
_ONLY_CONVERT = ("Reformat", "NoOp", "Scale", "Shuffle")  # kinds of layer that take int8 without computing in it


def _nms_notes(trt: Any, network: Network) -> Iterator[str]:
    for layer in network.layers("NMS"):
        layer.__class__ = trt.INMSLayer  # the bindings' way to cast
        scores = tuple(layer.get_input(1).shape)[1:]
        if -1 in scores or math.prod(scores) > layer.topk_box_limit:
            yield (
                f"TensorRT's NMS looks only at a picture's best {layer.topk_box_limit:,} candidates, "
                "so with a low --score it can lose boxes."
            )


def _recipe(trt: Any, network: Network, settings: Settings) -> dict[str, Any]:
    """How to run the engine. One that must wait for its own results, or reads sizes on the host, cannot be captured."""
    notes, captures = list(dict.fromkeys(_nms_notes(trt, network))), cuda_graphs.wanted(settings)
    if captures and (network.shape_inputs() or network.layers("NMS", "NON_ZERO", "CONDITION")):
        cause = "its shapes or its branches depend on the data"
        notes.append(cuda_graphs.give_up(settings, "TensorRT cannot capture a CUDA graph", cause))
        captures = False
    return {"cuda_graph": captures, "outputs": network.output_names(), "notes": notes}


def build_engine(trt: Any, model: Path, settings: Settings, folder: Path, strict: bool) -> None:
    if library := settings.options.get("plugin_library"):
        shutil.copyfile(library, folder / runtime.PLUGINS)
    logger = runtime.create_logger(trt)
    runtime.register_plugins(trt, logger, folder)
    network = Network(trt, logger, model)
    (folder / runtime.RECIPE).write_text(json.dumps(_recipe(trt, network, settings)))
    config = network.config(settings.precision == "tf32", settings.options)
    earlier = settings.options.get("timing_cache")
    timings = config.create_timing_cache(Path(earlier).read_bytes() if earlier else b"")
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
        raise logger.failure("use the timing cache")
    if settings.precision == "int8":  # or the engine does not record its layers' types
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    plan = network.build(config, network.profile(settings.shapes, settings.integers), strict)
    (folder / runtime.ENGINE).write_bytes(plan)
    (folder / TIMING_CACHE).write_bytes(timings.serialize() or b"")


def require_integers(trt: Any, folder: Path) -> None:
    """TensorRT computes a quantised layer in floats if it has no kernel for it, and gives no warning."""
    logger = runtime.create_logger(trt)
    loader = trt.Runtime(logger)  # it must outlive the engine
    if (engine := loader.deserialize_cuda_engine((folder / runtime.ENGINE).read_bytes())) is None:
        raise logger.failure("load the engine")
    layers = json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))[
        "Layers"
    ]
    computing = (layer for layer in layers if layer.get("LayerType") not in _ONLY_CONVERT)
    if not any("Int8" in json.dumps(layer.get("Inputs")) for layer in computing):
        raise RuntimeError("TensorRT has no integer kernel for any layer of this graph, so it would run in fp32")
