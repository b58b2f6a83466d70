"""The private interfaces of other libraries that have no public replacement.

Each is looked up when it is used. If it is missing, `UnsupportedVersion` is raised, so that a rename in a nightly build
is not reported as a failure of the compiler. Importing this module imports none of those libraries.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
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
    """The object that is named as `module` or as `module:attribute.attribute`."""
    module, _, attributes = name.partition(":")
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        if "." not in str(error.name) or not f"{module}.".startswith(f"{error.name}."):
            raise  # the library is not installed, or one that it needs is not
        raise _unsupported(name) from error
    for attribute in filter(None, attributes.split(".")):
        if not hasattr(found, attribute):
            raise _unsupported(name)
        found = getattr(found, attribute)
    return found


@contextmanager
def replaced(name: str, replacement: Any) -> Iterator[None]:
    """Within this, the attribute that is named as for `require` is `replacement`."""
    require(name)
    with mock.patch(name.replace(":", "."), replacement):
        yield


def dispatch_mode() -> Any:
    """The base class of contexts that see every operator. The functions below it are for use within one."""
    for name in ("torch:ops.aten._to_copy.default._schema.is_mutable", "torch:Tensor._base"):
        require(name)
    return require("torch.utils._python_dispatch:TorchDispatchMode")


def schema_of(operator: Any) -> Any:
    """None for an operator with graphs inside, such as `torch.cond`, and for a Python function."""
    return getattr(operator, "_schema", None)


def view_base(tensor: Any) -> Any:
    """The tensor that this is a view of, or None."""
    return getattr(tensor, "_base", None)


def cast_operator() -> Any:
    """What `Tensor.to` runs."""
    return require("torch:ops.aten._to_copy.default")


def type_assertion_operator() -> Any:
    """What `torch.export` inserts to pin a tensor's type."""
    return require("torch:ops.aten._assert_tensor_metadata.default")


@contextmanager
def torchvision_without_download() -> Iterator[None]:
    """Within this, asking for trained weights builds the network for them, but downloads and loads nothing.

    Such a network may differ from an untrained one, in frozen norms for example, and no argument asks for that alone.
    """
    with (
        replaced("torchvision.models:WeightsEnum.get_state_dict", lambda *_, **__: {}),
        replaced("torch.nn:Module.load_state_dict", lambda *_, **__: None),
    ):
        yield


def without_maskless_attention() -> AbstractContextManager[None]:
    """Within this, ONNX Script does not fuse grouped-query attention, since its rule for that drops a padding mask."""
    return replaced("onnxscript.rewriter.ort_fusions._core:fuse_gqa", lambda *_, **__: 0)


def watch_safetensors(opened: Callable[[Any], None]) -> None:
    """Have `opened` called with each file's name. safetensors opens them in Rust, where no audit hook sees it."""
    safe_open = require("safetensors.torch:safe_open")

    def watched(filename: Any, *arguments: Any, **keywords: Any) -> Any:
        opened(filename)
        return safe_open(filename, *arguments, **keywords)

    for module in ("safetensors", "safetensors.torch"):
        vars(require(module))["safe_open"] = watched


def replace_asv_step_solver(solve: Callable[..., Any]) -> None:
    """asv has no setting for the penalty of a step."""
    require("asv.step_detect:solve_potts_autogamma")
    require("asv.step_detect").solve_potts_autogamma = solve


def _config(module: str, settings: Iterable[str]) -> Any:
    for setting in settings:
        require(f"{module}:{setting}")
    return require(module)


def compiled_graphs() -> int:
    """How many graphs Dynamo has compiled in this process. It does not import Dynamo, which takes seconds."""
    if "torch._dynamo" not in sys.modules:
        return 0
    return int(require(_COUNTERS)["stats"]["unique_graphs"])


def require_graph_counter() -> None:
    """Call this before trusting that `compiled_graphs` is 0, since a counter that was renamed reads 0 too."""
    if "unique_graphs" not in inspect.getsource(require("torch._dynamo.output_graph")):
        raise _unsupported(f"{_COUNTERS}['stats']['unique_graphs']")


def graph_breaks() -> int:
    """Count the graphs that ended early and the frames that Dynamo gave up. Its own counter misses branches."""
    frames = require(_COUNTERS)["frames"]
    return len(require("torch._dynamo.utils:graph_break_reasons")) + int(frames["total"] - frames["ok"])


def recompilations() -> int:
    """How often Dynamo has compiled a frame that it had compiled before."""
    return int(sum(count - 1 for count in require("torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER").values()))


def reached_recompile_limit() -> bool:
    return any("recompile limit" in reason.lower() for reason in require(_COUNTERS)["unimplemented"])


def forbid_eager_fallback(at_recompile_limit: bool) -> None:
    """Make Dynamo raise after a compiler's error, and if asked at the recompile limit, where it would run eager."""
    config = _config("torch._dynamo.config", ("suppress_errors", "fail_on_recompile_limit_hit"))
    config.suppress_errors = False
    config.fail_on_recompile_limit_hit = at_recompile_limit


def maybe_mark_dynamic(tensor: Any, axis: int) -> None:
    require("torch._dynamo:maybe_mark_dynamic")(tensor, axis)


def require_inductor_options(names: Iterable[str]) -> None:
    """Call this before Inductor's runtime file sets them, since that file cannot import this module."""
    _config("torch._inductor.config", names)


def inductor_options() -> dict[str, Any]:
    """The value of each of Inductor's settings."""
    return dict(require("torch._inductor.config:get_config_copy")())


def precompile_headers(enabled: bool) -> None:
    """Turn the precompiling of C++ headers on or off. Inductor's own setting for that changes its cache keys."""
    current = require("torch._inductor.codecache:_precompile_header")
    codecache = require("torch._inductor.codecache")
    original = vars(codecache).setdefault("_original_precompile_header", current)
    codecache._precompile_header = original if enabled else lambda *_, **__: None


def omit_addresses() -> None:
    """Keep addresses out of the C++ wrapper's source, which is its cache key, or every new process compiles it again.

    It has those of constants in comments, and those of fusion functions in the messages of assertions.
    """
    name = "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu"
    require(f"{name}.write_constant")
    require(name).write_constant = lambda self, constant, hashed: self.header.writeline(f"// {constant}")
    codecache = require("torch._inductor.codecache")
    original = vars(codecache).setdefault("_original_write", require("torch._inductor.codecache:write"))

    def write(content: str | bytes, extension: str, *more: Any, **keywords: Any) -> Any:
        if isinstance(content, str) and extension.endswith("cpp"):
            content = re.sub(r" at 0x[0-9a-f]+>", ">", content)
        return original(content, extension, *more, **keywords)

    codecache.write = write


def cache_graphs_with_packed_weights() -> None:
    """Let Inductor's graph cache hold a frozen graph whose weights oneDNN has packed, as it holds other frozen graphs.

    It refuses because such weights cannot be pickled. But it never stores a frozen weight: its key has the type and the
    shape, and the values come from the graph that is being compiled.
    """
    codecache, is_frozen = require("torch._inductor.codecache"), require("torch._inductor.codecache:is_frozen_param")
    name = "torch._inductor.codecache:FxGraphCachePickler"
    reduce = vars(codecache).setdefault("_original_reduce_tensor", require(f"{name}._reduce_tensor"))

    def reduce_tensor(pickler: Any, tensor: Any) -> Any:
        if tensor.is_mkldnn and is_frozen(tensor):
            return str, (f"packed {tensor.dtype} {tensor.shape}",)
        return reduce(pickler, tensor)

    require(name)._reduce_tensor = reduce_tensor
    if validator := getattr(codecache, "CacheabilityValidator", None):  # older releases refuse in the pickler alone
        check = vars(codecache).setdefault("_original_check_tensor", validator.check_tensor)
        validator.check_tensor = staticmethod(lambda tensor: None if is_frozen(tensor) else check(tensor))


def cuda_graph_logger() -> logging.Logger:
    """The logger to which Inductor writes why it skips a CUDA graph."""
    return logging.getLogger(require("torch._inductor.cudagraph_utils").__name__)


def compile_aot_package(program: Any, path: Path) -> None:
    require("torch._inductor:aoti_compile_and_package")(program, package_path=str(path))


def load_aot_package(path: Path, documented: bool) -> Any:
    """Return a function of the input tensors. The `documented` loader first probes the CPU, for about 15 seconds."""
    if documented:
        return require("torch._inductor:aoti_load_package")(str(path))
    name = "torch._C:_aoti.AOTIModelPackageLoader"
    require(f"{name}.boxed_run")
    try:
        loader = require(name)(str(path), "model", False, 1, -1)
    except TypeError as error:
        raise _unsupported(f"{name}(path, name, single_threaded, runners, device_index)") from error
    return lambda *tensors: loader.boxed_run(list(tensors))
