"""torch.compile with Inductor. The artefact is Inductor's own cache, private to one build."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.eager import TorchRunnable
from harness.core.backend import Backend, Runnable, Settings
from harness.core.workload import Workload


class _Compiled(TorchRunnable):
    def outputs(self) -> Any:
        if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("torch.compile captured no graph, so this would be eager in disguise")
        return super().outputs()


def _compile(source: Workload, settings: Settings, folder: Path, building: bool) -> Runnable:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    from torch._dynamo import config as dynamo
    from torch._inductor import codecache
    from torch._inductor import config as inductor

    inductor.freezing = True
    if not shutil.which("openssl"):  # Inductor runs it to hash the C++ headers that it precompiles
        inductor.cpp_cache_precompile_headers = False
    if not building:
        # It would precompile them, for seconds, although every kernel is cached. Its own switch changes the cache keys.
        vars(codecache)["_precompile_header"] = lambda *_, **__: None
    # Either of these would otherwise fall back to eager with only a warning.
    dynamo.suppress_errors = False
    dynamo.fail_on_recompile_limit_hit = True
    return _Compiled(torch.compile(source.module, dynamic=False), settings.device, torch.no_grad)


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
        runnable = _compile(source, settings, folder, building=True)
        runnable.bind(source.inputs, source.kwargs)
        runnable()
        runnable.outputs()

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        return _compile(source, settings, folder, building=False)
