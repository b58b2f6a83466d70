"""Values to places along an axis. Places are percentages, so a chart fits any width and its text keeps its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_MOST_TICKS = 6


def _even_ticks(low: float, high: float) -> list[float]:
    decade = 10 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (decade * factor) < _MOST_TICKS)
    return [round(index * step, 12) for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False

    @staticmethod
    def from_zero(values: Iterable[float]) -> "Scale":
        return Scale(0.0, 1.06 * max((value for value in values if value > 0), default=1.0))

    @staticmethod
    def logarithmic(values: Iterable[float]) -> "Scale":
        ends = [value for value in values if value > 0] or [1.0]
        margin = max((max(ends) / min(ends)) ** 0.05, 1.03)
        return Scale(min(ends) / margin, max(ends) * margin, log=True)

    def at(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if self.log:
            return round(100 * math.log(value / self.low) / math.log(self.high / self.low), 2)
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def _values(self) -> list[float]:
        if not self.log or self.high / self.low < 8:
            return _even_ticks(self.low, self.high)
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            ticks = [
                tick for power in powers for one in factors if self.low <= (tick := one * 10.0**power) <= self.high
            ]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(value), f"{value:,.10g}") for value in self._values()]
