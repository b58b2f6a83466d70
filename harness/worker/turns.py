"""One turn in a round, the same for a backend and for the yardstick."""

import gc
import time
from collections.abc import Callable
from typing import TypeVar

from harness.worker import placement

Timed = TypeVar("Timed")


def take(call: Callable[[], Timed], warm_s: float, calls: int, cpu: int | None) -> list[Timed]:
    """The warm-up is on `cpu`, so the timed calls start there too, but they are free to move."""
    gc.disable()
    try:
        with placement.held_on(cpu if warm_s else None):
            warm_until = time.perf_counter() + warm_s
            while time.perf_counter() < warm_until:
                call()
        return [call() for _ in range(calls)]
    finally:
        gc.enable()
