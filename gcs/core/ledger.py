"""Who holds what. Every change to a placement is made here, and noted for the next `Decisions`."""

from collections import deque
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from gcs.core import history
from gcs.core.group import CREATED, Group, Placement, Proposal
from gcs.core.node import Node
from gcs.core.placement import Cluster
from gcs.core.settings import Settings
from gcs.core.timers import Clock
from gcs_common.model.quantities import UNIT, Resources, to_amounts
from gcs_protos.v1 import node_pb2
from gcs_protos.v1.node_pb2 import HeldBundle, Holding

_TOLD_PER_STEP = 1000


class Decisions(NamedTuple):
    """All that has changed since the last step. Store the records, then send the holdings."""

    groups: list[Group]
    """Each changed group once. The scheduler has forgotten those that are REMOVED."""
    nodes: list[node_pb2.Node]
    """The record of each node that joined, died, or was drained or undrained."""
    holdings: list[Holding]
    """In an order in which no node is ever asked to hold more than it has."""
    sync: bool
    """False if the only changes follow from confirmations, which nodes would repeat."""
    busy: bool
    """Whether more scheduling is due at once."""


class Ledger:
    """The live groups and nodes, and the changes that others have yet to act on."""

    def __init__(self, settings: Settings, now: float) -> None:
        self.settings = settings
        self.clock = Clock(now)
        self.cluster = Cluster()
        self.groups: dict[str, Group] = {}
        self.nodes: dict[str, Node] = {}
        self.instances: dict[str, Node] = {}
        """The latest node of each machine that an autoscaler launched."""
        self.drained: set[Node] = set()
        self.returning: set[Node] = set()
        """Restored nodes that are expected to attach again in a moment."""
        self.placed: dict[Group, None] = {}
        """The groups that hold bundles, the one that was last assigned some at the end."""
        self.preemptible: dict[int, dict[Group, None]] = {}
        """Those of them that may be evicted, by priority."""

        self.unstored_changes = 0
        """Counts changes that autoscalers see and no record shows: to wants and to usability."""

        self.stale: deque[Group] = deque()
        """Groups to review."""
        self.freed: dict[Node, None] = {}
        """Nodes that may now have something for a waiting group."""

        self.untold: dict[Group, list[Node]] = {}
        """The nodes that have yet to hear of a large assignment. Unlike a release, it can wait."""

        self.must_sync = False
        """Whether anything but confirmations is yet to be handed over."""

        self._changed_groups: dict[Group, None] = {}
        self._changed_nodes: dict[Node, None] = {}
        self._holdings: list[Holding] = []

    def save(self, group: Group, *, sync: bool = True) -> None:
        """Have the group's record stored."""
        self._changed_groups[group] = None
        self.must_sync |= sync

    def revisit(self, group: Group) -> None:
        """Have the group reviewed before anything more is placed."""
        if not group.stale:
            group.stale = True
            self.stale.append(group)

    def save_node(self, node: Node) -> None:
        """Have the node's record stored."""
        self._changed_nodes[node] = None
        self.must_sync = True

    def decisions(self, busy: bool) -> Decisions:
        """Hand over what has changed."""
        nodes = [self.describe(node) for node in self._changed_nodes]
        groups = list(self._changed_groups)
        decisions = Decisions(groups, nodes, self._holdings, self.must_sync, busy)
        self._changed_groups, self._changed_nodes, self._holdings = {}, {}, []
        self.must_sync = False
        return decisions

    def add_node(self, node: Node) -> None:
        """Count a node's capacity."""
        self.nodes[node.id] = node
        if node.record.instance_id:
            self.instances[node.record.instance_id] = node
        self.cluster.add_node(node.id, tuple(node.total.items()), node.labels)
        self.update_node(node)

    def update_node(self, node: Node) -> None:
        """Act on a change in whether a live node may take bundles."""
        usable = node.usable
        self.unstored_changes += 1
        self.cluster.set_usable(node.id, usable)
        (self.drained.add if node.drained else self.drained.discard)(node)
        if node.reachable:
            self.freed[node] = None

    def remove_node(self, node: Node, cause: str) -> None:
        """Forget a dead node. Each of its groups takes the loss when it is reviewed."""
        node.alive = node.record.alive = False
        node.record.death_cause = cause
        del self.nodes[node.id]
        if self.instances.get(node.record.instance_id) is node:
            del self.instances[node.record.instance_id]
        self.cluster.remove_node(node.id)
        self.drained.discard(node)
        self.clock.cancel(node)
        self.save_node(node)
        for group in node.groups:
            group.stricken = True
            self.revisit(group)

    def describe(self, node: Node) -> node_pb2.Node:
        """The node's record, with what is free on it now."""
        record = node_pb2.Node()
        record.CopyFrom(node.record)
        if node.alive:
            record.resources_available.update(to_amounts(self.cluster.free(node.id)))
            record.gpus_available.extend(free / UNIT for free in self.cluster.free_devices(node.id))
            if not node.groups:
                record.idle_since = node.idle_since
        else:
            record.resources_available.update(dict.fromkeys(node.total, 0))
        return record

    def assign(self, group: Group, proposal: Proposal, *, claimed: bool = False) -> bool:
        """Make the group whole and ask its new nodes to confirm; or say that the slots are gone."""
        option = group.requirements.options[proposal.option_index]
        bundles = [option.bundles[index] for index in proposal.slots]
        if not self.cluster.take(bundles, list(proposal.slots.values()), even_unusable=claimed):
            return False
        placement = group.placement or Placement(
            proposal.option_index, option, proposal.passed_over
        )
        group.epoch += 1
        group.infeasible = False
        unconfirmed: dict[Node, None] = {}
        group.unconfirmed = unconfirmed
        group.confirm_by = self.clock.now + self.settings.assignment_timeout
        placement.time = self.clock.now
        for index, slot in proposal.slots.items():
            node = self.nodes[slot.node_id]
            placement.put(index, slot, node, group.epoch)
            unconfirmed[node] = None
        if group.awaited is not None:
            group.awaited.update(unconfirmed)
        self.enter(group, placement)
        history.assigned(group, self.clock.now, proposal)
        if len(unconfirmed) > _TOLD_PER_STEP:
            self.untold[group] = list(unconfirmed)
        else:
            self.tell(group, unconfirmed)
        self.save(group)
        self.revisit(group)
        return True

    def enter(self, group: Group, placement: Placement) -> None:
        """Record a placement whose capacity has been taken."""
        group.placement = placement
        for node in placement.shares:
            node.groups[group] = None
        self.placed.pop(group, None)
        self.placed[group] = None
        if group.policy.preemptible:
            self.preemptible.setdefault(group.policy.priority, {})[group] = None

    def release(self, group: Group, indexes: Collection[int] | None = None) -> None:
        """Free the bundles with these indexes, or all of them."""
        placement = group.placement
        if placement is None:
            return
        if group.state == CREATED:
            group.waiting_since = self.clock.now
        bundles, slots = placement.option.bundles, placement.slots
        # What was on a dead node is not given back: another may have joined under its id since.
        if dead := {node.id for node in placement.shares if not node.alive}:
            slots = [None if slot and slot.node_id in dead else slot for slot in slots]
        if indexes is None or len(indexes) + placement.missing == len(slots):
            self.cluster.release(bundles, slots)
            nodes = left = list(placement.shares)
            self._leave(group)
        else:
            self.cluster.release([bundles[i] for i in indexes], [slots[i] for i in indexes])
            nodes = placement.clear(indexes)
            left = [node for node in nodes if node not in placement.shares]
        for node in left:
            del node.groups[group]
            node.idle_since = self.clock.now
        for node in nodes:
            self.freed[node] = None
        if group.awaited:
            group.awaited.difference_update(left)
        group.epoch += 1
        group.unconfirmed = None
        self.untold.pop(group, None)
        self.tell(group, nodes)
        self.save(group)

    def _leave(self, group: Group) -> None:
        group.placement = None
        del self.placed[group]
        if group.policy.preemptible:
            peers = self.preemptible[group.policy.priority]
            del peers[group]
            if not peers:
                del self.preemptible[group.policy.priority]

    def tell(self, group: Group, nodes: Iterable[Node]) -> None:
        """Send each of the nodes what it should now hold for the group."""
        for node in nodes:
            if node.alive:
                self._holdings.append(holding_of(group, node))

    def tell_more(self) -> None:
        """Go on with the assignments that were too large for one step."""
        untold, self.untold = self.untold, {}
        for group, nodes in untold.items():
            self.tell(group, nodes[:_TOLD_PER_STEP])
            if rest := nodes[_TOLD_PER_STEP:]:
                self.untold[group] = rest


def holding_of(group: Group, node: Node) -> Holding:
    """All that the node should hold for the group."""
    holding = Holding(node_id=node.id, placement_group_id=group.id)
    placement = group.placement
    if placement and (indexes := placement.shares.get(node)):
        bundles, epochs, add = placement.option.bundles, placement.epochs, holding.bundles.add
        for index in sorted(indexes):
            held = add()
            slot = placement.slots[index]
            assert slot
            held.MergeFromString(_encode(bundles[index].resources, slot.devices, epochs[index]))
            held.bundle_index = index
        holding.epoch = max(map(epochs.__getitem__, indexes))
        holding.option_index = placement.option_index
        holding.bundle_count = len(bundles)
        if group.notice:
            holding.notice.CopyFrom(group.notice)
    return holding


@lru_cache(maxsize=4096)
def _encode(resources: Resources, devices: tuple[int, ...], epoch: int) -> bytes:
    held = HeldBundle(resources=to_amounts(resources), devices=devices, epoch=epoch)
    return held.SerializeToString()
