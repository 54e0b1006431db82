"""Writes groups, nodes and assignments as messages, and reads groups back.

A group's record is joined from parts that are encoded only when they change, since encoded
messages merge. Without that, a batch of groups takes 17% longer.
"""

from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

from gcs.core.placement import Slot
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, GroupStatus, Move, WorkFailure
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import GroupPlacement, LoanId
from gcs.core.state.spec import GroupSpec, Phase
from gcs_common.model.quantities import UNIT, Resources, to_amounts
from gcs_common.model.requirements import parse_requirements
from gcs_protos.v1.group_pb2 import (
    BundleGrant,
    Loan,
    PlacementGroupTableData,
    PlannedBundle,
    PlannedMove,
    Reservation,
)
from gcs_protos.v1.node_pb2 import HeldBundle, Holding, Node

Record: TypeAlias = PlacementGroupTableData

_SHARED = (
    *("epoch", "waiting_since", "patient_since", "held_seconds", "held_since"),
    *("removal_cause", "infeasible", "displaced", "pause_requested"),
)
"""The fields of a status in which the groups of one batch are likely to agree."""
_shared_of = attrgetter(*_SHARED)
_failure_of = attrgetter(*WorkFailure._fields)


def encode_group(group: Group) -> bytes:
    """A group's `PlacementGroupTableData`."""
    spec, status, cache = group.spec, group.status, group.cache
    if not cache.encoded_spec:
        cache.encoded_spec = Record(
            placement_group_id=spec.id,
            name=spec.name,
            namespace=spec.namespace,
            lease_id=spec.lease_id,
            owner=spec.owner,
            sequence=spec.sequence,
            array_id=spec.array_id,
            by_user=spec.by_user,
            create_time=status.create_time,
        ).SerializeToString()
    parts = [cache.encoded_spec, spec.requirements.encoded]
    if placement := status.placement:
        placement.encoded = placement.encoded or _encode_placement(spec.id, placement)
        parts.append(placement.encoded)
    parts.append(_encode_shared(status.phase, _shared_of(status)))
    if status.last_notice_id or status.move:
        moves = Record(
            last_notice_id=status.last_notice_id,
            recent_upgrades=status.recent_upgrades,
            next_upgrade_time=status.next_upgrade_time,
            notice=status.notice,
            planned_move=_planned_move(status.move) if status.move else None,
        )
        parts.append(moves.SerializeToString())
    if status.reservation or status.lapsed_reservations:
        waits = Record(
            reservation=reservation_of(status),
            lapsed_reservations=status.lapsed_reservations,
            lapse_time=status.lapse_time,
        )
        parts.append(waits.SerializeToString())
    if status.failures:
        failures = Record(restart_by=status.restart_by)
        for failure in status.failures:
            failures.failures.add(**failure._asdict())
        parts.append(failures.SerializeToString())
    return b"".join([*parts, group.history])


def decode_group(record: Record) -> Group:
    """A stored group, less its placement, notice, move and reservation, which name others."""
    spec = GroupSpec(
        record.placement_group_id,
        record.sequence,
        record.name,
        record.namespace,
        record.lease_id,
        parse_requirements(record),
        record.owner,
        record.array_id,
        record.by_user,
    )
    status = GroupStatus(
        create_time=record.create_time,
        waiting_since=record.waiting_since,
        patient_since=record.patient_since,
        phase=Phase(record.state),
        epoch=record.epoch,
        last_notice_id=record.last_notice_id,
        recent_upgrades=record.recent_upgrades,
        next_upgrade_time=record.next_upgrade_time,
        infeasible=record.infeasible,
        displaced=record.displaced,
        pause_requested=record.pause_requested,
        lapsed_reservations=record.lapsed_reservations,
        lapse_time=record.lapse_time,
        held_seconds=record.held_seconds,
        held_since=record.held_since or record.place_time,  # Version 0.1.0 did not store it.
        failures=tuple(WorkFailure(*_failure_of(failure)) for failure in record.failures),
        restart_by=record.restart_by,
    )
    group = Group(spec, status)
    history = Record(history=record.history, forgotten_events=record.forgotten_events)
    group.history, group.cache.answered = history.SerializeToString(), True
    return group


def node_record(state: ClusterState, node: NodeInfo) -> Node:
    """A node's record, with what is free on it now."""
    record = Node()
    record.CopyFrom(node.record)
    if node.alive:
        record.resources_available.update(to_amounts(state.capacity.free(node.id)))
        record.gpus_available.extend(free / UNIT for free in state.capacity.free_devices(node.id))
        if kept := [r.footprints[node] for r in state.reservations.waiting_on(node)]:
            free = state.capacity.node(node.id)
            left = free.less(kept).free
            reserved = ((name, units - left[name]) for name, units in free.free.items())
            record.resources_reserved.update(to_amounts(tuple(r for r in reserved if r[1])))
            record.reservation_count = len(kept)
        if not state.residents[node]:
            record.idle_since = node.idle_since
    else:
        record.resources_available.update(dict.fromkeys(node.total, 0))
    return record


def assignment(group: Group, node: NodeInfo) -> Holding:
    """All that a node should hold for a group."""
    message = Holding(node_id=node.id, placement_group_id=group.id)
    placement = group.status.placement
    if placement and (indexes := placement.nodes.get(node)):
        bundles, epochs, add = placement.option.bundles, placement.epochs, message.bundles.add
        for index in sorted(indexes):
            held, slot = add(), placement.slots[index]
            assert slot
            held.MergeFromString(
                _encode_held(bundles[index].resources, slot.devices, epochs[index])
            )
            held.bundle_index = index
        message.epoch = max(map(epochs.__getitem__, indexes))
        message.option_index = placement.option_index
        message.bundle_count = len(bundles)
        if notice := group.status.notice:
            message.notice.CopyFrom(notice)
    return message


def reservation_of(status: GroupStatus) -> Reservation | None:
    """A waiting group's reservation, if it has one."""
    if status.reservation is None:
        return None
    option_index, slots, progress_time = status.reservation
    return Reservation(
        option_index=option_index, bundles=_planned(slots), progress_time=progress_time
    )


def _encode_placement(group_id: str, placement: GroupPlacement) -> bytes:
    record = Record(active_option_index=placement.option_index, place_time=placement.time)
    if placement.passed_over:
        record.passed_over.extend(placement.passed_over)
    if placement.loans:
        record.loans.extend(_loans(placement.loans))
    add, grants = record.bundles.add, []
    for index, slot in enumerate(placement.slots):
        bundle = add()
        bundle_id = bundle.bundle_id
        bundle_id.placement_group_id = group_id
        bundle_id.bundle_index = index
        if slot:
            bundle.node_id = slot.node_id
        grants.append(_encode_grant(placement.epochs[index], slot.devices if slot else ()))
    endpoints = sorted([node.endpoint for node in placement.nodes])
    return b"".join([record.SerializeToString(), *grants, *endpoints])


def _planned_move(move: Move) -> PlannedMove:
    return PlannedMove(
        reason=move.reason,
        option_index=move.proposal.option_index,
        bundles=_planned(move.proposal.slots),
        evicted_group_ids=[victim.id for victim in move.victims],
        passed_over=move.proposal.passed_over,
        loans=_loans(move.proposal.loans),
    )


def _planned(slots: dict[int, Slot]) -> list[PlannedBundle]:
    return [
        PlannedBundle(bundle_index=index, node_id=slot.node_id, devices=slot.devices)
        for index, slot in slots.items()
    ]


def _loans(loans: tuple[LoanId, ...]) -> list[Loan]:
    return [Loan(lender_sequence=sequence, lender_epoch=epoch) for sequence, epoch in loans]


@lru_cache(maxsize=64)
def _encode_shared(phase: Any, values: tuple[Any, ...]) -> bytes:
    return Record(state=phase, **dict(zip(_SHARED, values, strict=True))).SerializeToString()


@lru_cache(maxsize=4096)
def _encode_grant(epoch: int, devices: tuple[int, ...]) -> bytes:
    return Record(grants=[BundleGrant(epoch=epoch, devices=devices)]).SerializeToString()


@lru_cache(maxsize=4096)
def _encode_held(resources: Resources, devices: tuple[int, ...], epoch: int) -> bytes:
    held = HeldBundle(resources=to_amounts(resources), devices=devices, epoch=epoch)
    return held.SerializeToString()
