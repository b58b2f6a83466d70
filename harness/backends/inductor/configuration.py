"""Inductor's settings. Its cache is private to one build."""

import os
import shutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.backends import options
from harness.core.backend import Settings
from harness.core.errors import one_line

_UNFROZEN = "unfrozen.txt"  # marks a build without freezing, and says why


def refusal(option: str, value: Any) -> str | None:
    from torch._inductor import list_options
    from torch._inductor.config import get_config_copy

    if option not in list_options():
        return "its options are those of torch._inductor.list_options()"
    kind = type(get_config_copy()[option])
    return options.fault(option, value, {option: kind}) if kind in (bool, str) else None


def unfrozen(folder: Path) -> str | None:
    """A note, if this build had to do without freezing."""
    if not (folder / _UNFROZEN).exists():
        return None
    cause = (folder / _UNFROZEN).read_text(encoding="utf-8")
    return f"Freezing is off, since Inductor fails on this model with it ({cause})."


def apply(settings: Settings, folder: Path, cache: Path, building: bool) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    from torch._dynamo import config as dynamo
    from torch._inductor import codecache
    from torch._inductor import config as inductor

    inductor.freezing = not unfrozen(folder)
    if not shutil.which("openssl"):  # Inductor runs it to hash the C++ headers that it precompiles
        inductor.cpp_cache_precompile_headers = False
    for name, value in settings.options.items():
        setattr(inductor, name, value)
    if not building:
        # It would precompile them, for seconds, although every kernel is cached. Its own switch changes the cache keys.
        vars(codecache)["_precompile_header"] = lambda *_, **__: None
    # Either of these would otherwise fall back to eager with only a warning.
    dynamo.suppress_errors = False
    dynamo.fail_on_recompile_limit_hit = True


def frozen_if_possible(attempt: Callable[[], None], settings: Settings, folder: Path) -> None:
    """Freezing is an option that trips on some models which Inductor can compile, and a user would turn it off."""
    try:
        attempt()
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if "freezing" in settings.options:
            raise
        traceback.print_exc()
        (folder / _UNFROZEN).write_text(one_line(error.inner_exception)[:120], encoding="utf-8")
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        attempt()
