"""The nodes as autoscalers see them, and as they would be with more beside them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gcs.core.ledger import Ledger
from gcs.core.node import Node
from gcs_common.model.errors import AlreadyExists, quote
from gcs_protos.v1 import node_pb2
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse


class Survey:
    """Reads of all live nodes at once."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._encoded: dict[Node, tuple[object, int, bytes]] = {}

    def records(self) -> dict[int, bytes]:
        """Each node's record by its sequence. Only those that have changed are encoded again."""
        known, self._encoded, cluster = self._encoded, {}, self._ledger.cluster
        for node in self._ledger.nodes.values():
            state = (
                node.record.SerializeToString(),
                cluster.stamp(node.id),
                bool(node.groups) or node.idle_since,
            )
            entry = known.get(node)
            if entry is None or entry[0] != state:
                record = self._ledger.describe(node)
                entry = state, record.sequence, record.SerializeToString()
            self._encoded[node] = entry
        return {sequence: record for _, sequence, record in self._encoded.values()}

    def conditions(self) -> Iterator[PollClusterResponse]:
        """Why nodes take no bundles, where no record says it, as small parts of a view."""
        for node in self._ledger.nodes.values():
            if not node.reachable:
                yield PollClusterResponse(unreachable_node_ids=[node.id])
            if node.backed_off:
                yield PollClusterResponse(backed_off_node_ids=[node.id])

    def capacity(
        self, node_ids: Sequence[str]
    ) -> Iterator[tuple[Node, dict[str, int], tuple[int, ...]]]:
        """Those of some nodes that live, with what is free of their resources and of each GPU."""
        cluster = self._ledger.cluster
        for node in filter(None, map(self._ledger.nodes.get, node_ids)):
            yield node, dict(cluster.free(node.id)), cluster.free_devices(node.id)

    @contextmanager
    def supposing(self, records: Sequence[node_pb2.Node]) -> Iterator[None]:
        """Let searches find some nodes that do not exist. The scheduler must not step meanwhile."""
        cluster, added = self._ledger.cluster, []
        try:
            for record in records:
                if record.node_id in cluster:
                    raise AlreadyExists(f"node_id: {quote(record.node_id)} is taken")
                node = Node(record, 0, reachable=True)
                cluster.add_node(node.id, tuple(node.total.items()), node.labels)
                added.append(node.id)
            yield
        finally:
            for node_id in added:
                cluster.remove_node(node_id)
