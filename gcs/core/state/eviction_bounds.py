"""The most room that eviction could make, for a few limits on the victims' priority."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from gcs.core.placement import Cluster, Slot
from gcs.core.placement.vacated import VacatedCluster
from gcs.core.state.group import Group
from gcs.core.state.node import NodeInfo
from gcs.core.state.preemptibles import Preemptibles
from gcs.core.state.reservations import Reservations
from gcs_common.model.requirements import Bundle

_LIMITS = 8
"""Each limit costs a table of all nodes. Beyond so many, a looser one stands in."""


class EvictionBounds:
    """Each is the cluster without its preemptible groups up to a priority, and without claims."""

    def __init__(
        self,
        capacity: Cluster,
        nodes: Mapping[str, NodeInfo],
        residents: Mapping[NodeInfo, Iterable[Group]],
        reservations: Reservations,
        preemptibles: Preemptibles,
    ) -> None:
        self._capacity, self._nodes, self._residents = capacity, nodes, residents
        self._reservations, self._preemptibles = reservations, preemptibles
        self.loosest = VacatedCluster(capacity, partial(self._leaving, math.inf))
        self._by_spared: dict[float, VacatedCluster] = {math.inf: self.loosest}
        """By the lowest priority that stays."""

    def up_to(self, priority: float) -> VacatedCluster:
        """A cluster with no less room than evicting every group up to a priority would make."""
        known, present = self._by_spared, self._preemptibles.by_priority
        spared = min((other for other in present if other > priority), default=math.inf)
        if spared not in known and len(known) >= _LIMITS:
            for unused in known.keys() - present.keys() - {math.inf}:
                del known[unused]
        if spared not in known and len(known) < _LIMITS:
            known[spared] = VacatedCluster(self._capacity, partial(self._leaving, spared))
        return known[min(limit for limit in known if limit >= spared)]

    def _leaving(self, spared: float, node_id: str) -> Iterator[tuple[Bundle, Slot]]:
        if node := self._nodes.get(node_id):  # A plan may suppose nodes that do not exist.
            for group in self._residents[node]:
                if group.policy.preemptible and group.policy.priority < spared:
                    yield from group.held_on(node)
            yield from self._reservations.claimed_on(node)
