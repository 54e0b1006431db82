"""Reads from a group's record where work can be sent, and what it is to be told there."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from gcs_common.transport.trust import Token
from gcs_common.work.agents import SharedConnection, agent_target
from gcs_protos.v1.group_pb2 import NodeEndpoint, PlacementGroupTableData
from gcs_protos.v1.history_pb2 import GroupEvent
from gcs_protos.v1.work_pb2 import BundleClaim, Roster, Setting

ANSWER_SECONDS = 2.0
"""How long the daemon's news and a node's answer about the same event may be apart."""
UNREACHABLE_SECONDS = 30.0
"""How long work waits for a node that the daemon calls alive, which is longer than it can err."""
SILENCE_SECONDS = 10.0
"""How long ranks wait for a daemon that neither takes their output nor says that it is there."""
NO_AGENTS = "the group's nodes are simulated or belong to Ray, and run no tasks"


@dataclass
class NodeBundles:
    """A node, and some of the group's bundles on it."""

    endpoint: NodeEndpoint
    claims: list[BundleClaim] = field(default_factory=list)

    def connect(self, token: Token) -> SharedConnection:
        """A connection to the node's agent."""
        return SharedConnection(agent_target(token, self.endpoint.agent_id, self.endpoint.address))

    def is_held(self, record: PlacementGroupTableData) -> bool:
        """Whether all of these bundles still stand."""
        return holds(record, self.endpoint.node_id, self.claims)


def holds(record: PlacementGroupTableData, node_id: str, claims: Iterable[BundleClaim]) -> bool:
    """Whether a group still has all of these bundles, on this node."""
    grants, bundles = record.grants, record.bundles
    return all(
        claim.bundle_index < len(bundles)
        and bundles[claim.bundle_index].node_id == node_id
        and grants[claim.bundle_index].epoch == claim.epoch
        for claim in claims
    )


def time_to_answer(record: PlacementGroupTableData) -> float:
    """How long to wait for a silent node whose bundles have just gone, before work starts anew.

    A node that the daemon has given up has frozen its work. One whose bundles were merely released
    may be cut off, and have yet to.
    """
    latest = {event.kind for event in record.history if event.time == record.history[-1].time}
    released = GroupEvent.RELEASED in latest and GroupEvent.LOST not in latest
    return UNREACHABLE_SECONDS if released else ANSWER_SECONDS


def host_of(node: NodeEndpoint) -> str:
    """What a node is called, which is after its host unless it was given a name."""
    return node.name or node.address.rpartition(":")[0]


def node_name(node: NodeEndpoint) -> str:
    """A node, for people to read."""
    return f"node {node.node_id[:8]}" + (f" ({host})" if (host := host_of(node)) else "")


def bundles_by_node(
    record: PlacementGroupTableData, indexes: Collection[int]
) -> dict[str, NodeBundles]:
    """The nodes of these bundles, by id and in order. Lost bundles are left out."""
    endpoints = {endpoint.node_id: endpoint for endpoint in record.endpoints}
    nodes: dict[str, NodeBundles] = {}
    for index in indexes:
        if node_id := record.bundles[index].node_id:
            claim = BundleClaim(bundle_index=index, epoch=record.grants[index].epoch)
            nodes.setdefault(node_id, NodeBundles(endpoints[node_id])).claims.append(claim)
    return nodes


def setting_of(
    record: PlacementGroupTableData,
    token: Token,
    scope: str,
    node_ids: Sequence[str],
) -> Setting:
    """What to tell processes, whose barrier has a rank on each of these nodes."""
    option = record.scheduling_strategy[record.active_option_index]
    host = next((e for e in record.endpoints if e.node_id == node_ids[0]), NodeEndpoint())
    return Setting(
        group_name=record.name,
        option_name=option.name,
        option_metadata=option.metadata,
        roster=Roster(
            scope=scope,
            node_ids=node_ids,
            address=host.address,
            agent_id=host.agent_id,
            token=token.reveal(),
            node_names={node.node_id: host_of(node) for node in record.endpoints},
        ),
    )
