"""CUDA graphs are on by default. A model that cannot have them races without, unless the user asked for them."""

from harness.core.backend import Fallback, Settings

OPTION = "cuda_graph"


def wanted(settings: Settings, option: str = OPTION) -> bool:
    """A graph holds its buffers and their shapes, and those of chained calls change with each."""
    return settings.device == "cuda" and bool(settings.options.get(option, not settings.chained))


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


def fallback(settings: Settings, option: str = OPTION) -> Fallback | None:
    """A capture that fails can leave its process unusable, so the backend starts again in another."""
    if not wanted(settings, option) or required(settings, option):
        return None
    return Fallback({option: False}, without("it did not pass verification with them"))
