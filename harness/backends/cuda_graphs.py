"""CUDA graphs are part of each backend's first recipe. A model that cannot be captured runs without them."""

from harness.core.backend import Settings

OPTION = "cuda_graph"


def suit(settings: Settings) -> bool:
    """Return whether a recipe should have them. A graph has fixed buffers, and those of a generation keep changing."""
    return settings.device == "cuda" and not settings.chained


def wanted(settings: Settings, option: str = OPTION) -> bool:
    return settings.device == "cuda" and settings.uses(option)


def required(settings: Settings, option: str = OPTION) -> bool:
    return settings.device == "cuda" and bool(settings.options.get(option))


def without(cause: str) -> str:
    """The note of a row that has none."""
    return f"It runs without CUDA graphs, since {cause}."


def give_up(settings: Settings, refusal: str, cause: str) -> str:
    """The note of a build that cannot have them. It fails with `refusal` if the user asked for them."""
    if required(settings):
        raise RuntimeError(f"{refusal}, since {cause}")
    return without(cause)
