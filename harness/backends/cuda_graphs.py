"""The rules for CUDA graphs that the backends share.

CUDA graphs are part of a backend's first recipe on a GPU. A model that cannot be captured runs without them, unless the
user asked for them with an option.
"""

from harness.core.backend import Settings

OPTION = "cuda_graph"


def suit(settings: Settings) -> bool:
    """Return whether a recipe should include CUDA graphs.

    A generation gets none, because a CUDA graph needs fixed buffers and a generation's buffers change at every step.
    """
    return settings.device == "cuda" and not settings.chained


def wanted(settings: Settings, option: str = OPTION) -> bool:
    """Return whether the recipe or the user's option asks for CUDA graphs."""
    return settings.device == "cuda" and settings.uses(option)


def required(settings: Settings, option: str = OPTION) -> bool:
    """Return whether the user's option asks for CUDA graphs, so that a build without them must fail."""
    return settings.device == "cuda" and bool(settings.options.get(option))


def without(cause: str) -> str:
    """Return the note for a row that runs without CUDA graphs."""
    return f"It runs without CUDA graphs, since {cause}."


def give_up(settings: Settings, refusal: str, cause: str) -> str:
    """Return the note for a build that cannot use CUDA graphs, or raise `refusal` if the user required them."""
    if required(settings):
        raise RuntimeError(f"{refusal}, since {cause}")
    return without(cause)
