"""Where a call's time goes, by a runtime's own profiler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Step(NamedTuple):
    """One operator or kernel in one call. Its module follows from `names`, those of its ONNX nodes or their outputs, or
    else from `sizes`: how many values each of its inputs, weights and results has.
    """

    operator: str
    ms: float
    names: Sequence[str] = ()
    sizes: Sequence[int] = ()
    module: str | None = None
    fell_back: bool = False  # to the CPU, from the device that was asked for


class Profiled(ABC):
    """A runnable that has a profiler."""

    @abstractmethod
    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[Step]]:
        """The steps of each of that many calls on the inputs that are bound. It need not be fit for timing after."""
