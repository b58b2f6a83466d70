"""Wrappers around the private interfaces of other libraries, where no public interface does the job.

Each interface is looked up when it is used, so importing this module imports none of those libraries. A missing
interface raises `UnsupportedVersion`, so that a rename in a nightly build is not reported as a failure of the compiler.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from harness.core.errors import UnsupportedVersion

_COUNTERS = "torch._dynamo.utils:counters"


def _unsupported(name: str) -> UnsupportedVersion:
    library = name.replace(":", ".").partition(".")[0]
    version = import_module(library).__version__
    return UnsupportedVersion(f"torchderby does not support {library} {version}: it lacks {name.replace(':', '.')}")


def require(name: str) -> Any:
    """Import and return the object named `module` or `module:attribute.attribute`, or raise `UnsupportedVersion`."""
    module, _, attributes = name.partition(":")
    try:
        target = import_module(module)
    except ModuleNotFoundError as error:
        if "." not in str(error.name) or not f"{module}.".startswith(f"{error.name}."):
            raise  # The library itself, or a dependency of it, is not installed.
        raise _unsupported(name) from error
    for attribute in filter(None, attributes.split(".")):
        if not hasattr(target, attribute):
            raise _unsupported(name)
        target = getattr(target, attribute)
    return target


@contextmanager
def replaced(name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute for the duration of the context. `name` has the form that `require` takes."""
    require(name)
    with mock.patch(name.replace(":", "."), replacement):
        yield


def dispatch_mode() -> Any:
    """Return `TorchDispatchMode`, the base class of contexts that intercept every operator.

    This also checks for the attributes that `schema_of` and `view_base` read inside such a context.
    """
    for name in ("torch:ops.aten._to_copy.default._schema.is_mutable", "torch:Tensor._base"):
        require(name)
    return require("torch.utils._python_dispatch:TorchDispatchMode")


def schema_of(operator: Any) -> Any:
    """Return an operator's schema, or None for a Python function or a higher-order operator such as `torch.cond`."""
    return getattr(operator, "_schema", None)


def version_of(tensor: Any) -> int:
    """Return a number that rises whenever the tensor is written to."""
    return int(tensor._version)


def forward_hooks(module: Any) -> list[Any]:
    return list(module._forward_hooks.values())


def forward_pre_hooks(module: Any) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def view_base(tensor: Any) -> Any:
    """Return the tensor that `tensor` is a view of, or None if it is not a view."""
    return getattr(tensor, "_base", None)


def shape_guards(length: Any) -> list[Any]:
    """Return what the export that a symbolic length belongs to assumed about its symbols, as SymPy expressions.

    They include the assumptions that the exporter deferred to run-time assertions.
    """
    require("torch.fx.experimental.symbolic_shapes:ShapeEnv.replace")
    environment = length.node.shape_env
    deferred = [check for checks in environment.deferred_runtime_asserts.values() for check in checks]
    return [environment.replace(guard.expr) for guard in (*environment.guards, *deferred)]


def bounds_of(expression: Any, spans: Mapping[Any, tuple[int, int]]) -> Any:
    """Return an expression's `lower` and `upper` bound, given the least and the greatest value of each symbol.

    Return None if torch's interval arithmetic has no rule for one of the expression's functions.
    """
    ranges = require("torch.utils._sympy.value_ranges:ValueRanges")
    bound = require("torch.utils._sympy.value_ranges:bound_sympy")
    try:
        return bound(expression, {symbol: ranges(*span) for symbol, span in spans.items()})
    except (KeyError, AttributeError, NotImplementedError):
        return None


def as_python(expression: Any) -> str:
    """Return Python source for one of torch's SymPy expressions. Functions are named without their module."""
    source = require("torch.utils._sympy.printers:PythonPrinter")().doprint(expression)
    return re.sub(r"\b(torch\._?sym_|math\.)", "", source)


def cast_operator() -> Any:
    """Return the ATen operator that `Tensor.to` runs."""
    return require("torch:ops.aten._to_copy.default")


def type_assertion_operator() -> Any:
    """Return the ATen operator that `torch.export` inserts to assert a tensor's type."""
    return require("torch:ops.aten._assert_tensor_metadata.default")


@contextmanager
def torchvision_without_download() -> Iterator[None]:
    """Make torchvision build the network for a set of trained weights without downloading or loading the weights.

    That network can differ from the untrained network, for example by having frozen batch norms, and torchvision has
    no argument that asks for the architecture alone.
    """
    with (
        replaced("torchvision.models:WeightsEnum.get_state_dict", lambda *_, **__: {}),
        replaced("torch.nn:Module.load_state_dict", lambda *_, **__: None),
    ):
        yield


def without_maskless_attention() -> AbstractContextManager[None]:
    """Return a context that turns off ONNX Script's fusion of grouped-query attention, which drops the padding mask."""
    return replaced("onnxscript.rewriter.ort_fusions._core:fuse_gqa", lambda *_, **__: 0)


def watch_safetensors(opened: Callable[[Any], None]) -> None:
    """Patch safetensors to call `opened` with the name of each file that it opens.

    safetensors opens its files in Rust, so Python's audit hooks do not see them.
    """
    safe_open = require("safetensors.torch:safe_open")

    def watched(filename: Any, *arguments: Any, **keywords: Any) -> Any:
        opened(filename)
        return safe_open(filename, *arguments, **keywords)

    for module in ("safetensors", "safetensors.torch"):
        vars(require(module))["safe_open"] = watched


def replace_asv_step_solver(solve: Callable[..., Any]) -> None:
    """Replace the solver of asv's step detection, because asv has no setting for the penalty per step."""
    require("asv.step_detect:solve_potts_autogamma")
    require("asv.step_detect").solve_potts_autogamma = solve


def _config(module: str, settings: Iterable[str]) -> Any:
    """Return a configuration module, after checking that it has each of `settings`."""
    for setting in settings:
        require(f"{module}:{setting}")
    return require(module)


def compiled_graphs() -> int:
    """Return how many graphs Dynamo has compiled in this process, without spending seconds to import Dynamo."""
    if "torch._dynamo" not in sys.modules:
        return 0
    return int(require(_COUNTERS)["stats"]["unique_graphs"])


def require_graph_counter() -> None:
    """Raise `UnsupportedVersion` unless Dynamo keeps the counter that `compiled_graphs` reads.

    Call this before trusting a count of 0, because a renamed counter also reads 0.
    """
    if "unique_graphs" not in inspect.getsource(require("torch._dynamo.output_graph")):
        raise _unsupported(f"{_COUNTERS}['stats']['unique_graphs']")


def graph_breaks() -> int:
    """Return the number of graphs that ended early, plus the number of frames that Dynamo did not compile.

    Dynamo's own counter of graph breaks is not used, because it misses the breaks at branches.
    """
    frames = require(_COUNTERS)["frames"]
    return len(require("torch._dynamo.utils:graph_break_reasons")) + int(frames["total"] - frames["ok"])


def break_stack(graph: Any) -> list[Any]:
    """Return the frames of the model's code at the break that ended one of Dynamo's graphs, or [] if no break did."""
    require("torch._dynamo.output_graph:GraphCompileReason")
    reason = graph.compile_subgraph_reason
    return list(reason.user_stack) if reason.graph_break else []


def recompilations() -> int:
    """Return how many times Dynamo has compiled a frame that it had compiled before."""
    return int(sum(count - 1 for count in require("torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER").values()))


def reached_recompile_limit() -> bool:
    return any("recompile limit" in reason.lower() for reason in require(_COUNTERS)["unimplemented"])


def forbid_eager_fallback(at_recompile_limit: bool) -> None:
    """Make Dynamo raise a compiler's error instead of falling back to eager.

    With `at_recompile_limit`, Dynamo also raises when it reaches its recompile limit.
    """
    config = _config("torch._dynamo.config", ("suppress_errors", "fail_on_recompile_limit_hit"))
    config.suppress_errors = False
    config.fail_on_recompile_limit_hit = at_recompile_limit


def maybe_mark_dynamic(tensor: Any, axis: int) -> None:
    require("torch._dynamo:maybe_mark_dynamic")(tensor, axis)


def require_inductor_options(names: Iterable[str]) -> None:
    """Raise `UnsupportedVersion` unless Inductor has each of these options.

    The Inductor backend's runtime.py sets the options, but cannot import this module to check them.
    """
    _config("torch._inductor.config", names)


def inductor_options() -> dict[str, Any]:
    """Return the current value of each of Inductor's options, by name."""
    return dict(require("torch._inductor.config:get_config_copy")())


def precompile_headers(enabled: bool) -> None:
    """Turn the precompiling of C++ headers on or off, without Inductor's own option, which changes the cache keys."""
    current = require("torch._inductor.codecache:_precompile_header")
    codecache = require("torch._inductor.codecache")
    original = vars(codecache).setdefault("_original_precompile_header", current)
    codecache._precompile_header = original if enabled else lambda *_, **__: None


def omit_addresses() -> None:
    """Patch Inductor to leave memory addresses out of the source of its C++ wrapper.

    Inductor writes the addresses of constants into comments, and the addresses of fusion functions into the messages
    of assertions. The source is the wrapper's cache key, so every new process would compile the wrapper again.
    """
    name = "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu"
    require(f"{name}.write_constant")
    require(name).write_constant = lambda self, constant, hashed: self.header.writeline(f"// {constant}")
    codecache = require("torch._inductor.codecache")
    original = vars(codecache).setdefault("_original_write", require("torch._inductor.codecache:write"))

    def write(content: str | bytes, extension: str, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(content, str) and extension.endswith("cpp"):
            content = re.sub(r" at 0x[0-9a-f]+>", ">", content)
        return original(content, extension, *arguments, **keywords)

    codecache.write = write


def cache_graphs_with_packed_weights() -> None:
    """Patch Inductor's graph cache to accept a frozen graph whose weights oneDNN has packed.

    Inductor refuses such a graph because packed weights cannot be pickled. The patch is safe because the cache never
    stores a frozen weight: the key has only the weight's type and shape, and the values come from the graph that is
    being compiled.
    """
    codecache = require("torch._inductor.codecache")
    is_frozen = require("torch._inductor.codecache:is_frozen_param")
    name = "torch._inductor.codecache:FxGraphCachePickler"
    reduce = vars(codecache).setdefault("_original_reduce_tensor", require(f"{name}._reduce_tensor"))

    def reduce_tensor(pickler: Any, tensor: Any) -> Any:
        if tensor.is_mkldnn and is_frozen(tensor):
            return str, (f"packed {tensor.dtype} {tensor.shape}",)
        return reduce(pickler, tensor)

    require(name)._reduce_tensor = reduce_tensor
    if validator := getattr(codecache, "CacheabilityValidator", None):  # Older releases have no validator.
        check = vars(codecache).setdefault("_original_check_tensor", validator.check_tensor)
        validator.check_tensor = staticmethod(lambda tensor: None if is_frozen(tensor) else check(tensor))


@contextmanager
def around_compiling(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `before` and `after` around each of Dynamo's compilations of a frame."""
    compile_frame = require(name := "torch._dynamo.convert_frame:_compile")

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        before()
        try:
            return compile_frame(*arguments, **keywords)
        finally:
            after()

    with replaced(name, wrapped):
        yield


def around_kernel_timing(context: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """Return a context within which Inductor enters `context` whenever it times a kernel on a GPU."""
    benchmark = require(name := "torch._inductor.runtime.benchmarking:benchmarker.benchmark_gpu")

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        with context():
            return benchmark(*arguments, **keywords)

    return replaced(name, wrapped)


def cuda_graph_logger() -> logging.Logger:
    """Return the logger to which Inductor writes its reason for skipping a CUDA graph."""
    return logging.getLogger(require("torch._inductor.cudagraph_utils").__name__)


def compile_aot_package(program: Any, path: Path) -> None:
    require("torch._inductor:aoti_compile_and_package")(program, package_path=str(path))


def load_aot_package(path: Path, documented: bool) -> Any:
    """Load an AOTInductor package, and return a function that takes the input tensors.

    With `documented`, this uses PyTorch's documented loader, which first probes the CPU for about 15 seconds.
    Otherwise it calls the underlying C++ loader directly.
    """
    if documented:
        return require("torch._inductor:aoti_load_package")(str(path))
    name = "torch._C:_aoti.AOTIModelPackageLoader"
    require(f"{name}.boxed_run")
    try:
        loader = require(name)(str(path), "model", False, 1, -1)
    except TypeError as error:
        raise _unsupported(f"{name}(path, name, single_threaded, runners, device_index)") from error
    return lambda *tensors: loader.boxed_run(list(tensors))
