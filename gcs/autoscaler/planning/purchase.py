"""Finds cheap numbers of nodes that suffice, given only a test of whether some numbers do."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import mul

Counts = tuple[int, ...]
"""A number of nodes for each type on offer."""


def cheapest(costs: Counts, most: Counts, suffices: Callable[[Counts], bool]) -> Counts | None:
    """The best of several descents, or None if even `most` will not do.

    More nodes are taken never to hurt. No node of the result can be spared.
    """
    suffices = cache(suffices)
    if not suffices(most):
        return None
    costliest_first = sorted(range(len(most)), key=lambda kind: -costs[kind])

    def cost(counts: Counts) -> int:
        return sum(map(mul, costs, counts))

    def trimmed(counts: Counts, order: Iterable[int]) -> Counts:
        for kind in order:
            counts = _fewest(counts, kind, suffices)
        return counts

    def exchanges(counts: Counts) -> Iterator[Counts]:
        """Give up one node, and make up for it with another type."""
        for spared in filter(counts.__getitem__, costliest_first):
            for other in costliest_first:
                swapped = _with(_with(counts, other, most[other]), spared, counts[spared] - 1)
                if other != spared and suffices(swapped):
                    yield trimmed(swapped, [other, *costliest_first])

    def improved(counts: Counts) -> Counts:
        while (best := min([counts, *exchanges(counts)], key=cost)) != counts:
            counts = best
        return counts

    # Each type in turn is the last to be cut, and so does as much of the work as it can.
    orders = ([*(k for k in costliest_first if k != last), last] for last in costliest_first)
    starts = dict.fromkeys(trimmed(most, order) for order in orders)
    return min(map(improved, starts), key=cost, default=most)


def _fewest(counts: Counts, kind: int, suffices: Callable[[Counts], bool]) -> Counts:
    """Lower one entry of numbers that suffice, as far as it goes."""
    if not counts[kind] or suffices(_with(counts, kind, 0)):
        return _with(counts, kind, 0)
    fewest = bisect_left(
        range(counts[kind]), True, 1, key=lambda n: suffices(_with(counts, kind, n))
    )
    return _with(counts, kind, fewest)


def _with(counts: Counts, kind: int, count: int) -> Counts:
    return (*counts[:kind], count, *counts[kind + 1 :])
