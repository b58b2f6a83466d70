"""Split backends that do not fit in memory together into random groups."""

import random
from collections.abc import Iterator, Sequence

Need = Sequence[float]  # an amount for each type of memory, such as the host's and the GPU's


def _fit(needs: Sequence[Need], limits: Need) -> bool:
    return all(sum(need[memory] for need in needs) <= limit for memory, limit in enumerate(limits))


def random_groups(needs: Sequence[Need], limits: Need, shuffler: random.Random) -> Iterator[list[list[int]]]:
    """Yield the groups of each trial without end, in the order in which they run. A group lists indices into `needs`.

    The groups are packed first-fit from a random order. Every second trial repeats the groups of the trial before it in
    reverse order, so that a drift in the machine's speed favours no backend.
    """
    while True:
        groups: list[list[int]] = []
        for index in shuffler.sample(range(len(needs)), len(needs)):
            for group in groups:
                if _fit([needs[member] for member in (*group, index)], limits):
                    group.append(index)
                    break
            else:
                groups.append([index])
        groups = list(map(sorted, groups))
        yield groups
        yield groups[::-1]
