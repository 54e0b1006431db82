"""The nodes as autoscalers see them, and as they would be with more beside them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gcs.core.placement.suggestions import unknown_keys
from gcs.core.state.cluster import ClusterState
from gcs.core.state.node import NodeInfo
from gcs.core.state.records import node_record
from gcs_common.model.errors import AlreadyExists, quote
from gcs_protos.v1 import node_pb2
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse


class NodeView:
    """Reads of all live nodes at once."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._encoded: dict[NodeInfo, tuple[object, int, bytes]] = {}

    def records(self) -> dict[int, bytes]:
        """Each node's record by its sequence. Only those that have changed are encoded again."""
        known, self._encoded, cluster = self._encoded, {}, self._state.capacity
        for node in self._state.nodes.values():
            version = (
                node.record.SerializeToString(),
                cluster.node(node.id),
                [r.footprints[node] for r in self._state.reservations.waiting_on(node)],
                bool(self._state.residents[node]) or node.idle_since,
                node.reachable,
            )
            entry = known.get(node)
            if entry is None or entry[0] != version:
                record = node_record(self._state, node)
                record.unreachable = not node.reachable
                entry = version, record.sequence, record.SerializeToString()
            self._encoded[node] = entry
        return {sequence: record for _, sequence, record in self._encoded.values()}

    def conditions(self) -> Iterator[PollClusterResponse]:
        """Why nodes take no bundles, where no record says it, as small parts of a view."""
        for node in self._state.nodes.values():
            if not node.reachable:
                yield PollClusterResponse(unreachable_node_ids=[node.id])
            if node.backed_off:
                yield PollClusterResponse(backed_off_node_ids=[node.id])

    def unknown_keys(self, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each key of a quota that no node has, with a sentence that names any near match."""
        return unknown_keys(self._state.capacity.catalog, keys)

    @contextmanager
    def supposing(self, records: Sequence[node_pb2.Node]) -> Iterator[None]:
        """Let searches find some nodes that do not exist. The scheduler must not step meanwhile."""
        cluster, added = self._state.capacity, []
        try:
            for record in records:
                if record.node_id in cluster:
                    raise AlreadyExists(f"node_id: {quote(record.node_id)} is taken")
                node = NodeInfo(record, 0, reachable=True)
                cluster.add_node(node.id, tuple(node.total.items()), node.labels)
                added.append(node.id)
            yield
        finally:
            for node_id in added:
                cluster.remove_node(node_id)
