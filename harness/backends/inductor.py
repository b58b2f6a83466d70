"""torch.compile with Inductor. The artefact is Inductor's own cache, private to one build."""

import os
import shutil
import sysconfig
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.eager import TorchRunnable
from harness.core.backend import Backend, Runnable, Settings
from harness.core.errors import one_line
from harness.core.workload import Workload

_UNFROZEN = "unfrozen.txt"  # marks a build without freezing, and says why


class _Compiled(TorchRunnable):
    def __init__(self, module: torch.nn.Module, device: str, unfrozen: str | None) -> None:
        super().__init__(torch.compile(module), device, torch.no_grad)
        self._unfrozen = unfrozen

    def note(self) -> str | None:
        return self._unfrozen and f"Freezing is off, since Inductor fails on this model with it ({self._unfrozen})."

    def outputs(self) -> Any:
        if not self.compilations():
            raise RuntimeError("torch.compile captured no graph, so this would be eager in disguise")
        return super().outputs()


def _compile(source: Workload, settings: Settings, folder: Path, building: bool) -> Runnable:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    from torch._dynamo import config as dynamo
    from torch._inductor import codecache
    from torch._inductor import config as inductor

    unfrozen = (folder / _UNFROZEN).read_text(encoding="utf-8") if (folder / _UNFROZEN).exists() else None
    inductor.freezing = unfrozen is None
    if not shutil.which("openssl"):  # Inductor runs it to hash the C++ headers that it precompiles
        inductor.cpp_cache_precompile_headers = False
    if not building:
        # It would precompile them, for seconds, although every kernel is cached. Its own switch changes the cache keys.
        vars(codecache)["_precompile_header"] = lambda *_, **__: None
    # Either of these would otherwise fall back to eager with only a warning.
    dynamo.suppress_errors = False
    dynamo.fail_on_recompile_limit_hit = True
    return _Compiled(source.module, settings.device, unfrozen)


class Inductor(Backend):
    def version(self) -> str:
        return str(torch.__version__)

    def unavailable(self, device: str) -> str | None:
        if lacking := needs.gpu(device) or needs.cxx():
            return lacking
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Python's C headers were not found; install them (apt install python3-dev)."
        if device == "cuda" and find_spec("triton") is None:
            return "Triton, which Inductor needs on a GPU, is not installed; pip install triton."
        return None

    def build(self, source: Workload, settings: Settings, folder: Path) -> None:
        def attempt() -> None:
            runnable = _compile(source, settings, folder, building=True)
            runnable.bind(source.inputs, source.kwargs)
            runnable()
            runnable.outputs()

        try:
            attempt()
        except torch._dynamo.exc.BackendCompilerFailed as error:
            # Freezing is an option that trips on some models which Inductor can compile, and a user would turn it off.
            traceback.print_exc()
            (folder / _UNFROZEN).write_text(one_line(error.inner_exception)[:120], encoding="utf-8")
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            attempt()

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        return _compile(source, settings, folder, building=False)
