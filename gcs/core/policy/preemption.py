"""Chooses the victims whose eviction would let a waiting group in."""

from collections.abc import Iterable
from functools import partial

from gcs.core.placement import Candidate, NoFit, Undecided
from gcs.core.policy.departures import Departures, cheapest_departures
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.slicing import Sliced
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver, PendingRequest, Proposal, RequestKind


def is_rival(policy: SchedulingPolicy, request: PendingRequest, other: Group) -> bool:
    """Of two overdue repairs the earlier may evict the later, or each could wait for the other."""
    theirs = other.cache.request
    if not (theirs and theirs.overdue and request.overdue):
        return False
    return policy.precedes(request.position, theirs.position)


def preempt(
    state: ClusterState,
    policy: SchedulingPolicy,
    request: PendingRequest,
    candidates: list[Candidate],
    overdue: Iterable[Group],
) -> Sliced[Proposal | NoFit | Undecided]:
    """Find a candidate that would fit if others, who may be made to, left."""
    group = request.group
    outcome: Departures | NoFit | Undecided = NoFit()
    rivals = [o for o in overdue if is_rival(policy, request, o)] if request.overdue else []
    may_evict = policy.may_evict_any(group)
    if request.moving or request.kind is RequestKind.UPGRADE or state.returning:
        return NoFit()
    if not (rivals or may_evict):
        return NoFit()
    delay = state.settings.max_grace_period
    admitted = [widest for c in candidates for widest in policy.admit(request, c, delay)[-1:]]
    if rivals:
        rivals.sort(key=lambda rival: policy.sort_key(policy.position(rival)), reverse=True)
        leavers = [Leaver(rival, (level,), 1) for level, rival in enumerate(rivals)]
        outcome = yield from cheapest_departures(state, admitted, leavers.copy)
    if may_evict and not isinstance(outcome, Departures):
        victims = partial(policy.victims, group)
        outcome = yield from cheapest_departures(state, admitted, victims, exact=True)
    if not isinstance(outcome, Departures):
        return outcome
    return Proposal(
        outcome.candidate.option_index,
        outcome.slots,
        victims=tuple(leaver.group for leaver in outcome.leavers if not leaver.claim),
        overruled=tuple(leaver.group for leaver in outcome.leavers if leaver.claim),
    )
