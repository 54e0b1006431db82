"""What a group asks for now, and when that will change. It follows from its status and the time."""

import math
from collections.abc import Iterator

from gcs.core.placement import Slot
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, RequestKind
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import GroupPlacement
from gcs.core.state.spec import Phase
from gcs_protos.v1.group_pb2 import Notice

_ASKING_NOTHING = (Phase.PREPARED, Phase.REMOVED)


def request_of(
    state: ClusterState, policy: SchedulingPolicy, group: Group
) -> PendingRequest | None:
    """What the group asks for, if anything."""
    status, now = group.status, state.clock.now
    placement, move = status.placement, status.move
    if status.phase in _ASKING_NOTHING or status.pause_requested or group.cache.evictor:
        return None
    fixed: tuple[Slot | None, ...] = ()
    if placement is None:
        kind, allowed, ready = RequestKind.NEW, allowed_options(group, now), not status.restart_by
        if move:
            allowed = tuple(index for index in allowed if index <= move.proposal.option_index)
    elif move and move.reason in (Notice.UPGRADE, Notice.DRAIN, Notice.RESTART):
        return None
    elif placement.missing:
        kind, fixed = RequestKind.REPAIR, tuple(placement.slots)
        allowed = allowed_options(group, now) if not move and now >= overdue_at(group) else ()
        ready = now >= _repairable_at(state, group)
    elif drained := state.drained_nodes(group):
        kind, allowed, ready = RequestKind.DRAIN, allowed_options(group, now), True
        fixed = _without(placement, drained) if group.divisible else ()
    elif status.restart_by and not status.notice:
        kind, allowed, ready = RequestKind.RESTART, restart_options(group, now), True
        fixed = _without(placement, state.failed_nodes(group)) if group.divisible else ()
    elif group.policy.upgrade and placement.option_index and not status.notice:
        kind, ready = RequestKind.UPGRADE, now >= state.upgrade_time(group)
        allowed = tuple(i for i in allowed_options(group, now) if i < placement.option_index)
    else:
        return None
    position = policy.position(group, kind)
    moving, reserving = bool(move), bool(status.reservation)
    version = state.accounts.of(group.spec.namespace, now).version if position.queue else 0
    return PendingRequest(group, kind, position, allowed, fixed, ready, moving, reserving, version)


def next_changes(state: ClusterState, request: PendingRequest) -> Iterator[float]:
    """The times at which a request may change with no event."""
    group = request.group
    for index in range(1, len(group.options)):
        yield allowed_at(group, index)
    if request.kind is RequestKind.REPAIR:
        yield _repairable_at(state, group)
        yield overdue_at(group)
    elif request.kind is RequestKind.UPGRADE:
        yield state.upgrade_time(group)


def allowed_options(group: Group, now: float) -> tuple[int, ...]:
    """The options that the group's patience allows."""
    count = len(group.options)
    if count == 1:
        return (0,)
    return (0, *[index for index in range(1, count) if allowed_at(group, index) <= now])


def restart_options(group: Group, now: float) -> tuple[int, ...]:
    """One failure is no reason to take a worse option, but a second on the same node is."""
    failure, allowed = group.status.failures[-1], allowed_options(group, now)
    worst = len(group.options) if failure.repeats else failure.option_index
    return tuple(sorted({failure.option_index, *(index for index in allowed if index <= worst)}))


def allowed_at(group: Group, index: int) -> float:
    """When the group stops holding out against an option."""
    if index <= group.cache.provisioning.unobtainable:
        return -math.inf
    delay = group.options[index].fallback_after
    return group.status.patient_since + (group.policy.fallback_after if delay is None else delay)


def overdue_at(group: Group) -> float:
    """When a group under repair may move as a whole."""
    deferral = group.cache.provisioning.repair_deferral
    return group.status.waiting_since + group.policy.repair_timeout + deferral


def _repairable_at(state: ClusterState, group: Group) -> float:
    """When a repair may begin.

    Nodes that fail together are reported one by one. Repairing after the first would turn a whole
    loss into several partial ones, and tie the group to its option and its zone.
    """
    has_choice = len(group.options) > 1 or group.options[0].topology
    return group.status.waiting_since + (state.settings.loss_window if has_choice else 0)


def _without(placement: GroupPlacement, nodes: list[NodeInfo]) -> tuple[Slot | None, ...]:
    if len(nodes) == len(placement.nodes):
        return ()
    slots = list(placement.slots)
    for index in placement.on(nodes):
        slots[index] = None
    return tuple(slots)
