"""Places unlike bundles: greedily if that works, and otherwise by a method that misses nothing."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

import numpy as np

from gcs.core.placement.arrays import Floats, Mask, ascending, fold
from gcs.core.placement.draft import Draft, RowSlot
from gcs.core.placement.exhaustive import MOST_SELECTIONS, Solver, selections
from gcs.core.placement.matching import match
from gcs.core.placement.node import NodeCapacity
from gcs.core.placement.problem import Problem
from gcs.core.slicing import OutOfSteps, Sliced
from gcs_common.model import limits
from gcs_common.model.requirements import Bundle, total_resources
from gcs_protos.v1.spec_pb2 import PACK, SPREAD, STRICT_PACK, STRICT_SPREAD

_QUICK_SELECTIONS = 256
"""A problem this small is worth solving exactly even when that only makes a placement neater."""

_NEATER_TRIES = 3
_FEW_NODES = 64
_REORDERINGS = 8
_DEEPEST_BRANCH = 64
_LOOKAHEAD_RESOURCES = 8


class MixedSearch:
    """The search for a problem that has more than one kind of bundle."""

    def __init__(self, problem: Problem) -> None:
        self._repairing = problem.load is not None
        self._problem = problem
        self._draft = Draft(problem)
        self._counts = problem.counts()
        self._quick = selections(self._counts) <= _QUICK_SELECTIONS
        self._totals = total_resources(self._counts)
        self._order: list[Bundle] = []
        """The bundles, from the one that has least room."""
        self._allowed = problem.compatible(problem.allowed)
        self._inconclusive = False
        self._catalog_version = problem.table.catalog.version
        self._strict_depth = problem.leading(STRICT_PACK)
        self._packed_depth = problem.leading(STRICT_PACK, PACK)

    def place(self) -> Sliced[dict[Bundle, list[RowSlot]] | None]:
        """Find slots for the bundles; None if there are none. May raise `OutOfSteps`."""
        if not (yield from self._prefilter()):
            return None
        # PACK is at its best if a single node or domain holds everything.
        for depth in range(0 if self._repairing else self._packed_depth, self._strict_depth, -1):
            for allowed in islice((yield from self._roomy_domains(depth)), _NEATER_TRIES):
                if (yield from (self._solve if self._quick else self._greedy)(allowed)):
                    return self._draft.slots
        for tried, allowed in enumerate((yield from self._roomy_domains(self._strict_depth))):
            if tried and (yield from self._ruled_out(allowed)):
                continue
            if (yield from self._solve(allowed)):
                return self._draft.slots
        # Labels are read from the live catalog, so a node that left may have misled the search.
        if self._inconclusive or self._problem.table.catalog.version != self._catalog_version:
            raise OutOfSteps
        return None

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self._counts, self._problem.budget)

    def _nodes(self, rows: Iterable[int]) -> dict[int, NodeCapacity]:
        return {row: self._problem.table.nodes[row] for row in rows}

    def _ruled_out(self, allowed: Mask) -> Sliced[bool]:
        """Whether a few nodes cannot hold everything; cheap when asked of many sets alike."""
        self._problem.budget.check()
        if self._problem.budget.spend(8):
            yield
        rows = allowed.nonzero()[0]
        if len(rows) > _FEW_NODES or selections(self._counts) > MOST_SELECTIONS:
            return False
        return (yield from self._solver.solve(self._nodes(rows.tolist()))) is None

    def _prefilter(self) -> Sliced[bool]:
        """Order the bundles, drop the rows that suit none, and say whether each kind fits alone."""
        problem, table = self._problem, self._problem.table
        useful = np.zeros_like(self._allowed)
        room = {}
        for bundle, count in self._counts.items():
            rows = table.fitting(bundle, self._allowed)
            room[bundle] = int(table.copies(bundle, rows, limits.UNITS).sum())
            if room[bundle] < count:
                return False
            useful[rows] = True
            if problem.budget.spend(problem.pass_steps):
                yield
        self._allowed = useful
        self._order = sorted(room, key=room.__getitem__)
        return True

    def _roomy_domains(self, depth: int) -> Sliced[Iterator[Mask]]:
        """The domains at a depth that have enough in sum for everything, the tightest first."""
        problem, table, allowed = self._problem, self._problem.table, self._allowed
        of_row, size = problem.domain_of(depth)
        able = np.ones(size, np.bool_)
        for name, total in self._totals.items():
            able &= fold(np.add, table.free(name) * allowed, of_row, size) >= total
            if not able.any():
                return iter(())
            if problem.budget.spend(problem.pass_steps):
                yield
        for bundle, count in self._counts.items() if depth else ():
            rows = table.fitting(bundle, allowed & able[of_row])
            able &= fold(np.add, table.copies(bundle, rows, count), of_row[rows], size) >= count
            if not able.any():
                return iter(())
            if problem.budget.spend(problem.pass_steps):
                yield
        domains = able.nonzero()[0]
        if depth == len(problem.strategies):
            costs = problem.packing.costs(Bundle(tuple(self._totals.items())), domains)
        else:
            costs = np.bincount(of_row, table.slack * allowed)[domains].astype(np.float64)
        return (allowed & (of_row == domains[position]) for position in ascending(costs))

    def _solve(self, allowed: Mask, branches: int = 0) -> Sliced[bool]:
        """Place everything on these rows, or leave the draft empty."""
        strategies = self._problem.strategies
        if strategies[self._strict_depth :][:1] == [SPREAD] and (yield from self._widest(allowed)):
            return True
        if (yield from self._greedy(allowed)):
            return True
        if choices := self._strict_choices(allowed):
            for choice in choices:
                self._problem.budget.check()
                if branches == _DEEPEST_BRANCH:
                    raise OutOfSteps
                if (yield from self._solve(choice, branches + 1)):
                    return True
            return False
        if STRICT_SPREAD in strategies:
            yield from match(self._draft, self._order, strategies.index(STRICT_SPREAD) + 1, allowed)
        else:
            yield from self._exhaust(allowed)
        if any(map(self._draft.missing, self._order)):
            yield from self._draft.clear()
            return False
        if len(strategies) > 1 or SPREAD in strategies:
            yield from self._draft.rebalance(allowed)
        return True

    def _widest(self, allowed: Mask) -> Sliced[bool]:
        """Reach as many domains as possible, and then add the bundles that are left."""
        yield from match(self._draft, self._order, self._strict_depth + 1, allowed)
        return (yield from self._complete(self._order, allowed))

    def _greedy(self, allowed: Mask) -> Sliced[bool]:
        """Place one kind of bundle after the other, with no going back."""
        if self._problem.strategies[-1] != PACK or np.count_nonzero(allowed) == 1:
            return (yield from self._complete(self._order, allowed))
        # All but the last go where there is most room for the others to follow.
        if not (yield from self._complete(self._order[:-1], allowed, -self._roominess())):
            return False
        if not (yield from self._complete(self._order, allowed)):
            return False
        if self._quick and self._packed_depth == len(self._problem.strategies):
            yield from self._tighten()
        return True

    def _complete(
        self, order: list[Bundle], allowed: Mask, bias: Floats | None = None
    ) -> Sliced[bool]:
        """Add these bundles to the draft, or else empty it."""
        if (yield from self._draft.fill(order, allowed, bias)) is None:
            return True
        yield from self._draft.clear()
        return False

    def _tighten(self) -> Sliced[None]:
        """Rearrange a finished draft on the nodes that it uses, if that spares one of them."""
        draft, table = self._draft, self._problem.table
        layout = draft.layout()
        rows = dict.fromkeys(row for _, (row, _) in layout)
        if len(rows) < 3 or self._repairing:
            return
        yield from draft.clear()
        roominess = self._roominess()
        fewer = sorted(rows, key=lambda row: -roominess[row])[:-1]
        if all(table.free(name)[fewer].sum() >= total for name, total in self._totals.items()):
            with suppress(OutOfSteps):
                layout = (yield from self._solver.solve(self._nodes(fewer))) or layout
        yield from draft.apply(layout)

    def _strict_choices(self, allowed: Mask) -> Iterator[Mask] | None:
        """The ways to settle one more STRICT_PACK beneath a SPREAD; None if all are settled."""
        problem = self._problem
        for depth, strategy in enumerate(problem.strategies):
            if strategy == STRICT_PACK and depth > self._strict_depth:
                parent, child = problem.domain_of(depth)[0], problem.domain_of(depth + 1)[0]
                children, first = np.unique(child[allowed], return_index=True)
                parents = parent[allowed][first]
                if len(crowded := (np.bincount(parents) > 1).nonzero()[0]):
                    elsewhere = allowed & (parent != crowded[0])
                    siblings = children[parents == crowded[0]]
                    return (elsewhere | (allowed & (child == sibling)) for sibling in siblings)
        return None

    def _exhaust(self, allowed: Mask) -> Sliced[None]:
        """Fill the draft if the bundles fit these rows in any way at all."""
        problem, table = self._problem, self._problem.table
        hosts = {}
        for bundle in self._order:
            hosts[bundle] = len(table.fitting(bundle, allowed))
            if problem.budget.spend(problem.pass_steps):
                yield
        # A bundle with as many nodes as there are bundles finds one free, so it can wait.
        order = sorted(hosts, key=hosts.__getitem__)
        scarce = {bundle: self._counts[bundle] for bundle in order}
        left = sum(self._counts.values())
        while scarce and hosts[next(reversed(scarce))] >= left:
            left -= scarce.popitem()[1]
        if selections(scarce) > MOST_SELECTIONS:
            yield from self._reorder(allowed)
            return
        useful = np.zeros_like(allowed)
        for bundle in scarce:
            useful[table.fitting(bundle, allowed)] = True
        rows = useful.nonzero()[0]
        in_use = problem.occupied(len(problem.strategies))
        merit = self._roominess() + 2 * _LOOKAHEAD_RESOURCES * in_use
        rows = rows[(-merit[rows]).argsort(kind="stable")]
        solver = Solver(scarce, problem.budget)
        layout = (yield from solver.solve(self._nodes(rows.tolist()))) if scarce else []
        if layout is not None:
            yield from self._draft.apply(layout)
            yield from self._draft.fill(order, allowed)

    def _reorder(self, allowed: Mask) -> Sliced[None]:
        """For too many bundles to exhaust: pack tightly, each time with the last misfit first."""
        problem, order = self._problem, self._order
        strategies = problem.strategies
        problem.strategies = [PACK if strategy == SPREAD else strategy for strategy in strategies]
        for _ in range(_REORDERINGS):
            problem.budget.check()
            if (misfit := (yield from self._draft.fill(order, allowed))) is None:
                break
            yield from self._draft.clear()
            order = [misfit, *(bundle for bundle in order if bundle is not misfit)]
        else:
            self._inconclusive = True
        problem.strategies = strategies

    def _roominess(self) -> Floats:
        """For each row, the shares of the option's total needs that it could meet, summed."""
        roominess = np.zeros(len(self._allowed))
        for name, total in islice(self._totals.items(), _LOOKAHEAD_RESOURCES):
            roominess += np.minimum(self._problem.table.free(name) / total, 1)
        return roominess
