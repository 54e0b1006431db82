"""Rebuilds the ledger from stored records."""

from collections.abc import Iterable

from gcs.core import history
from gcs.core.group import PREPARED, Group, NewGroup, Placement, Proposal, Record
from gcs.core.ledger import Ledger
from gcs.core.moves import Moves, attempted, cooldown
from gcs.core.node import Node
from gcs.core.placement import Slot
from gcs.core.wants import overdue_at
from gcs_common.model.errors import GcsError
from gcs_common.model.requirements import parse_requirements
from gcs_protos.v1 import node_pb2
from gcs_protos.v1.group_pb2 import Notice, PlannedMove

# Packing learns from what was asked for lately, so older groups would only slow a restart.
_LATEST_GROUPS = 10_000


def restore(ledger: Ledger, moves: Moves, groups: Iterable[bytes], nodes: Iterable[bytes]) -> None:
    """Fill an empty ledger. No node is reachable, and no holding is sent, until it attaches."""
    for encoded in nodes:
        node = node_pb2.Node.FromString(encoded)
        for live_field in (
            "resources_available",
            "gpus_available",
            "idle_since",
            "resources_withheld",
        ):
            node.ClearField(live_field)
        ledger.add_node(restored := Node(node, ledger.clock.now, reachable=False))
        _rewind_drain(ledger, restored)
    planned: list[tuple[Group, PlannedMove]] = []
    placed: list[tuple[Group, Placement]] = []
    for encoded in groups:
        record = Record.FromString(encoded)
        group = ledger.groups[record.placement_group_id] = _read_group(record)
        if record.bundles:
            _read_placement(ledger, group, record)
        if group.placement:
            placed.append((group, group.placement))
        _rewind_waits(ledger, group)
        if record.HasField("notice"):
            _renew_notice(ledger, group, record.notice)
        if record.HasField("planned_move"):
            planned.append((group, record.planned_move))
        ledger.revisit(group)
    for group in list(ledger.groups.values())[-_LATEST_GROUPS:]:
        ledger.cluster.observe(group.requirements.options[0])
    for group, placement in sorted(placed, key=lambda pair: pair[1].time):
        ledger.enter(group, placement)
    for group, move in planned:
        proposal = _read_proposal(ledger, move)
        # On a clock that is behind, a victim's repair may not be overdue after all.
        evictable = all(
            victim.policy.preemptible or ledger.clock.now >= overdue_at(victim)
            for victim in proposal.victims
        )
        # A node of the claim may have died in the last moments before the restart.
        if not (evictable and moves.stake(group, move.reason, proposal)):
            ledger.save(group)


def _read_group(record: Record) -> Group:
    new = NewGroup(
        record.placement_group_id,
        record.sequence,
        record.name,
        record.namespace,
        record.lease_id,
        parse_requirements(record),
    )
    group = Group(new, record.create_time)
    group.answered = True
    group.epoch = record.epoch
    group.infeasible = record.infeasible
    group.displaced = record.displaced
    group.pause_requested = record.pause_requested
    group.waiting_since = record.waiting_since
    group.patient_since = record.patient_since
    group.last_notice_id = record.last_notice_id
    group.recent_upgrades = record.recent_upgrades
    group.next_upgrade_time = record.next_upgrade_time
    group.history = history.restore(record)
    return group


def _read_placement(ledger: Ledger, group: Group, record: Record) -> None:
    option = group.requirements.options[record.active_option_index]
    placement = Placement(record.active_option_index, option, tuple(record.passed_over))
    placement.time = record.place_time
    group.placement = placement
    dead: dict[str, Node] = {}
    bundles, slots = [], []
    for index, (bundle, grant) in enumerate(zip(record.bundles, record.grants, strict=True)):
        if not (node_id := bundle.node_id):
            continue
        node = ledger.nodes.get(node_id) or dead.get(node_id)
        if node is None:
            node = dead[node_id] = Node(node_pb2.Node(node_id=node_id), 0, reachable=False)
        slot = Slot(node.id, tuple(grant.devices))
        placement.put(index, slot, node, grant.epoch)
        if node.alive:
            bundles.append(option.bundles[index])
            slots.append(slot)
    group.stricken = bool(dead)
    if not ledger.cluster.take(bundles, slots, even_unusable=True):
        raise GcsError(f"the stored group {group.id} holds more than its nodes have")
    if record.state == PREPARED:
        fresh = set(attempted(group))
        shares = placement.shares.items()
        group.unconfirmed = {node: None for node, held in shares if not fresh.isdisjoint(held)}
        group.confirm_by = ledger.clock.now + ledger.settings.assignment_timeout


def _rewind_drain(ledger: Ledger, node: Node) -> None:
    """This daemon's clock may be behind the last one's, which must not put off a deadline."""
    if (ahead := node.record.drain_time - ledger.clock.now) > 0:
        node.record.drain_time = ledger.clock.now
        node.record.drain_deadline -= ahead
        ledger.save_node(node)


def _rewind_waits(ledger: Ledger, group: Group) -> None:
    """Likewise, a wait that seems to begin in the future begins now."""
    now, placement = ledger.clock.now, group.placement
    next_upgrade_time = now + cooldown(ledger.settings, group.recent_upgrades)
    times = group.waiting_since, group.patient_since, placement.time if placement else 0
    if max(times) > now or group.next_upgrade_time > next_upgrade_time:
        group.waiting_since, group.patient_since, placed = (min(time, now) for time in times)
        group.next_upgrade_time = min(group.next_upgrade_time, next_upgrade_time)
        if placement:
            placement.time = placed
        ledger.save(group)


def _renew_notice(ledger: Ledger, group: Group, stored: Notice) -> None:
    """Begin the grace period again: the notice may have been stored but never sent."""
    group.notice = Notice(
        notice_id=stored.notice_id, reason=stored.reason, start_time=ledger.clock.now
    )
    group.awaited = set(group.placement.shares if group.placement else ())


def _read_proposal(ledger: Ledger, move: PlannedMove) -> Proposal:
    slots = {b.bundle_index: Slot(b.node_id, tuple(b.devices)) for b in move.bundles}
    victims = [ledger.groups[id_] for id_ in move.evicted_group_ids if id_ in ledger.groups]
    return Proposal(move.option_index, slots, tuple(move.passed_over), tuple(victims))
