"""Inductor's settings. Its cache is private to one build."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.backends import needs
from harness.backends.inductor import runtime
from harness.core import private_api
from harness.core.backend import Settings

# The additions of Inductor's recipes. Each is the name of one of its options.
FREEZING, CPP_WRAPPER, GRAPHS = "freezing", "cpp_wrapper", "triton.cudagraphs"


def refusal(option: str, value: Any) -> str | None:
    known = private_api.inductor_options()
    if option not in known:
        return "its options are those of torch._inductor.list_options()"
    kind = type(known[option])
    return needs.option(option, value, {option: kind}) if kind in (bool, str) else None


def chosen(settings: Settings) -> dict[str, Any]:
    """Return the recipe's options, and over them the user's."""
    return dict.fromkeys(settings.recipe, True) | dict(settings.options)


def apply(config: Mapping[str, Any], cache: Path, *, building: bool, patched: bool) -> None:
    """Set Inductor up for this process. The plain recipe is not `patched`, so that torch behaves as for a user."""
    runtime.use_cache(cache)
    private_api.require_inductor_options([*config, "cpp_cache_precompile_headers"])
    runtime.configure(config)
    private_api.forbid_eager_fallback(at_recompile_limit=patched)
    if patched:
        private_api.precompile_headers(building)  # loading would spend seconds on them, although all is cached
        private_api.omit_addresses()
        private_api.cache_graphs_with_packed_weights()
