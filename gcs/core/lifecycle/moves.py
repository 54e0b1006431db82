"""Planned moves: a reserved next placement, notice to running work, and then the move itself.

Nothing here remembers a request. The reasons for a group to stop follow from its status, so they
may come and go in any order, and `advance` always finds the same outcome.
"""

import math

from gcs.core.state import transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Move, Reason
from gcs.core.state.spec import Phase
from gcs_protos.v1.group_pb2 import Notice

_PRECEDENCE = (
    Notice.PAUSE,
    Notice.EVICTION,
    Notice.DRAIN,
    Notice.OVERDUE_REPAIR,
    Notice.UPGRADE,
    Notice.RESTART,
    Notice.TIME_LIMIT,
)
"""When reasons to stop overlap, the first decides. They share one notice and one grace period."""
_TAKING_ALL = (Notice.PAUSE, Notice.EVICTION)
"""For these the group drops any move of its own, and is left with nothing."""


def advance(state: ClusterState, group: Group) -> None:
    """Bring a group's move and notice up to date, and move it if the time has come."""
    status, now = group.status, state.clock.now
    if evictor := group.cache.evictor:
        # The evictor's reservation takes over whatever its victim no longer holds.
        state.enqueue(evictor)
        if status.placement is None:
            transitions.finish_eviction(state, group)
    if status.move and not _keep_up(state, group, status.move):
        transitions.cancel_move(state, group)
    if reason := _reason_to_stop(state, group):
        transitions.give_notice(state, group, reason)
    else:
        transitions.withdraw_notice(state, group)
    if status.notice and group.cache.still_running and now < status.notice.deadline:
        return
    if status.move and not status.move.victims:
        _complete(state, group, status.move)
    elif reason and reason in _TAKING_ALL:
        _release(state, group, None, reason)
    elif reason == Notice.DRAIN and status.placement:
        # A node that died under its drain leaves only the move, which waits for its victims.
        deadline = state.drain_deadline(group)
        if deadline is not None and (not status.move or now >= deadline):
            transitions.cancel_move(state, group)
            _release(state, group, status.placement.on(state.drained_nodes(group)), reason)


def deadlines(state: ClusterState, group: Group) -> list[float]:
    """The times at which `advance` may have something to do with no event."""
    times = [group.status.notice.deadline] if group.status.notice else []
    if (deadline := state.drain_deadline(group)) is not None:
        times += [deadline - group.policy.grace_period, deadline]
    if group.status.placement:
        times += [_last_call(state, group), group.expires_at(state.clock.now)]
    return times


def _last_call(state: ClusterState, group: Group) -> float:
    """When a placed group's work is told that its time is running out."""
    limit, grace = group.policy.time_limit or math.inf, group.policy.grace_period
    # No work starts under notice, so a notice for the whole of a short limit would let none run.
    return group.expires_at(state.clock.now) - (grace if grace < limit else limit / 2)


def _keep_up(state: ClusterState, group: Group, move: Move) -> bool:
    """Reserve what has been vacated meanwhile, unless the move has lost its point."""
    status = group.status
    if status.pause_requested or group.cache.evictor or status.phase is Phase.REMOVED:
        return False
    whole = status.placement and not status.placement.missing
    if move.reason == Notice.DRAIN and whole and not state.drained_nodes(group):
        return False
    return state.reservations.refresh_move(group, move)


def _reason_to_stop(state: ClusterState, group: Group) -> Reason | None:
    status, move = group.status, group.status.move
    if status.placement is None:
        return None
    reasons = {move.reason} if move and group.replaced_by(move.proposal) else set()
    if status.pause_requested:
        reasons.add(Notice.PAUSE)
    if group.cache.evictor:
        reasons.add(Notice.EVICTION)
    # With nowhere to go, work runs on until only its grace period is left.
    deadline = state.drain_deadline(group)
    if deadline is not None and (
        reasons or state.clock.now >= deadline - group.policy.grace_period
    ):
        reasons.add(Notice.DRAIN)
    if state.clock.now >= _last_call(state, group):
        reasons.add(Notice.TIME_LIMIT)
    return next((reason for reason in _PRECEDENCE if reason in reasons), None)


def _complete(state: ClusterState, group: Group, move: Move) -> None:
    transitions.cancel_move(state, group)
    if replaced := group.replaced_by(move.proposal):
        _release(state, group, replaced, move.reason)
    assigned = transitions.assign(state, group, move.proposal, moved=True)
    assert assigned, "the move had reserved all that its own bundles did not cover"


def _release(state: ClusterState, group: Group, indexes: list[int] | None, reason: Reason) -> None:
    if not group.divisible:
        indexes = None
    elif indexes is not None and group.status.phase is Phase.PREPARED:
        indexes = list({*indexes, *group.last_assigned()})
    transitions.release(state, group, indexes, reason)
