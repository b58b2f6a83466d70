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
from harness.core.mix import LAYERS, WEIGHTS
from harness.core.recipes import EXPORT_REPORT

# The additions of ONNX Runtime's recipes.
SAVED_GRAPH = "saved_graph"
CHANNELS_LAST = "cuda.prefer_nhwc"

# The options that are attributes of SessionOptions, with their types.
SWITCHES = {"enable_cpu_mem_arena": bool, "enable_mem_pattern": bool, "enable_mem_reuse": bool}
CONFIG_ENTRIES = ("session.", "optimization.", "mlas.")  # the prefixes of options that are session config entries
FOR_CUDA = "cuda."  # the prefix of the CUDA provider's options
HALF = ("fp16", "bf16")

_OPTIMISED = "optimised.onnx"
_DATA_DEPENDENT = ("If", "Loop", "Scan", "NonZero", "Compress", "NonMaxSuppression")
_IN_INTEGERS = (
    *("QLinearConv", "QLinearMatMul", "QGemm", "QAttention", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
)
_NO_KERNEL = ("NOT_IMPLEMENTED", "Provider type for")  # words in the error for an operator that has no kernel


def setup_for(file: str, settings: Settings, optimise: bool) -> SessionSetup:
    """Return the session's set-up, with each of the user's options in the place where ONNX Runtime takes it."""
    if settings.device != "cuda" and any(name.startswith("cuda") and value for name, value in settings.options.items()):
        raise ValueError("its CUDA options would change nothing on a CPU; leave them out, or pass --device cuda")
    options_as_text = {
        name: str(int(value) if isinstance(value, bool) else value) for name, value in settings.options.items()
    }
    cuda_options = {"prefer_nhwc": str(int(settings.uses(CHANNELS_LAST)))}
    cuda_options |= {
        name.removeprefix(FOR_CUDA): text for name, text in options_as_text.items() if name.startswith(FOR_CUDA)
    }
    # With TF32 off, convolutions avoid the tensor cores at every precision, so TF32 stays on for fp16 and bf16.
    cuda_options |= {"use_tf32": str(int(settings.precision in ("tf32", *HALF)))}
    entries = {name: text for name, text in options_as_text.items() if name.startswith(CONFIG_ENTRIES)}
    if settings.interleaved or (settings.chained and settings.recipe):
        # An idle session's threads would spin on cores that PyTorch or a generation's other session needs.
        entries.setdefault("session.force_spinning_stop", "1")
    if settings.mix.int8_method in (LAYERS, WEIGHTS):
        # This optimiser would join a quantised product with its bias into a Gemm, which then runs in floats.
        entries.setdefault("optimization.disable_specified_optimizers", "MatMulAddFusion")
    return SessionSetup(
        file=file,
        optimise=optimise,
        switches={name: value for name, value in settings.options.items() if name in SWITCHES},
        entries=entries,
        provider=cuda_options if settings.device == "cuda" else {},
    )


def write_setup(setup: SessionSetup, folder: Path) -> None:
    (folder / runtime.RECIPE).write_text(json.dumps(asdict(setup)))


def copy_model(source: Path, folder: Path) -> None:
    """Copy an ONNX file and its external weights into `folder`."""
    for file in filter(Path.is_file, source.parent.iterdir()):
        if file.name != EXPORT_REPORT:
            shutil.copyfile(file, folder / file.name)


def _open(source: Path, settings: Settings, options: Any) -> None:
    setup = setup_for(source.name, settings, optimise=True)
    runtime.create_session(source.parent, setup, settings.device, settings.threads, options)


def _optimise(source: Path, settings: Settings, folder: Path) -> Any:
    """Write the optimised graph into `folder`, and return the graph without its weights."""
    import onnx

    options = runtime.library().SessionOptions()
    options.optimized_model_filepath = str(folder / _OPTIMISED)
    # The weights go into a separate file, because an ONNX file holds at most 2 GB.
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.data")
    _open(source, settings, options)
    return onnx.load(folder / _OPTIMISED, load_external_data=False).graph


def _require_session(source: Path, settings: Settings) -> None:
    """Raise unless a session can open the exported graph.

    Many operators have no bf16 kernel. That is a known limit, so it raises `CannotRun`, and the row is unavailable.
    """
    try:
        _open(source, settings, runtime.library().SessionOptions())
    except Exception as error:
        if settings.precision == "bf16" and any(words in str(error) for words in _NO_KERNEL):
            cause = str(error).rpartition("was false. ")[2].strip().removesuffix(".")
            lacking = "ONNX Runtime lacks a bf16 kernel for this model"
            raise CannotRun(f"{lacking} ({cause}); use fp16.", redacted=f"{lacking}; use fp16.") from error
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
    """Return the operators that run on the CPU in a graph for a GPU, judging by the copies to and from the host."""
    copied = {name for node in graph.node if node.op_type == "MemcpyToHost" for name in node.output}
    copied |= {name for node in graph.node if node.op_type == "MemcpyFromHost" for name in node.input}
    operators = (node.op_type for node in graph.node if not copied.isdisjoint([*node.input, *node.output]))
    return sorted({operator for operator in operators if not operator.startswith("Memcpy")})


def _constant_outputs(graph: Any) -> list[int]:
    """Return the positions of the outputs that are constants."""
    constants = {tensor.name for tensor in graph.initializer}
    return [position for position, value in enumerate(graph.output) if value.name in constants]


def _for_cuda(setup: SessionSetup, graph: Any | None, settings: Settings) -> SessionSetup:
    """Return `setup` with a CUDA graph if it is wanted and can be captured, and a note on operators left to the CPU."""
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
    """Raise unless the optimised graph has an integer operator.

    ONNX Runtime silently computes a quantised layer in floats if it has no integer kernel for the layer.
    """
    if not any(node.op_type.startswith(_IN_INTEGERS) for node in graph.node):
        raise RuntimeError("ONNX Runtime has no integer kernel for any layer of this graph, so it would run in fp32")


def _write_graph(source: Path, settings: Settings, folder: Path) -> SessionSetup:
    """Write the optimised or the exported graph into `folder`, and return the set-up of a session for that graph."""
    saves_graph = settings.uses(SAVED_GRAPH)
    graph = _optimise(source, settings, folder) if saves_graph else _planned_graph(source, settings)
    if settings.computes_in_integers and graph is not None:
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
