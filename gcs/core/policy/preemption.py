"""Chooses the victims whose eviction would let a waiting group in."""

from collections.abc import Iterable
from itertools import chain

from gcs.core.placement import Candidate, NoFit, Undecided
from gcs.core.policy.departures import Departures, cheapest_departures
from gcs.core.policy.interface import Eviction, SchedulingPolicy
from gcs.core.slicing import UNFINISHED, Budget, Sliced
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver, PendingRequest, Proposal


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
    if request.moving or request.is_optional or state.returning:
        return NoFit()
    search = _choose_victims(state, policy, request, candidates, overdue)
    if request.overdue or not policy.may_evict_any(group):
        return (yield from search)
    # A search that fails has looked at every victim, which the bound saves. An easy one does not
    # wait for a bound that is far behind.
    bound = state.eviction_bounds.up_to(policy.highest_victim(group))
    while not bound.catch_up():
        yield
        if (outcome := Budget().run(search, slices=1)) is not UNFINISHED:
            return outcome
    if not (hopeful := (yield from bound.sift(candidates))):
        return NoFit()
    if len(hopeful) < len(candidates):
        search = _choose_victims(state, policy, request, hopeful, overdue)
    return (yield from search)


def _choose_victims(
    state: ClusterState,
    policy: SchedulingPolicy,
    request: PendingRequest,
    candidates: list[Candidate],
    overdue: Iterable[Group],
) -> Sliced[Proposal | NoFit | Undecided]:
    evictions: Iterable[Eviction] = ()
    if policy.may_evict_any(request.group):
        evictions = policy.evictions(request, candidates)
    if request.overdue and (rivals := [g for g in overdue if is_rival(policy, request, g)]):
        rivals.sort(key=lambda rival: policy.sort_key(policy.position(rival)), reverse=True)
        leavers = [Leaver(rival, (level,), 1) for level, rival in enumerate(rivals)]
        admitted = [form for c in candidates for form in policy.admit(request, c, evicting=True)]
        evictions = chain([Eviction(admitted, leavers.copy)], evictions)
    outcome: Departures | NoFit | Undecided = NoFit()
    for admitted, victims, permits, complete in evictions:
        found = yield from cheapest_departures(state, admitted, victims, permits, exact=True)
        if isinstance(found, Departures) and complete:
            found = complete(found) or NoFit()
        outcome = outcome if isinstance(found, NoFit) else found
        if isinstance(outcome, Departures):
            break
    if not isinstance(outcome, Departures):
        return outcome
    return Proposal(
        outcome.candidate.option_index,
        outcome.slots,
        victims=tuple(leaver.group for leaver in outcome.leavers if not leaver.claim),
        overruled=tuple(leaver.group for leaver in outcome.leavers if leaver.claim),
    )
