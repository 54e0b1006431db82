"""Lays out copies of one bundle. This is exact: their number is all that a domain has to hold."""

from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from gcs.core.placement.arrays import Floats, Ints, Mask, ascending, fold
from gcs.core.placement.problem import Problem
from gcs.core.slicing import Sliced
from gcs_common.model.requirements import Bundle, Strategy
from gcs_protos.v1.spec_pb2 import SPREAD, STRICT_PACK, STRICT_SPREAD

Shares: TypeAlias = list[tuple[int, int]]
"""Positions, each with its number of bundles."""

_OUTWEIGH = 1e5
"""More than any cost, so that adding multiples of it sorts by those first."""


class Room(NamedTuple):
    """How many copies of a bundle fit."""

    rows: Ints
    """The rows that hold at least one."""
    by_depth: list[Ints]
    """What each domain holds, from depth 1 down. The last entry goes with `rows`."""
    total: int


def measure(problem: Problem, bundle: Bundle, count: int, allowed: Mask) -> Room:
    """Find the room for up to `count` copies, from the nodes up to the whole cluster."""
    rows = problem.table.fitting(bundle, problem.compatible(allowed))
    return _room_in(problem, bundle, count, rows)


def _room_in(problem: Problem, bundle: Bundle, count: int, rows: Ints) -> Room:
    strategies = problem.strategies
    if count == 1 or not len(rows) or strategies[-1] == STRICT_SPREAD:
        by_depth = [np.ones(len(rows), np.int64)]
    else:
        by_depth = [problem.table.copies(bundle, rows, count)]
    for depth in range(len(strategies) - 1, 0, -1):
        combine = np.maximum if strategies[depth] == STRICT_PACK else np.add
        size = len(problem.domains[depth - 1].parent)
        room = fold(combine, by_depth[0], _parents(problem, depth + 1, rows), size)
        by_depth.insert(0, np.minimum(room, 1) if strategies[depth - 1] == STRICT_SPREAD else room)
    combine = np.maximum if strategies[0] == STRICT_PACK else np.add
    return Room(rows, by_depth, int(combine.reduce(by_depth[0], initial=0)))


def lay_out(
    problem: Problem, bundle: Bundle, count: int, allowed: Mask, bias: Floats | None = None
) -> Sliced[Shares | None]:
    """Choose rows for `count` copies, with those of one domain in a run; None if they do not fit.

    `bias` is added to the packing policy's cost of each row.
    """
    rows = problem.table.fitting(bundle, problem.compatible(allowed))
    if not len(rows):
        return None
    if count == 1 and problem.load is None and not problem.domains:
        # Every strategy places a single bundle alike.
        return [(rows.item(_row_costs(problem, bundle, rows, bias).argmin()), 1)]
    _, rooms, total = _room_in(problem, bundle, count, rows)
    if total < count:
        return None
    costs = [_row_costs(problem, bundle, rows, bias)]
    deepest = len(rooms)
    for depth in range(deepest - 1, 0, -1):
        costs.insert(0, _domain_costs(problem, depth, count, Room(rows, rooms, total), costs[0]))

    shares = [(0, count)]
    for depth, (strategy, room, cost) in enumerate(
        zip(problem.strategies, rooms, costs, strict=True), 1
    ):
        load = problem.load_at(depth)
        if load is not None and depth == deepest:
            load = load[rows]
        if deepest == 1:
            shares = _divide(strategy, count, room, cost, load)
            break
        parents = np.where(room > 0, _parents(problem, depth, rows), -1)
        divided: Shares = []
        for domain, share in shares:
            children = (parents == domain).nonzero()[0]
            within = None if load is None else load[children]
            parts = _divide(strategy, share, room[children], cost[children], within)
            divided += [(children.item(child), part) for child, part in parts]
            if problem.budget.spend(5 + len(parts) // 4):
                problem.detach()
                yield
        shares = divided
    return [(rows.item(position), share) for position, share in shares]


def _row_costs(problem: Problem, bundle: Bundle, rows: Ints, bias: Floats | None) -> Floats:
    costs = problem.packing.costs(bundle, rows)
    if bias is not None:
        costs += bias[rows]
    return costs


def _parents(problem: Problem, depth: int, rows: Ints) -> Ints:
    """The parent of each domain at a depth; at the deepest, of each of `rows`."""
    if depth == len(problem.strategies):
        return problem.domains[-1].of_row[rows]
    return problem.domains[depth - 1].parent


def _domain_costs(problem: Problem, depth: int, count: int, room: Room, below: Floats) -> Floats:
    """Prefer the domains in which the next level's strategy can best be met."""
    own, children = room.by_depth[depth - 1 : depth + 1]
    parents = _parents(problem, depth + 1, room.rows)
    cheapest = fold(np.minimum, np.where(children > 0, below, np.inf), parents, len(own), np.inf)
    if count == 1 or problem.strategies[depth - 1] == STRICT_SPREAD:
        return cheapest
    if problem.strategies[depth] in (SPREAD, STRICT_SPREAD):
        merit = fold(np.add, np.minimum(children, 1), parents, len(own))
    else:
        merit = fold(np.maximum, children, parents, len(own))
    # Among equals the smallest is used, to leave the large ones for large groups.
    costs: Floats = own / (own.max() + 1) - np.minimum(merit, count)
    return costs


def _divide(strategy: Strategy, count: int, room: Ints, cost: Floats, load: Ints | None) -> Shares:
    """Divide bundles among children that have the room for them. Overwrites `cost`."""
    if strategy in (SPREAD, STRICT_SPREAD):
        return _spread(count, room, cost, load)
    if load is None or not (in_use := load > 0).any():
        return list(_pack(count, room, cost))
    shares = list(_pack(count, room * in_use, cost))
    return [*shares, *_pack(count - sum(share for _, share in shares), room * ~in_use, cost)]


def _pack(count: int, room: Ints, cost: Floats) -> Iterator[tuple[int, int]]:
    """Fill the roomiest children, and put the rest in the cheapest that holds all of it."""
    filled: list[int] = []
    for child in ascending(cost - np.minimum(room, count) * _OUTWEIGH):
        share = room.item(child)
        if not share or not count:
            return
        if share >= count:
            if filled:
                cost = np.where(room >= count, cost, np.inf)
                cost[filled] = np.inf
                child = int(cost.argmin())
            yield child, count
            return
        yield child, share
        filled.append(child)
        count -= share


def _spread(count: int, room: Ints, cost: Floats, load: Ints | None) -> Shares:
    """Give each bundle to the child that has fewest, the cheapest among equals."""
    if load is None and len(room) >= count:
        return [(child, 1) for child in islice(ascending(cost), count)]
    before = np.zeros_like(room) if load is None else load
    children = list(islice(ascending(cost + before * _OUTWEIGH), count))
    limits = room[children].tolist()
    shares = [0] * len(children)
    queue = [(held, at) for at, held in enumerate(before[children].tolist())]
    heapify(queue)
    for _ in range(count):
        held, at = queue[0]
        shares[at] += 1
        if shares[at] < limits[at]:
            heapreplace(queue, (held + 1, at))
        else:
            heappop(queue)
    return [(child, share) for child, share in zip(children, shares, strict=True) if share]
