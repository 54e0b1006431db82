"""Rebuilds the state from stored records."""

from collections.abc import Iterable
from typing import Final

from gcs.core.lifecycle import sickness
from gcs.core.placement import Slot
from gcs.core.queue.requests import overdue_at
from gcs.core.state import node_transitions, transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Proposal
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import GroupPlacement, LoanId
from gcs.core.state.records import Record, decode_group
from gcs_common.model.errors import GcsError
from gcs_protos.v1.group_pb2 import Loan, PlannedBundle, PlannedMove, Reservation
from gcs_protos.v1.node_pb2 import Node

# Packing learns from what was asked for lately, so older groups would only slow a restart.
_LATEST_GROUPS = 10_000
_UNSTORED: Final = (
    *("resources_available", "gpus_available", "resources_withheld"),
    *("resources_reserved", "reservation_count", "idle_since"),
)


def restore(state: ClusterState, groups: Iterable[bytes], nodes: Iterable[bytes]) -> None:
    """Fill an empty state. No node is reachable, and none is sent anything, until it attaches."""
    for node in map(Node.FromString, nodes):
        for field in _UNSTORED:
            node.ClearField(field)
        node_transitions.add(state, node, restored=True)
    for sick in state.sick:
        sickness.renew_when_due(state, sick)
    placed: list[tuple[Group, GroupPlacement]] = []
    planning: list[tuple[Group, Record]] = []
    for record in map(Record.FromString, groups):
        transitions.register(state, group := decode_group(record))
        state.enqueue(group)
        if record.bundles:
            placed.append((group, _take_placement(state, group, record)))
        if (
            record.last_notice_id
            or record.HasField("planned_move")
            or record.HasField("reservation")
        ):
            planning.append((group, record))
    for group, placement in sorted(placed, key=lambda pair: pair[1].time):
        transitions.occupy(state, group, placement)
    for group in state.groups.values():
        transitions.rewind(state, group)
    for group in list(state.groups.values())[-_LATEST_GROUPS:]:
        state.capacity.observe(group.options[0])
    for group, record in planning:
        _restore_plans(state, group, record)


def _restore_plans(state: ClusterState, group: Group, record: Record) -> None:
    if record.HasField("notice"):
        transitions.renew_notice(state, group, record.notice)
    if record.HasField("planned_move") and not _replan(state, group, record.planned_move):
        transitions.save(state, group)
    if record.HasField("reservation"):
        _reserve(state, group, record.reservation)


def _take_placement(state: ClusterState, group: Group, record: Record) -> GroupPlacement:
    option = group.options[record.active_option_index]
    placement = GroupPlacement(record.active_option_index, option, tuple(record.passed_over))
    placement.time, placement.loans = record.place_time, _loans(record.loans)
    dead: dict[str, NodeInfo] = {}
    bundles, slots = [], []
    for index, (bundle, grant) in enumerate(zip(record.bundles, record.grants, strict=True)):
        if not (node_id := bundle.node_id):
            continue
        node = state.nodes.get(node_id) or dead.get(node_id)
        if node is None:
            node = dead[node_id] = NodeInfo(Node(node_id=node_id), 0, reachable=False)
        slot = Slot(node.id, tuple(grant.devices))
        placement.put(index, slot, node, grant.epoch)
        if node.alive:
            bundles.append(option.bundles[index])
            slots.append(slot)
    group.cache.lost_node = bool(dead)
    if not state.capacity.take(bundles, slots, even_unusable=True):
        raise GcsError(f"the stored group {group.id} holds more than its nodes have")
    if record.state == Record.PREPARED:
        group.cache.unconfirmed = {
            node: None
            for node, indexes in placement.nodes.items()
            if any(placement.epochs[index] == record.epoch for index in indexes)
        }
        group.cache.confirm_by = state.clock.now + state.settings.assignment_timeout
    return placement


def _replan(state: ClusterState, group: Group, move: PlannedMove) -> bool:
    """Reserve a stored move again. One of its nodes may have died just before the restart."""
    victims = [state.groups[id_] for id_ in move.evicted_group_ids if id_ in state.groups]
    # On a clock that is behind, a victim's repair may not be overdue after all.
    if not all(v.policy.preemptible or state.clock.now >= overdue_at(v) for v in victims):
        return False
    proposal = Proposal(move.option_index, _slots(move.bundles), tuple(move.passed_over))
    proposal = proposal._replace(victims=tuple(victims), loans=_loans(move.loans))
    return transitions.plan_move(state, group, move.reason, proposal)


def _reserve(state: ClusterState, group: Group, stored: Reservation) -> None:
    if all(bundle.node_id in state.nodes for bundle in stored.bundles):
        progress_time = min(stored.progress_time, state.clock.now)
        transitions.reserve(
            state, group, stored.option_index, _slots(stored.bundles), progress_time
        )
    else:
        transitions.save(state, group)


def _slots(bundles: Iterable[PlannedBundle]) -> dict[int, Slot]:
    return {bundle.bundle_index: Slot(bundle.node_id, tuple(bundle.devices)) for bundle in bundles}


def _loans(loans: Iterable[Loan]) -> tuple[LoanId, ...]:
    return tuple((loan.lender_sequence, loan.lender_epoch) for loan in loans)
