"""A private interface that is missing is reported as a version that we do not support."""

import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo

from harness import Settings, Workload
from harness.backends import registry
from harness.core import private_api
from harness.core.errors import UnsupportedVersion

# Each function, its arguments, and an interface that it uses.
USES = [
    ("shape_guards", (None,), "torch.fx.experimental.symbolic_shapes:ShapeEnv"),
    ("bounds_of", (None, {}), "torch.utils._sympy.value_ranges:bound_sympy"),
    ("as_python", (None,), "torch.utils._sympy.printers:PythonPrinter"),
    ("compiled_graphs", (), "torch._dynamo.utils:counters"),
    ("require_graph_counter", (), "torch._dynamo.output_graph"),
    ("graph_breaks", (), "torch._dynamo.utils:counters"),
    ("reached_recompile_limit", (), "torch._dynamo.utils:counters"),
    ("break_stack", (None,), "torch._dynamo.output_graph:GraphCompileReason"),
    ("recompilations", (), "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER"),
    ("forbid_eager_fallback", (True,), "torch._dynamo.config"),
    ("maybe_mark_dynamic", (None, 0), "torch._dynamo:maybe_mark_dynamic"),
    ("require_inductor_options", ([],), "torch._inductor.config"),
    ("inductor_options", (), "torch._inductor.config"),
    ("precompile_headers", (True,), "torch._inductor.codecache:_precompile_header"),
    ("omit_addresses", (), "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu"),
    ("cache_graphs_with_packed_weights", (), "torch._inductor.codecache:FxGraphCachePickler"),
    ("around_kernel_timing", (None,), "torch._inductor.runtime.benchmarking:benchmarker"),
    ("cuda_graph_logger", (), "torch._inductor.cudagraph_utils"),
    ("compile_aot_package", (None, Path()), "torch._inductor:aoti_compile_and_package"),
    ("load_aot_package", (Path(), False), "torch._C:_aoti"),
    ("dispatch_mode", (), "torch.utils._python_dispatch:TorchDispatchMode"),
    ("cast_operator", (), "torch:ops"),
    ("type_assertion_operator", (), "torch:ops"),
]
OTHER_LIBRARIES = [
    ("torchvision_without_download", lambda use: use().__enter__(), "torchvision.models:WeightsEnum"),
    (
        "without_maskless_attention",
        lambda use: use().__enter__(),
        "onnxscript.rewriter.ort_fusions._core:fuse_gqa",
    ),
    ("around_compiling", lambda use: use(print, print).__enter__(), "torch._dynamo.convert_frame:_compile"),
    ("watch_safetensors", lambda use: use(print), "safetensors.torch:safe_open"),
    ("replace_asv_step_solver", lambda use: use(print), "asv.step_detect:solve_potts_autogamma"),
]


def remove(monkeypatch, name):
    module, _, attribute = name.partition(":")
    if attribute:
        monkeypatch.delattr(pkgutil.resolve_name(module), attribute)
    else:
        monkeypatch.setitem(sys.modules, module, None)


def test_every_function_is_listed():
    functions = inspect.getmembers(private_api, inspect.isfunction)
    public = {name for name, one in functions if one.__module__ == private_api.__name__ and not name.startswith("_")}
    of_attributes = {"schema_of", "view_base", "version_of", "forward_hooks", "forward_pre_hooks"}
    assert public - {"require", "replaced", *of_attributes} == {one[0] for one in (*USES, *OTHER_LIBRARIES)}


@pytest.mark.parametrize(("function", "arguments", "interface"), USES)
def test_a_missing_interface_is_named_with_the_version(monkeypatch, function, arguments, interface):
    remove(monkeypatch, interface)
    with pytest.raises(UnsupportedVersion) as raised:
        getattr(private_api, function)(*arguments)
    expected = f"torchderby does not support torch {torch.__version__}: it lacks {interface.replace(':', '.')}"
    assert str(raised.value).startswith(expected)


@pytest.mark.parametrize(("function", "call", "interface"), OTHER_LIBRARIES)
def test_another_library_is_named_too(monkeypatch, function, call, interface):
    remove(monkeypatch, interface)
    with pytest.raises(UnsupportedVersion, match=f"does not support {interface.partition('.')[0]} [0-9]"):
        call(getattr(private_api, function))


def test_a_missing_setting_is_named(monkeypatch):
    with pytest.raises(UnsupportedVersion, match=r"config\.triton\.renamed"):
        private_api.require_inductor_options(["freezing", "triton.renamed"])
    monkeypatch.setitem(sys.modules, "torch._dynamo.config", SimpleNamespace(__spec__=None, suppress_errors=False))
    with pytest.raises(UnsupportedVersion, match="fail_on_recompile_limit_hit"):
        private_api.forbid_eager_fallback(True)


def test_a_renamed_counter_is_not_taken_for_no_graph(monkeypatch):
    private_api.require_graph_counter()
    monkeypatch.setitem(sys.modules, "torch._dynamo.output_graph", pkgutil)
    with pytest.raises(UnsupportedVersion, match="unique_graphs"):
        private_api.require_graph_counter()


def test_a_loader_that_takes_other_arguments_is_unsupported(monkeypatch):
    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", type("Loader", (), {"boxed_run": None}))
    with pytest.raises(UnsupportedVersion, match="AOTIModelPackageLoader"):
        private_api.load_aot_package(Path(), documented=False)


def test_a_library_that_is_not_installed_is_not_called_unsupported():
    with pytest.raises(ModuleNotFoundError):
        private_api.require("not_installed._inner:name")


def test_a_patch_that_does_not_fit_is_unsupported(own_inductor, monkeypatch, tmp_path):
    remove(monkeypatch, "torch._inductor.codecache:_precompile_header")
    workload = Workload(module=torch.nn.ReLU(), inputs=(torch.ones(2),))
    with pytest.raises(UnsupportedVersion):
        registry.create("inductor").build(workload, Settings(device="cpu", threads=1, recipe=("freezing",)), tmp_path)


def test_importing_it_imports_no_torch():
    probe = "import sys, harness.core.private_api as api; api.compiled_graphs(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", probe], check=True)
