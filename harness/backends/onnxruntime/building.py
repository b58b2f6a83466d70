"""Write ONNX Runtime's artefact: a graph, and how to set up a session for it."""

import json
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.backends import cuda_graphs
from harness.backends.onnxruntime import fusion, runtime
from harness.backends.onnxruntime.runtime import SessionSetup
from harness.core.backend import Settings
from harness.core.errors import CannotRun
from harness.core.recipes import EXPORT_REPORT

SAVED_GRAPH, CHANNELS_LAST = "saved_graph", "cuda.prefer_nhwc"  # additions of its recipes
SWITCHES = {"enable_cpu_mem_arena": bool, "enable_mem_pattern": bool, "enable_mem_reuse": bool}
CONFIG_ENTRIES = ("session.", "optimization.", "mlas.")
FOR_CUDA = "cuda."
HALF = ("fp16", "bf16")

_OPTIMISED = "optimised.onnx"
_DATA_DEPENDENT = ("If", "Loop", "Scan", "NonZero", "Compress", "NonMaxSuppression")
_IN_INTEGERS = (
    *("QLinearConv", "QLinearMatMul", "QGemm", "QAttention", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
)
_NO_KERNEL = ("NOT_IMPLEMENTED", "Provider type for")  # in its errors for an operator that no provider takes


def setup_for(file: str, settings: Settings, optimise: bool) -> SessionSetup:
    """Sort the options by where ONNX Runtime takes them."""
    if settings.device != "cuda" and any(name.startswith("cuda") and on for name, on in settings.options.items()):
        raise ValueError("its CUDA options would change nothing on a CPU; leave them out, or pass --device cuda")
    texts = {name: str(int(value) if isinstance(value, bool) else value) for name, value in settings.options.items()}
    cuda = {"prefer_nhwc": str(int(settings.uses(CHANNELS_LAST)))}
    cuda |= {name.removeprefix(FOR_CUDA): text for name, text in texts.items() if name.startswith(FOR_CUDA)}
    # Turning TF32 off keeps its convolutions off the tensor cores at every precision, so that is done only for fp32.
    cuda |= {"use_tf32": str(int(settings.precision in ("tf32", *HALF)))}
    entries = {name: text for name, text in texts.items() if name.startswith(CONFIG_ENTRIES)}
    if settings.chained and settings.recipe:  # or one session's threads would spin on the cores that the next needs
        entries.setdefault("session.force_spinning_stop", "1")
    return SessionSetup(
        file=file,
        optimise=optimise,
        switches={name: value for name, value in settings.options.items() if name in SWITCHES},
        entries=entries,
        provider=cuda if settings.device == "cuda" else {},
    )


def write_setup(setup: SessionSetup, folder: Path) -> None:
    (folder / runtime.RECIPE).write_text(json.dumps(asdict(setup)))


def copy_model(source: Path, folder: Path) -> None:
    for file in filter(Path.is_file, source.parent.iterdir()):  # with its external weights
        if file.name != EXPORT_REPORT:
            shutil.copyfile(file, folder / file.name)


def _open(source: Path, settings: Settings, options: Any) -> None:
    setup = setup_for(source.name, settings, optimise=True)
    runtime.create_session(source.parent, setup, settings.device, settings.threads, options)


def _optimise(source: Path, settings: Settings, folder: Path) -> Any:
    """Write the optimised graph, and return it without its weights."""
    import onnx

    options = runtime.library().SessionOptions()
    options.optimized_model_filepath = str(folder / _OPTIMISED)
    # One ONNX file holds 2 GB at most.
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.data")
    _open(source, settings, options)
    return onnx.load(folder / _OPTIMISED, load_external_data=False).graph


def _require_session(source: Path, settings: Settings) -> None:
    """Open the graph as it came. Many operators have no kernel for bf16, which is a limit and not a failure."""
    try:
        _open(source, settings, runtime.library().SessionOptions())
    except Exception as error:
        if settings.precision == "bf16" and any(words in str(error) for words in _NO_KERNEL):
            cause = str(error).rpartition("was false. ")[2].strip().removesuffix(".")
            raise CannotRun(f"ONNX Runtime lacks a bf16 kernel for this model ({cause}); use fp16.") from error
        raise


def _planned_graph(source: Path, settings: Settings) -> Any | None:
    """Return the graph that a session would run, or None if a session works but cannot write that graph."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _optimise(source, settings, Path(scratch))
    except Exception:
        _require_session(source, settings)
        return None


def _on_the_cpu(graph: Any) -> list[str]:
    """Return the operators for which values are copied to the host or from it, in a graph that was placed on a GPU."""
    copied = {name for node in graph.node if node.op_type == "MemcpyToHost" for name in node.output}
    copied |= {name for node in graph.node if node.op_type == "MemcpyFromHost" for name in node.input}
    beside = (node.op_type for node in graph.node if not copied.isdisjoint([*node.input, *node.output]))
    return sorted({kind for kind in beside if not kind.startswith("Memcpy")})


def _constant_outputs(graph: Any) -> list[int]:
    constants = {tensor.name for tensor in graph.initializer}
    return [place for place, value in enumerate(graph.output) if value.name in constants]


def _for_cuda(setup: SessionSetup, graph: Any | None, settings: Settings) -> SessionSetup:
    """Add a CUDA graph if one is wanted and can be captured, and a note on what runs on the CPU."""
    captures = cuda_graphs.wanted(settings)
    if graph is None:
        return replace(setup, cuda_graph=captures)
    on_cpu = _on_the_cpu(graph)
    notes = [f"ONNX Runtime leaves the GPU for {', '.join(on_cpu)}."] if on_cpu else []
    if captures and (on_cpu or any(node.op_type in _DATA_DEPENDENT for node in graph.node)):
        cause = "a part of it runs on the CPU" if on_cpu else "its shapes or its branches depend on the data"
        notes.append(cuda_graphs.give_up(settings, "ONNX Runtime cannot capture a CUDA graph", cause))
        captures = False
    return replace(setup, cuda_graph=captures, host_outputs=_constant_outputs(graph) if captures else [], notes=notes)


def _require_integers(graph: Any) -> None:
    """A QDQ pattern that it has no kernel for is computed in floats, with no warning."""
    if not any(node.op_type.startswith(_IN_INTEGERS) for node in graph.node):
        raise RuntimeError("ONNX Runtime has no integer kernel for any layer of this graph, so it would run in fp32")


def _write_graph(source: Path, settings: Settings, folder: Path) -> SessionSetup:
    saves_graph = settings.uses(SAVED_GRAPH)
    graph = _optimise(source, settings, folder) if saves_graph else _planned_graph(source, settings)
    if settings.precision == "int8" and graph is not None:
        _require_integers(graph)
    if saves_graph:
        return setup_for(_OPTIMISED, settings, optimise=False)
    copy_model(source, folder)
    setup = setup_for(source.name, settings, optimise=True)
    return _for_cuda(setup, graph, settings) if settings.device == "cuda" else setup


def build(source: Path, settings: Settings, folder: Path) -> None:
    if fusion.suits(settings) and settings.uses(fusion.OPTION):
        with tempfile.TemporaryDirectory() as scratch:
            fusion.write(source, fused := Path(scratch, source.name))
            setup = replace(_write_graph(fused, settings, folder), notes=[fusion.NOTE])
    else:
        setup = _write_graph(source, settings, folder)
    write_setup(setup, folder)
