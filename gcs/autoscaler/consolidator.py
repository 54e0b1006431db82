"""Drains machines that stay nearly empty, when their groups may move and fit on the others."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import structlog

from gcs.autoscaler.config import AnyConfig
from gcs.autoscaler.fleet import Census
from gcs.autoscaler.planning.consolidation import dispensable
from gcs.autoscaler.surplus import bounds
from gcs_client import Api
from gcs_common.model.errors import FailedPrecondition, NotFound
from gcs_common.model.nodes import is_faulty
from gcs_common.model.quantities import GPU
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.node_pb2 import Node

log = structlog.get_logger()

_INTERVAL = 60.0
"""The most time between two looks. Each lists all groups."""
_DEADLINE = 24 * 3600.0
"""Groups move at once, so the deadline only has to leave them their whole grace period."""


class Consolidator:
    """A drained machine is terminated once it is empty, as any other is."""

    def __init__(self, config: AnyConfig, api: Api) -> None:
        self._config, self._api = config, api
        self._underused_since: dict[str, float] = {}
        self._deadlines: dict[str, float] = {}
        """Of the drains that it asked for, by node id."""
        self._next_look = 0.0

    def call_off(self, view: PollClusterResponse) -> bool:
        """End each drain whose group has lost its new place to another. Says whether any was."""
        self._deadlines = {
            node.node_id: node.drain_deadline
            for node in view.nodes
            if node.alive and self._deadlines.get(node.node_id) == node.drain_deadline
        }
        waiting = (r for r in view.requests if r.kind != r.UPGRADE and not r.claimed)
        stuck = self._deadlines and self._deadlines.keys() & {
            bundle.node_id for request in waiting for bundle in request.held
        }
        for node_id in stuck:
            del self._deadlines[node_id]
            with suppress(NotFound):
                self._api.undrain_node(node_id).result()
        return bool(stuck)

    def step(
        self, view: PollClusterResponse, census: Census, needed: Collection[str], now: float
    ) -> None:
        """Drain what can be spared. Needed, cordoned and reserved nodes neither give nor take."""
        kept = (n for n in view.nodes if n.cordoned or is_faulty(n) or n.reservation_count)
        needed = {*needed, *(node.node_id for node in kept)}
        config, nodes = self._config, {id_: node for id_, (_, node) in census.running.items()}
        self._underused_since = {
            id_: self._underused_since.get(id_, now)
            for id_, node in nodes.items()
            if _utilization(node) < config.consolidate_below
            and not (node.HasField("drain_deadline") or node.node_id in needed)
        }
        due = {
            i for i, since in self._underused_since.items() if now - since >= config.idle_timeout
        }
        idle = {node.node_id for node in nodes.values() if node.HasField("idle_since")}
        leaving = (i for i, node in census.running.values() if node.HasField("drain_deadline"))
        counts = census.counts() - Counter(instance.node_type for instance in leaving)
        candidates = {}
        for members in census.allocations():
            name = members[0].node_type
            if all(instance.id in due for instance in members):
                node_ids = frozenset(nodes[instance.id].node_id for instance in members)
                if node_ids - idle and counts[name] - len(members) >= bounds(config, name)[0]:
                    counts[name] -= len(members)
                    candidates[node_ids] = name
        if not candidates or now < self._next_look:
            return
        self._next_look = now + min(_INTERVAL, config.idle_timeout)
        groups = self._api.list_groups(all_namespaces=True).result()
        dearest_first = sorted(candidates, key=lambda ids: -self._price(candidates[ids]))
        for node_ids in dispensable(view, groups, dearest_first, {*needed, *idle}):
            log.info("draining nodes whose groups fit elsewhere", nodes=sorted(node_ids))
            for node_id in node_ids:
                # Another group may have come since the listing.
                with suppress(FailedPrecondition, NotFound):
                    drain = self._api.drain_node(node_id, _DEADLINE, only_if_movable=True)
                    drained = drain.result()
                    if drained.drain_deadline - drained.drain_time > _DEADLINE - 1:
                        self._deadlines[node_id] = drained.drain_deadline

    def _price(self, node_type: str) -> float:
        kind = self._config.node_types.get(node_type)
        return (kind and kind.price) or 0


def _utilization(node: Node) -> float:
    """The share in use of its GPUs, or if it has none, of its fullest resource."""
    total, free = node.resources_total, node.resources_available
    names = [GPU] if total.get(GPU) else [name for name in total if total[name]]
    return max((1 - free[name] / total[name] for name in names), default=0)
