"""Check and apply Inductor's options. Each build gets its own cache folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.backends import needs
from harness.backends.inductor import runtime
from harness.core import private_api
from harness.core.backend import Settings

# The additions of Inductor's recipes. Each is also the name of an Inductor option.
FREEZING = "freezing"
CPP_WRAPPER = "cpp_wrapper"
GRAPHS = "triton.cudagraphs"


def refusal(option: str, value: Any) -> str | None:
    """Return what is wrong with an option, or None. Only the values of boolean and text options are checked."""
    current_values = private_api.inductor_options()
    if option not in current_values:
        return "its options are those of torch._inductor.list_options()"
    option_type = type(current_values[option])
    return needs.option(option, value, {option: option_type}) if option_type in (bool, str) else None


def chosen(settings: Settings) -> dict[str, Any]:
    """Return the Inductor options that the recipe turns on, overridden by the user's options."""
    return dict.fromkeys(settings.recipe, True) | dict(settings.options)


def apply(config: Mapping[str, Any], cache: Path, *, building: bool, patched: bool) -> None:
    """Set Inductor's options and its cache folder for this whole process.

    With `patched`, also patch Inductor's caches, and make Dynamo raise at its recompile limit. The plain recipe is not
    patched, so that torch behaves as it does in a user's own program.
    """
    runtime.use_cache(cache)
    private_api.require_inductor_options([*config, "cpp_cache_precompile_headers"])
    runtime.configure(config)
    private_api.forbid_eager_fallback(at_recompile_limit=patched)
    if patched:
        private_api.precompile_headers(building)  # A load would spend seconds on the headers, and compiles no C++.
        private_api.omit_addresses()
        private_api.cache_graphs_with_packed_weights()
