"""Learns from how jobs end which nodes are sick, and has a job that failed try other nodes.

A failure says nothing by itself, since most are the script's fault. It stands as an accusation
until the job succeeds elsewhere, which proves it, or like work succeeds on the node, which clears
it. Jobs can take hours to do either, so a node that several accuse is avoided meanwhile.

A job without restarts can prove nothing. Yet a node that fails such jobs at once is always free,
and would be given the whole queue, so a streak of those is compared with the jobs sent with them.
"""

from collections.abc import Collection, Iterable
from itertools import islice

from gcs.core.placement import Candidate, Found
from gcs.core.queue.requests import restart_options
from gcs.core.slicing import SLICE, Budget
from gcs.core.state import node_transitions, transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, WorkFailure
from gcs.core.state.node import FailureStreak, NodeInfo
from gcs.core.state.spec import Phase
from gcs_common.model.quantities import GPU
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.node_pb2 import Sickness

_KEPT_FAILURES = 8
_RECENT = 600.0
_PATIENCE_DOUBLINGS = 4
_ONE_LOOK = 0.1
"""Long enough to take other nodes that are free now."""
_STAND_BACK = 1.0
"""Long enough for a group that waits to take what a job has given up."""
_TOGETHER = 60.0
_GROWTH, _MOST_GROWTHS = 4, 5
_ACCUSERS = 2
_STREAK, _MOST_STREAK_GROWTHS = 3, 2
"""A streak may be a run of bad parameters in a sweep, so it never closes a node for long."""
_ONCE_SICK = "jobs that had failed here then succeeded elsewhere"
_PEERS_SCANNED = 1000
_SEARCH_SLICES = 4


def work_failed(state: ClusterState, group: Group, node: NodeInfo) -> None:
    """A group's job has failed on one of its nodes, and is to be started again."""
    now, placement = state.clock.now, group.status.placement
    assert placement
    earlier = group.status.failures
    is_repeat = earlier and earlier[-1].node_id == node.id and now - earlier[-1].time < _RECENT
    repeats = earlier[-1].repeats + 1 if is_repeat else 0
    is_early = now - placement.time < _RECENT or bool(is_repeat and earlier[-1].early)
    failure = WorkFailure(node.id, placement.option_index, now, repeats, is_early)
    failures = (*(f for f in earlier if f.node_id != node.id), failure)[-_KEPT_FAILURES:]
    patience = state.settings.restart_patience * (1 << min(repeats, _PATIENCE_DOUBLINGS))
    if earlier and earlier[-1].cleared and earlier[-1].node_id != node.id:
        failures = _cleared(failures)  # It has failed on a sound node too.
    _set_failures(state, group, failures)
    if not (has_choice := _fits_elsewhere(state, group)) and len(failures) > 1:
        # It has been everywhere. Only the last node is worth leaving, and none is to blame.
        _set_failures(state, group, _cleared([failure]))
        has_choice, patience = _fits_elsewhere(state, group), _ONE_LOOK
    if has_choice or node.is_faulty:
        transitions.await_other_nodes(state, group, now + patience)
    if failing := _if_failing_widely(state, group):
        for peer in failing:
            _set_failures(state, peer, _cleared(peer.status.failures))
            if peer.status.restart_by > now + _ONE_LOOK:
                transitions.await_other_nodes(state, peer, now + _ONE_LOOK)
        return
    accusers, sickness = _accusers(state, node.id), node.record.sickness
    if group in accusers and now >= sickness.until and len(accusers) + sickness.count >= _ACCUSERS:
        jobs = f"{len(accusers):,} jobs in a row" if len(accusers) > 1 else "another job"
        _strike(state, node, f"{jobs} failed here, and nowhere else so far", proven=False)


def work_failed_for_good(state: ClusterState, group: Group, node: NodeInfo) -> None:
    """A group's job has failed on one of its nodes, and has no restart left."""
    now, placement, owner = state.clock.now, group.status.placement, group.spec.full_owner
    assert placement
    if group.status.failures or now - placement.time >= _RECENT:
        return
    streak = state.streaks.pop(node, None)
    if streak is None or not _is_recent(state, node, streak):
        streak = FailureStreak()
    state.streaks[node] = streak = streak.extended(owner, _uses_gpus(group), now)
    is_due = streak.length >= _STREAK and now >= node.record.sickness.until
    if not (is_due or state.sick):
        return
    bad = [n for n, s in state.streaks.items() if owner in s.owners and _is_recent(state, n, s)]
    good = {n for peer in _submitted_with(state, group) for n in peer.nodes}.difference(bad)
    if len(bad) > max(1, len(good)):
        for other in bad:
            _acquit(state, other)
    elif is_due and any(other.kind == node.kind for other in good.difference(group.nodes)):
        cause = f"{streak.length:,} jobs in a row failed here, while others like them run elsewhere"
        _strike(state, node, cause, proven=False, most_growths=_MOST_STREAK_GROWTHS)


def work_succeeded(state: ClusterState, group: Group, nodes: Collection[NodeInfo]) -> None:
    """A job has succeeded on some of a group's nodes."""
    now, placement = state.clock.now, group.status.placement
    assert placement
    for failure in group.status.failures:
        node = state.nodes.get(failure.node_id)
        # On another option or another model of GPU, it may just have had more memory.
        if node and not failure.cleared and failure.option_index == placement.option_index:
            alike = [other for other in nodes if other.kind == node.kind]
            if alike and node not in nodes:
                _convict(state, node, failure, alike[0])
    for node in nodes:
        for accuser in list(state.accusers.get(node.id, ())):
            if _uses_gpus(group) or not _uses_gpus(accuser):
                _clear(state, accuser, node)
        if (streak := state.streaks.get(node)) and (_uses_gpus(group) or not streak.uses_gpus):
            del state.streaks[node]
            _acquit(state, node)
        sickness = node.record.sickness
        if sickness.count and now >= sickness.until and (_uses_gpus(group) or not node.kind):
            node_transitions.set_sickness(state, node, _lessened(state, sickness, 1))


def enable(state: ClusterState, node: NodeInfo) -> None:
    """Forget all that speaks against a node."""
    node_transitions.set_sickness(state, node, Sickness())
    state.streaks.pop(node, None)
    for accuser in list(state.accusers.get(node.id, ())):
        _clear(state, accuser, node)


def reconcile(state: ClusterState, group: Group) -> None:
    """End a group's wait for other nodes if it is over, and a removed group's accusations."""
    status = group.status
    if status.phase is Phase.REMOVED:
        _set_failures(state, group, ())
    if not status.restart_by or (status.move and status.move.reason == Notice.RESTART):
        return
    failed_on, placement = state.failed_nodes(group), status.placement
    if (failed_on or not placement) and state.clock.now < status.restart_by:
        return
    transitions.await_other_nodes(state, group, 0)
    if placement and (faulty := [node for node in failed_on if node.is_faulty]):
        is_partial = group.divisible and status.phase is not Phase.PREPARED
        transitions.cancel_move(state, group)
        transitions.release(
            state, group, placement.on(faulty) if is_partial else None, Notice.RESTART
        )
    elif len(failed_on) == len(group.nodes) == 1 and _may_never_have_worked(status.failures[-1]):
        # Trying again would tell nothing new, but the next job to wait can test the node. A gang
        # stays, since it would lose its other nodes too.
        transitions.cancel_move(state, group)
        transitions.release(state, group, None, Notice.RESTART)
        transitions.await_other_nodes(state, group, state.clock.now + _STAND_BACK)


def renew_when_due(state: ClusterState, node: NodeInfo) -> None:
    """Have an unproven avoidance looked at again as it ends."""
    if node.record.sickness.unproven:
        state.clock.set(
            (node, "renewal"), node.record.sickness.until, lambda _: _renew(state, node)
        )


def _renew(state: ClusterState, node: NodeInfo) -> None:
    """While the jobs that would prove it are still to end, reopening would only waste others."""
    sickness, accusers = node.record.sickness, _accusers(state, node.id)
    is_due = node.alive and sickness.unproven and state.clock.now >= sickness.until
    early = [group for group in accusers if group.status.failures[0].early]
    is_likely = is_due and len(early) >= _ACCUSERS and sickness.count < _MOST_GROWTHS
    if is_likely and any(_runs_well_elsewhere(state, g, node) for g in early[:_ACCUSERS]):
        _strike(state, node, sickness.cause, proven=False)


def _runs_well_elsewhere(state: ClusterState, group: Group, node: NodeInfo) -> bool:
    """Whether a job, or one that was submitted along with it, is running on other nodes."""
    return any(
        peer.nodes and node not in peer.nodes and peer.failed_on <= {node.id}
        for peer in _submitted_with(state, group)
    )


def _submitted_with(state: ClusterState, group: Group) -> list[Group]:
    """A group, and those of its peers that are likely to run the same script."""
    array_id, created = group.spec.array_id, group.status.create_time
    return [
        peer
        for peer in _peers(state, group)
        if peer.spec.array_id == array_id
        and (array_id or abs(peer.status.create_time - created) < _TOGETHER)
    ]


def _is_recent(state: ClusterState, node: NodeInfo, streak: FailureStreak) -> bool:
    """The time for which the node was avoided does not count, since nothing could fail there."""
    return state.clock.now - max(streak.time, node.record.sickness.until) < _RECENT


def _may_never_have_worked(failure: WorkFailure) -> bool:
    return failure.early and not failure.cleared


def _fits_elsewhere(state: ClusterState, group: Group) -> bool:
    """Whether other nodes could hold the group, once they are free."""
    closed = (node.id for node in (*state.drained, *state.failing, *state.sick) if node.closed)
    excluded = group.failed_on.union(closed, state.capacity.cordoned)
    budget = Budget(_SEARCH_SLICES * SLICE)
    for index in restart_options(group, state.clock.now):
        candidate = Candidate(index, group.options[index], excluded=excluded)
        search = candidate.search(state.capacity, empty=True)
        if not budget.exhausted and isinstance(budget.run(search), Found):
            return True
    return False


def _if_failing_widely(state: ClusterState, group: Group) -> list[Group]:
    """The groups of one owner that have failed lately, if that is on most of the owner's nodes."""
    failing, bad, used = list[Group](), set[str](), set[str]()
    for peer in _peers(state, group):
        used.update(node.id for node in islice(peer.nodes, _PEERS_SCANNED))
        if (failures := peer.status.failures) and state.clock.now - failures[-1].time < _RECENT:
            failing.append(peer)
            bad.add(failures[-1].node_id)
    return failing if len(bad) > max(1, len(used - bad)) else []


def _peers(state: ClusterState, group: Group) -> list[Group]:
    """A group, and those of its owner that are among the last to have been placed."""
    latest = dict.fromkeys([group, *islice(reversed(state.placed), _PEERS_SCANNED)])
    owner = group.spec.full_owner
    return [peer for peer in latest if peer.spec.full_owner == owner]


def _accusers(state: ClusterState, node_id: str) -> list[Group]:
    """The groups whose jobs have failed on a node, and on no other."""
    return [group for group in state.accusers.get(node_id, ()) if len(group.status.failures) == 1]


def _set_failures(state: ClusterState, group: Group, failures: tuple[WorkFailure, ...]) -> None:
    """Replace a group's failures, and acquit the nodes that nobody accuses any more."""
    if failures == (before := group.status.failures):
        return
    transitions.set_failures(state, group, failures)
    for node in filter(None, (state.nodes.get(failure.node_id) for failure in before)):
        _acquit(state, node)


def _acquit(state: ClusterState, node: NodeInfo) -> None:
    """Take back what is unproven of a node's record, unless a job may yet prove it."""
    if (sickness := node.record.sickness).unproven and not _accusers(state, node.id):
        node_transitions.set_sickness(state, node, _lessened(state, sickness, sickness.unproven))


def _cleared(failures: Iterable[WorkFailure]) -> tuple[WorkFailure, ...]:
    return tuple(failure._replace(cleared=True) for failure in failures)


def _clear(state: ClusterState, group: Group, node: NodeInfo) -> None:
    failures = group.status.failures
    cleared = (f._replace(cleared=True) if f.node_id == node.id else f for f in failures)
    _set_failures(state, group, tuple(cleared))


def _convict(state: ClusterState, node: NodeInfo, failure: WorkFailure, other: NodeInfo) -> None:
    cause = f"a job that had failed here then succeeded on {other.name}"
    sickness = node.record.sickness
    if failure.time > sickness.until:
        _strike(state, node, cause, proven=True)
    elif sickness.unproven:  # This failure has been counted already.
        proven = Sickness(count=sickness.count, until=_end(state, sickness.count), cause=cause)
        node_transitions.set_sickness(state, node, proven)


def _strike(
    state: ClusterState,
    node: NodeInfo,
    cause: str,
    *,
    proven: bool,
    most_growths: int = _MOST_GROWTHS,
) -> None:
    old = node.record.sickness
    until = _end(state, min(old.count, most_growths) + 1)
    new = Sickness(count=old.count + 1, until=until, cause=cause)
    new.unproven = 0 if proven else old.unproven + 1
    node_transitions.set_sickness(state, node, new)
    renew_when_due(state, node)


def _end(state: ClusterState, count: int) -> float:
    """When a node is next used, if it is now avoided for the `count`th time."""
    growth: int = _GROWTH ** min(count - 1, _MOST_GROWTHS)
    return state.clock.now + state.settings.sick_backoff * growth


def _lessened(state: ClusterState, sickness: Sickness, strikes: int) -> Sickness:
    if (count := sickness.count - strikes) <= 0:
        return Sickness()
    return Sickness(count=count, until=min(sickness.until, state.clock.now), cause=_ONCE_SICK)


def _uses_gpus(group: Group) -> bool:
    return any(name == GPU for name, _ in group.spec.requirements.amounts)
