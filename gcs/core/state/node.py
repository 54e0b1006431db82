"""A node as the scheduler knows it. Its free capacity is in `placement.Cluster`."""

from typing import NamedTuple

from gcs.core.state.events import NodeName
from gcs_common.model import limits
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.nodes import gpu_count, is_closed, is_faulty
from gcs_common.model.quantities import GPU, parse_resources
from gcs_common.model.quotas import MODEL_PREFIX
from gcs_protos.v1.group_pb2 import NodeEndpoint, PlacementGroupTableData
from gcs_protos.v1.node_pb2 import Node


def total_of(record: Node) -> dict[str, int]:
    """What a node offers, in units."""
    return dict(parse_resources(record.resources_total, "", limits.RESOURCES_PER_NODE))


class FailureStreak(NamedTuple):
    """Jobs without restarts that failed soon after their start, one after another, on one node."""

    length: int = 0
    owners: frozenset[tuple[str, str]] = frozenset()
    uses_gpus: bool = False
    time: float = 0.0
    """When the last one failed."""

    def extended(self, owner: tuple[str, str], uses_gpus: bool, now: float) -> "FailureStreak":
        """The streak after one more."""
        owners = self.owners | {owner}
        return FailureStreak(self.length + 1, owners, self.uses_gpus or uses_gpus, now)


class NodeInfo:
    """A node's stored record, and whether it may take bundles."""

    def __init__(self, record: Node, now: float, *, reachable: bool) -> None:
        self.record = record
        self.id = record.node_id
        self.alive = record.alive
        self.labels = dict(record.labels)
        self.total = total_of(record)
        model = self.labels.get(ACCELERATOR_TYPE)
        self.model_key = model and MODEL_PREFIX + model
        """The key of a quota to which its GPUs are charged, if it names their model."""
        self.kind = self.model_key or GPU * bool(gpu_count(record))
        """Work can be expected to do as well on one node of a kind as on another."""
        self.name = record.name or record.hostname or self.id[:8]
        self.mention = NodeName(self.id, record.name or record.hostname)
        self.reachable = reachable
        self.backed_off = False
        self.failures = 0
        """The assignments in a row that it has refused or left unanswered."""
        self.idle_since = now
        endpoint = NodeEndpoint(node_id=self.id, agent_id=record.agent_id, address=record.address)
        endpoint.name = self.mention.name
        self.endpoint = PlacementGroupTableData(endpoints=[endpoint]).SerializeToString()
        """Its part of the record of each group that it holds."""

    @property
    def drained(self) -> bool:
        """Whether its groups are to leave."""
        return self.record.HasField("drain_deadline")

    @property
    def is_faulty(self) -> bool:
        """Whether work is kept off it because it would fail there."""
        return is_faulty(self.record)

    @property
    def closed(self) -> bool:
        """Whether it takes no new bundles, at someone's request or because it is faulty."""
        return is_closed(self.record)

    @property
    def usable(self) -> bool:
        """Whether it may take new bundles."""
        return self.alive and self.reachable and not self.backed_off and not self.closed
