"""Inductor's settings. Its cache is private to one build."""

import json
import re
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from harness.backends import cuda_graphs, needs
from harness.backends.inductor import runtime
from harness.core import private_api
from harness.core.backend import Settings
from harness.core.errors import UnsupportedVersion, one_line

GRAPHS = "triton.cudagraphs"
# Options that we turn on for speed, and turn off again if Inductor fails with them.
_OPTIMISATIONS = {"freezing": "Freezing", "cpp_wrapper": "The C++ wrapper"}
_DROPPED = "dropped.json"  # the optimisations that a build does without, and why


def refusal(option: str, value: Any) -> str | None:
    known = private_api.inductor_options()
    if option not in known:
        return "its options are those of torch._inductor.list_options()"
    kind = type(known[option])
    return needs.option(option, value, {option: kind}) if kind in (bool, str) else None


def _dropped(folder: Path) -> dict[str, str]:
    return json.loads((folder / _DROPPED).read_bytes()) if (folder / _DROPPED).exists() else {}


def notes(folder: Path) -> list[str]:
    """On what this build had to do without."""
    return [
        f"{_OPTIMISATIONS[name]} is off, since Inductor fails on this model with it ({cause})."
        for name, cause in _dropped(folder).items()
    ]


def _optimisations(settings: Settings, folder: Path, packaged: bool) -> dict[str, bool]:
    """Those that the user has left to us. A package always has the wrapper, which on a GPU needs the CUDA toolkit."""
    wanted = {"freezing": True, "cpp_wrapper": settings.device == "cpu" and not packaged}
    return {name: on and name not in _dropped(folder) for name, on in wanted.items() if name not in settings.options}


def chosen(settings: Settings, folder: Path, packaged: bool = False) -> dict[str, Any]:
    graphs = {GRAPHS: True} if cuda_graphs.wanted(settings, GRAPHS) and not packaged else {}
    return {**_optimisations(settings, folder, packaged), **graphs, **settings.options}


def apply(config: Mapping[str, Any], cache: Path, building: bool) -> None:
    runtime.use_cache(cache)
    private_api.require_inductor_options([*config, "cpp_cache_precompile_headers"])
    runtime.configure(config)
    private_api.precompile_headers(building)  # loading would spend seconds on them, although all is cached
    private_api.omit_addresses()
    private_api.cache_graphs_with_packed_weights()
    private_api.forbid_eager_fallback()


def _suspect(error: Exception, enabled: list[str]) -> str | None:
    """The optimisation to drop. None can be at fault if Dynamo gave up before Inductor began."""
    if not private_api.is_inductor_error(error):
        compiled_code_raised = not private_api.is_dynamo_error(error)
        return "cpp_wrapper" if compiled_code_raised and "cpp_wrapper" in enabled else None
    in_cpp = re.search("cpp_wrapper|CppCompileError", "".join(traceback.format_exception(error)))
    if not enabled:
        return None
    return enabled[-1] if in_cpp else enabled[0]


def build_with_retries(attempt: Callable[[], None], settings: Settings, folder: Path, packaged: bool = False) -> None:
    """Each optimisation fails on some models that Inductor can compile, so try again without it, as a user would."""
    while True:
        try:
            return attempt()
        except UnsupportedVersion:
            raise
        except Exception as error:
            name = _suspect(error, [name for name, on in _optimisations(settings, folder, packaged).items() if on])
            if name is None:
                raise
            traceback.print_exc()
            cause = one_line(getattr(error, "inner_exception", error))[:120]
            (folder / _DROPPED).write_text(json.dumps(_dropped(folder) | {name: cause}))
            torch.compiler.reset()
            private_api.clear_dynamo_counters()
