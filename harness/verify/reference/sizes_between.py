"""Choose input shapes between the listed ones, at which a build for a range of shapes is also verified.

A compiler's faults gather where a length does not fill its vectors or tiles, and a model's Python branches on whether a
length is a multiple. The listed lengths are usually round numbers, which show neither.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.core import scope
from harness.core.backend import Shapes

_MOST_TRIES = 1024  # the number of lengths around a target among which one of the right kind is sought
_FEWEST_SHAPES = 6  # If the export's conditions leave fewer shapes than this, more are interpolated.

Axis = tuple[int, int]  # an input's position, and one of its axes
Lengths = tuple[int, ...]  # an axis's length in each listed call


class _Draw(NamedTuple):
    """A kind of length. `fits` takes a length, and the greatest common divisor of the axis's listed lengths."""

    fits: Callable[[int, int], bool]
    place: float  # where in a gap between two listed lengths the search starts, from 0 to 1
    unequal_sides: bool = False  # whether two axes of one input differ, although their listed lengths are equal
    unequal_inputs: bool = False  # the same for the axes of two inputs


def _is_prime(length: int) -> bool:
    return length > 1 and all(length % divisor for divisor in range(2, math.isqrt(length) + 1))


_DRAWS = (
    _Draw(lambda length, _: _is_prime(length), 0.5, unequal_sides=True),
    _Draw(lambda length, _: length % 8 == 1, 0),
    _Draw(lambda length, _: length % 8 == 7, 1),
    _Draw(lambda length, _: length % 2 == 1 and not _is_prime(length), 0.3),
    _Draw(lambda length, _: length % 32 == 0, 0.4, unequal_sides=True),
    _Draw(lambda length, _: length % 16 == 8, 0.2),
    _Draw(lambda length, divisor: length % divisor == 0, 0.6),
)
_UNEQUAL_INPUTS = _Draw(lambda length, _: True, 0.35, unequal_inputs=True)


def _free_axes(listed: Sequence[Shapes]) -> dict[Axis, Lengths]:
    return {
        (position, axis): lengths
        for position, shapes in enumerate(zip(*listed, strict=True))
        for axis, lengths in enumerate(zip(*shapes, strict=True))
        if len(set(lengths)) > 1
    }


def _groups(free: dict[Axis, Lengths], by_side: bool = False, by_input: bool = False) -> list[list[Axis]]:
    """Group the axes that have the same listed lengths, and split the groups further by side or by input.

    The sides of an input are counted from its last axis, so that an image's width stays with its mask's width.
    """
    groups: dict[tuple[Lengths, int, int], list[Axis]] = {}
    for (position, axis), lengths in free.items():
        side = sum(other[0] == position and other[1] > axis and free[other] == lengths for other in free)
        groups.setdefault((lengths, side * by_side, position * by_input), []).append((position, axis))
    return list(groups.values())


def _with_length(shapes: Shapes, axes: Sequence[Axis], length: int) -> Shapes:
    return tuple(
        tuple(length if (position, axis) in axes else old for axis, old in enumerate(shape))
        for position, shape in enumerate(shapes)
    )


def _unlisted_lengths(lengths: Lengths, own: int, turn: int, place: float) -> list[int]:
    """Return lengths between the listed ones, in the order to try them.

    The gaps take turns to come first, beginning with those on either side of the length `own`.
    """
    gaps = [(low, high) for low, high in itertools.pairwise(sorted(set(lengths))) if high - low > 1]
    gaps.sort(key=lambda gap: min(abs(end - own) for end in gap))
    found: list[int] = []
    for index in range(len(gaps)):
        low, high = gaps[(turn + index) % len(gaps)]
        target = round(low + place * (high - low))
        near = range(max(low + 1, target - _MOST_TRIES // 2), min(high, target + _MOST_TRIES // 2))
        found += sorted(near, key=lambda length: abs(length - target))
    return found


class _Chooser:
    """Collects the chosen shapes, and gives an axis a length that it has not had yet wherever it can."""

    def __init__(self, listed: Sequence[Shapes], own: Shapes, conditions: Sequence[str]) -> None:
        self._listed = listed
        self._own = own
        self._conditions = conditions
        self.free = _free_axes(listed)
        self.chosen: list[Shapes] = []

    def keep(self, shapes: Shapes) -> None:
        is_new = shapes != self._own and shapes not in self._listed and shapes not in self.chosen
        if is_new and scope.admits(self._conditions, shapes):
            self.chosen.append(shapes)

    def _moved(self, shapes: Shapes, axes: Sequence[Axis], draw: _Draw, turn: int) -> Shapes:
        """Return the shapes with these axes at an unlisted length, or unchanged if the conditions admit none."""
        position, axis = axes[0]
        lengths = self.free[position, axis]
        divisor = math.gcd(*lengths)
        twins = {shapes[twin[0]][twin[1]] for twin, listed in self.free.items() if listed == lengths}
        used = {earlier[position][axis] for earlier in self.chosen}
        options = _unlisted_lengths(lengths, self._own[position][axis], turn, draw.place)
        options.sort(key=lambda length: (length in twins, length in used, not draw.fits(length, divisor)))
        moved = (_with_length(shapes, axes, length) for length in options)
        return next((option for option in moved if scope.admits(self._conditions, option)), shapes)

    def draw(self, draw: _Draw, turn: int) -> None:
        """Move the axes with equal listed lengths together, and then apart if the draw and the conditions allow it."""
        shapes = self._own
        together = _groups(self.free)
        for axes in together:
            shapes = self._moved(shapes, axes, draw, turn)
        first_axes = [axes[0] for axes in together]
        for axes in _groups(self.free, draw.unequal_sides, draw.unequal_inputs):
            if axes[0] not in first_axes:
                shapes = self._moved(shapes, axes, draw, turn + 1)
        self.keep(shapes)


def _interpolated(listed: Sequence[Shapes], own: Shapes) -> Iterator[Shapes]:
    """Yield shapes on the straight lines from `own` to the other listed shapes, beginning at the middle of each line.

    They keep every linear relation between axes, as between the levels of a feature pyramid.
    """

    def line(end: Shapes) -> Iterator[Shapes]:
        pairs = [list(zip(*shapes, strict=True)) for shapes in zip(own, end, strict=True)]
        steps = math.gcd(*(last - first for axes in pairs for first, last in axes))
        near = range(max(1, (steps - _MOST_TRIES) // 2), min(steps, (steps + _MOST_TRIES) // 2))
        for step in sorted(near, key=lambda step: abs(2 * step - steps - 1.5)):
            yield tuple(tuple(first + (last - first) * step // steps for first, last in axes) for axes in pairs)

    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(line, listed))))


def candidates(listed: Sequence[Shapes], own: Shapes, conditions: Sequence[str]) -> list[Shapes]:
    """Return up to ten unlisted shapes inside the range that `listed` spans, all of which meet the `conditions`.

    `own` is the row's own shape. The model itself may refuse some of the shapes. The result is always the same.
    """
    chooser = _Chooser(listed, own, conditions)
    for turn, draw in enumerate(_DRAWS):
        chooser.draw(draw, turn)
    groups = _groups(chooser.free)
    if _groups(chooser.free, by_input=True) != groups:
        chooser.draw(_UNEQUAL_INPUTS, len(_DRAWS))
    wanted = max(_FEWEST_SHAPES, len(chooser.chosen) + (2 if len(groups) > 1 else 0))
    for shapes in _interpolated(listed, own):
        if len(chooser.chosen) >= wanted:
            break
        chooser.keep(shapes)
    return chooser.chosen
