"""Splits backends that do not fit in memory together into random groups."""

import random
from collections.abc import Iterator, Sequence

Need = Sequence[float]  # of each kind of memory


def _fit(needs: Sequence[Need], limits: Need) -> bool:
    return all(sum(need[kind] for need in needs) <= most for kind, most in enumerate(limits))


def random_groups(needs: Sequence[Need], limits: Need, shuffler: random.Random) -> Iterator[list[list[int]]]:
    """For one trial after another, the groups in their order, each as indices into `needs`.

    Groups and order are random, and every second trial reverses the order, so that a drift favours no backend.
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
