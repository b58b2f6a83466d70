"""`PartResult`, what the search of `--partial` found out about one module. A row stores a list of them."""

from dataclasses import dataclass
from typing import Literal

PARTIAL = "partial"  # the kind of workload that is compiled in parts
MIN_SHARE = 0.01  # Modules of one structure are tried only if together they take this share of eager's time.

PartStatus = Literal["compiled", "failed", "wrong", "slower", "kept", "unsuitable"]


@dataclass(frozen=True, kw_only=True)
class PartResult:
    """The outcome for a module. If the module is not `compiled`, the modules that it calls may follow it in the list.

    The times are those that the module takes in an average call of the whole model.
    """

    module: str  # the module's dotted path, which is empty for the model itself
    class_name: str
    depth: int  # the number of listed modules that this module is called inside
    status: PartStatus
    reason: str | None = None  # why the module stays in PyTorch
    public_reason: str | None = None
    eager_ms: float
    compiled_ms: float | None = None  # with the copies of its inputs and outputs
    build_s: float = 0.0
    shares_build: bool = False  # whether it runs a build that serves other modules too

    @property
    def name(self) -> str:
        return self.module or "the model itself"


def culprits(parts: list[PartResult]) -> list[PartResult]:
    """Return the failed, wrong and unsuitable modules that call no other such module."""
    found: list[PartResult] = []
    callers: list[PartResult] = []
    for part in parts:
        callers[part.depth :] = [part]
        if part.status in ("failed", "wrong", "unsuitable"):
            found = [*(earlier for earlier in found if not any(earlier is caller for caller in callers)), part]
    return found
