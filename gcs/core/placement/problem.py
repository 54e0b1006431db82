"""The input of one search: the bundles to place, and its own view of the nodes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile

import numpy as np

from gcs.core.placement.arrays import Ints, Mask, fold
from gcs.core.placement.catalog import Domains
from gcs.core.placement.cluster import Cluster
from gcs.core.placement.node import RELEASE, TAKE, Footprint, Slot
from gcs.core.slicing import SLICE, Budget, Sliced
from gcs_common.model.requirements import Bundle, OptionSpec, Strategy, total_resources
from gcs_protos.v1.spec_pb2 import PACK, STRICT_PACK, STRICT_SPREAD

_ROWS_PER_SLICE = 2 * SLICE


def effective_strategies(option: OptionSpec) -> list[Strategy]:
    """The strategy of each topology level and then of the nodes, with what they imply spelled out.

    Each applies inside every domain of the level above.
    """
    if not option.topology:
        return [option.strategy]
    strategies = [level.strategy for level in option.topology] + [option.strategy]
    if STRICT_SPREAD in strategies:  # Below it, each domain has a single bundle.
        below = strategies.index(STRICT_SPREAD) + 1
        strategies[below:] = [PACK] * (len(strategies) - below)
    for depth in reversed(range(len(strategies) - 1)):  # One rack can only lie in one zone.
        if strategies[depth : depth + 2] == [PACK, STRICT_PACK]:
            strategies[depth] = STRICT_PACK
    return strategies


def packed_within(option: OptionSpec) -> tuple[str, ...]:
    """The path of labels, such as zone and rack, in one domain of which all bundles must lie."""
    packed = list(takewhile(STRICT_PACK.__eq__, effective_strategies(option)))
    return tuple(level.label for level in option.topology[: len(packed)])


class Problem:
    """Depth 0 is the whole cluster, each topology level is one deeper, and the nodes are deepest.

    `strategies[depth]` divides the bundles of a domain at `depth` among its children.
    """

    def __init__(
        self,
        cluster: Cluster,
        option: OptionSpec,
        fixed: Sequence[Slot | None],
        empty: bool,
        budget: int,
    ) -> None:
        self.packing = cluster.packing
        self.budget = Budget(budget)
        self.table = cluster.blank if empty else cluster.table
        self.strategies = effective_strategies(option)
        self.slots = list(fixed) or [None] * len(option.bundles)
        """One entry for each bundle. A search that succeeds fills in the missing ones."""
        self.wanted: dict[Bundle, list[int]] = {}
        """The indexes to place, for each distinct bundle."""
        for index, bundle in enumerate(option.bundles):
            if not fixed or fixed[index] is None:
                self.wanted.setdefault(bundle, []).append(index)
        self.allowed: Mask = self.table.usable
        self.load: Ints | None = None
        """The option's own bundles in each row, once there are any."""
        self.domains: list[Domains] = []
        self.pass_steps = 6 + len(self.allowed) // 400
        """What it costs to try one bundle on every row."""
        path: tuple[str, ...] = ()
        for level in option.topology:
            path += (level.label,)
            self.domains.append(cluster.catalog.domains(path))
            self.allowed = self.allowed & cluster.catalog.labelled(level.label)
        self._forked = False

    def counts(self) -> dict[Bundle, int]:
        """How many of each distinct bundle are to be placed."""
        return {bundle: len(indexes) for bundle, indexes in self.wanted.items()}

    def leading(self, *strategies: Strategy) -> int:
        """The depth down to which every level has one of these strategies."""
        return len(list(takewhile(strategies.__contains__, self.strategies)))

    def detach(self) -> None:
        """Go on with a private copy of the table, which can be changed and outlasts a pause."""
        if not self._forked:
            self._forked = True
            self.allowed = self.allowed.copy()
            self.table = self.table.fork(total_resources(self.counts()))

    def exclude(self, rows: Mapping[str, int], node_ids: Collection[str]) -> None:
        """Allow no bundle on some nodes."""
        if node_ids:
            size, self.allowed = len(self.allowed), self.allowed.copy()
            self.allowed[[row for id_ in node_ids if (row := rows.get(id_, size)) < size]] = False

    def domain_of(self, depth: int) -> tuple[Ints, int]:
        """Each row's domain at a depth, and the number of such domains."""
        size = len(self.allowed)
        if depth == 0:
            return np.zeros(size, np.int64), 1
        if depth == len(self.strategies):
            return np.arange(size), size
        of_row, parent = self.domains[depth - 1]
        return of_row, len(parent)

    def load_at(self, depth: int) -> Ints | None:
        """The option's own bundles in each domain at a depth."""
        if self.load is None or depth == len(self.strategies):
            return self.load
        return fold(np.add, self.load, *self.domain_of(depth))

    def compatible(self, allowed: Mask) -> Mask:
        """The allowed rows that the strict strategies leave open, given the bundles in place."""
        if self.load is None:
            return allowed
        for depth, strategy in enumerate(self.strategies):
            if strategy == STRICT_SPREAD:
                allowed = allowed & ~self.occupied(depth + 1)
            elif strategy == STRICT_PACK:
                allowed = allowed & (self.occupied(depth + 1) | ~self.occupied(depth))
        return allowed

    def occupied(self, depth: int) -> Mask:
        """The rows whose domain at a depth has one of the option's bundles."""
        load = self.load_at(depth)
        assert load is not None
        return load[self.domain_of(depth)[0]] > 0


def build_problem(
    cluster: Cluster,
    option: OptionSpec,
    fixed: Sequence[Slot | None],
    freed: Iterable[tuple[Bundle, Slot]],
    empty: bool,
    reserved: Sequence[Footprint],
    budget: int,
) -> Sliced[Problem]:
    """Set up a problem from the arguments of `search`."""
    changes = [] if empty else [(bundle, slot, RELEASE) for bundle, slot in freed]
    if empty and fixed:
        changes = [(b, slot, TAKE) for b, slot in zip(option.bundles, fixed, strict=True) if slot]
    while len(cluster.table.stale) > _ROWS_PER_SLICE:
        cluster.table.sync(_ROWS_PER_SLICE)
        yield
    cluster.table.sync()
    problem = Problem(cluster, option, fixed, empty, budget)
    rows = cluster.catalog.rows
    if survivors := [rows[slot.node_id] for slot in fixed if slot and slot.node_id in rows]:
        problem.load = np.bincount(survivors, minlength=len(problem.allowed))
    if changes:
        problem.detach()
        table = problem.table
        # The rows are looked up before any pause, during which a node could give up its row.
        located = [(bundle, slot, sign, rows.get(slot.node_id)) for bundle, slot, sign in changes]
        for bundle, slot, sign, row in located:
            if row is not None:
                table.put(row, table.nodes[row].changed(bundle, slot.devices, sign))
            if problem.budget.spend(1):
                table.sync()
                yield
        table.sync()
    if reserved and not empty:
        _keep_off(problem, reserved, rows)
    return problem


def _keep_off(problem: Problem, reserved: Sequence[Footprint], rows: Mapping[str, int]) -> None:
    """Take reserved capacity out of a problem. Most such nodes are full, or wholly reserved."""
    useful = np.ones_like(problem.allowed)
    if len(problem.wanted) < len(reserved):
        useful[:] = False
        for bundle in problem.wanted:
            useful[problem.table.fitting(bundle, problem.allowed)] = True
    by_row: dict[int, list[Footprint]] = {}
    for footprint in reserved:
        if (row := rows.get(footprint.node_id, len(useful))) < len(useful) and useful.item(row):
            by_row.setdefault(row, []).append(footprint)
    problem.allowed = problem.allowed.copy()
    for row, kept in by_row.items():
        if any(map((node := problem.table.nodes[row]).holds, problem.wanted)):
            if any(map((rest := node.less(kept)).holds, problem.wanted)):
                problem.detach()
                problem.table.put(row, rest)
            else:
                problem.allowed[row] = False
    problem.table.sync()
