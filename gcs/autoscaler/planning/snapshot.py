"""The cluster as it would be with more nodes and more groups, for the core's own search."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from operator import sub
from typing import TypeVar

from gcs.autoscaler.planning.offer import Offer
from gcs.core.placement import Candidate, Cluster, Found, Slot
from gcs.core.placement.node import footprints
from gcs.core.slicing import run_to_end
from gcs_common.model.nodes import is_closed
from gcs_common.model.quantities import GPU, Resources, to_units
from gcs_common.model.requirements import Bundle
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.node_pb2 import Node

_STEPS = 20_000
"""A purchase takes many searches, so each gets a small part of what the daemon would spend."""

_V = TypeVar("_V")
_Amounts = tuple[tuple[str, float], ...]


class ClusterSnapshot:
    """The real nodes, and those that a plan counts on."""

    def __init__(self, view: PollClusterResponse) -> None:
        self.cluster = Cluster()
        self.coming: dict[str, Offer] = {}
        """The nodes that have yet to register, in the order in which they were counted on."""
        self._undo_log: list[tuple[bool, Sequence[Bundle], Sequence[Slot]]] = []
        backed_off, unreachable = set(view.backed_off_node_ids), set(view.unreachable_node_ids)
        for node in view.nodes:
            if node.alive and not is_retired(node):
                self._add_real(node)
                # Any other node that is unreachable is back, or dead, before a new one could boot.
                away = node.outlives_agent and node.node_id in unreachable
                if away or is_closed(node) or node.node_id in backed_off:
                    self.cluster.set_usable(node.node_id, False)

    def expect(self, kept: int, nodes: Mapping[str, Offer]) -> None:
        """Keep the first `kept` coming nodes, and replace the rest, which are empty, by `nodes`."""
        latest = list(islice(reversed(self.coming), len(self.coming) - kept))
        for node_id in latest:
            if node_id not in nodes:
                del self.coming[node_id]
                self.cluster.remove_node(node_id)
        for node_id, offer in nodes.items():
            if node_id not in self.coming:
                self.coming[node_id] = offer
                offer.add_to(self.cluster, node_id)

    def find(self, candidate: Candidate, *, empty: bool = False) -> Sequence[Slot] | None:
        """Slots for the missing bundles; with `empty`, as if all other groups had left."""
        found = run_to_end(candidate.search(self.cluster, budget=_STEPS, empty=empty))
        return list(candidate.new_slots(found).values()) if isinstance(found, Found) else None

    def take(self, bundles: Sequence[Bundle], slots: Sequence[Slot]) -> None:
        """Place bundles where they were found to fit."""
        self._apply(True, bundles, slots)
        self._undo_log.append((True, bundles, slots))

    def keep(self, reserved: Iterable[tuple[Bundle, Slot]]) -> None:
        """Take as much of a waiting group's reservation as is free, as the daemon keeps it."""
        for footprint in footprints(pair for pair in reserved if pair[1].node_id in self.cluster):
            node = self.cluster.node(footprint.node_id)
            left = node.less([footprint])
            kept = [(name, node.free[name] - left.free[name], ()) for name, _ in footprint.amounts]
            shares = enumerate(map(sub, node.devices, left.devices))
            for name, units, devices in [*kept, *((GPU, share, (i,)) for i, share in shares)]:
                if units:
                    self.take([Bundle(((name, units),))], [Slot(node.id, devices)])

    def release(self, held: Iterable[tuple[Bundle, Slot]]) -> None:
        """Free bundles that a group would give up."""
        present = [pair for pair in held if pair[1].node_id in self.cluster]
        bundles, slots = [bundle for bundle, _ in present], [slot for _, slot in present]
        self._apply(False, bundles, slots)
        self._undo_log.append((False, bundles, slots))

    def undo(self) -> None:
        """Reverse the last call of `take` or `release`."""
        taken, bundles, slots = self._undo_log.pop()
        self._apply(not taken, bundles, slots)

    def reset(self) -> None:
        """Go back to the cluster as it is."""
        while self._undo_log:
            self.undo()
        self.expect(0, {})

    def _apply(self, take: bool, bundles: Sequence[Bundle], slots: Sequence[Slot]) -> None:
        if take:
            taken = self.cluster.take(bundles, slots, even_unusable=True)
            assert taken, "the slots were free a moment ago"
        else:
            self.cluster.release(bundles, slots)

    def _add_real(self, node: Node) -> None:
        node_id, total = node.node_id, _units(_pairs(node.resources_total))
        labels = dict(_pairs(node.labels))
        self.cluster.add_node(
            node_id, total, labels, launched=bool(node.instance_id), withdrawn=node.withdrawn_gpus
        )
        free = _units(_pairs(node.resources_available))
        self.cluster.assume_free(node_id, free, _shares(tuple(node.gpus_available[:])))


def is_retired(node: Node) -> bool:
    """Whether a node is drained and empty, and so will never hold a bundle again."""
    return node.HasField("drain_deadline") and node.HasField("idle_since")


def _pairs(given: Mapping[str, _V]) -> tuple[tuple[str, _V], ...]:
    """The items of a protobuf map, whose own `items` takes several times as long."""
    return tuple([(key, given[key]) for key in given])


@lru_cache(maxsize=4096)
def _units(amounts: _Amounts) -> Resources:
    return tuple((name, to_units(name, amount)) for name, amount in sorted(amounts))


@lru_cache(maxsize=4096)
def _shares(gpus: tuple[float, ...]) -> tuple[int, ...]:
    return tuple(to_units(GPU, left) for left in gpus)
