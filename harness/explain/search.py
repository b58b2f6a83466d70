"""Find a minimal set of parts that still fails, in a number of tries that is logarithmic in the number of parts.

A part is a module or an operator, and is identified here by its index.
"""

from collections.abc import Callable

PartIndices = tuple[int, ...]
# A predicate that says whether these parts fail. It is called repeatedly with the same parts, so it should cache.
Fails = Callable[[PartIndices], bool]


def _halved(parts: PartIndices, fails: Fails) -> PartIndices:
    """Halve the parts for as long as either half fails by itself, and return the remaining parts.

    The earlier half is tried first, because a fault in the later half may only be a consequence of an earlier fault.
    """
    while len(parts) > 1:
        middle = len(parts) // 2
        if (half := next(filter(fails, (parts[:middle], parts[middle:])), None)) is None:
            break
        parts = half
    return parts


def one_of(count: int, fails: Fails) -> int | None:
    """Return a part that fails by itself, or None if none is found. The parts must be independent of each other."""
    parts = _halved(tuple(range(count)), fails)
    return parts[0] if len(parts) == 1 and fails(parts) else None


def _needed(kept: PartIndices, candidates: PartIndices, fails: Fails) -> PartIndices:
    """Return a minimal subset of `candidates` that fails together with `kept`, by the QuickXplain algorithm.

    `kept` and all of `candidates` together must fail.
    """
    if kept and fails(tuple(sorted(kept))):
        return ()
    if len(candidates) == 1:
        return candidates
    early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    from_late = _needed(kept + early, late, fails)
    return _needed(kept + from_late, early, fails) + from_late


def smallest(count: int, fails: Fails) -> PartIndices | None:
    """Return a minimal set of operators that fails, or None if even all `count` operators together do not fail.

    The operators are numbered in their order of execution.
    """
    parts = _halved(tuple(range(count)), fails)
    # Neither half fails by itself, so the fault needs operators from both halves, as a faulty fusion does. Most such
    # faults involve a few adjacent operators, so try a small window around the middle first, and then widen it.
    middle = len(parts) // 2
    reach = 2
    while parts:
        window = parts[max(middle - reach, 0) : middle + reach]
        if fails(window):
            return _needed((), window, fails)
        if window == parts:
            break
        reach *= 3
    return None
