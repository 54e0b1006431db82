"""The whole cluster, were all bundles of some kind to leave. It rules searches out at once."""

from collections.abc import Callable, Iterable
from copy import copy

import numpy as np

from gcs.core.placement.arrays import Ints, widened
from gcs.core.placement.candidate import Candidate
from gcs.core.placement.cluster import Cluster, Supply
from gcs.core.placement.node import RELEASE, VACANT, Slot
from gcs.core.placement.search import NoFit
from gcs.core.placement.table import CapacityTable
from gcs.core.slicing import SEARCH_STEPS, SLICE, Budget, Sliced
from gcs_common.model.requirements import Bundle

_ROW_STEPS = 4


class VacatedCluster:
    """Follows a cluster only when it is read, by the rows that have changed since.

    `leaving` gives the bundles that would leave a node. Its answer may change only when something
    is taken or given back there.
    """

    def __init__(
        self, cluster: Cluster, leaving: Callable[[str], Iterable[tuple[Bundle, Slot]]]
    ) -> None:
        self._real, self._leaving = cluster.table, leaving
        self._cluster = copy(cluster)
        self._cluster.table = CapacityTable(cluster.catalog)
        self._stamps: Ints = np.zeros(0, np.int64)

    def catch_up(self, steps: int = SLICE) -> bool:
        """Follow the cluster for some steps at most, and say whether that was enough."""
        real, table, budget = self._real, self._cluster.table, Budget(steps)
        real.sync(steps)
        if real.stale:
            return False
        if len(self._stamps) < len(real.stamp):
            self._stamps = widened(self._stamps, len(real.stamp))
        for row in (self._stamps != real.stamp).nonzero()[0][:steps].tolist():
            if budget.exhausted:
                return False
            node = real.nodes[row]
            freed = [] if node is VACANT else list(self._leaving(node.id))
            table.set_node(row, node.changed_by(freed, RELEASE), launched=False)
            table.sync()
            self._stamps[row] = real.stamp[row]
            budget.spend(_ROW_STEPS + len(freed))
        table.usable = real.usable.copy()
        return True

    def supply(self, bundle: Bundle, within: tuple[str, ...]) -> Supply | None:
        """See `Cluster.supply`. None if this is too far behind the cluster to say so quickly."""
        return self._cluster.supply(bundle, within) if self.catch_up(SLICE // 10) else None

    def sift(self, candidates: Iterable[Candidate]) -> Sliced[list[Candidate]]:
        """Some candidates, less those that a short search shows not to fit even here."""
        hopeful, budget = [], Budget()
        for candidate in candidates:
            search = candidate.search(self._cluster, budget=SLICE)
            # A group's own bundles may be among those that leave, and must not be freed twice.
            is_known = not candidate.own and self.catch_up()
            if not (is_known and isinstance(budget.run(search, slices=1), NoFit)):
                hopeful.append(candidate)
            if budget.spend(SEARCH_STEPS + len(candidate.option.bundles)):
                yield
        return hopeful
