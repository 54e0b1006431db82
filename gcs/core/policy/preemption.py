"""Finds the fewest groups that must leave for a waiting one to fit."""

from collections.abc import Callable, Hashable, Iterable

from gcs.core.placement import Candidate, Found, NoFit
from gcs.core.placement.node import amount
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.slicing import SEARCH_STEPS, Budget, Sliced
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Proposal, RequestKind
from gcs.core.state.node import NodeInfo
from gcs_common.model.quantities import GPU, UNIT

_KINDS_TESTED = 16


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
) -> Sliced[Proposal | None]:
    """Find the first candidate that would fit if others, who may be made to, left."""
    group = request.group
    if request.moving or request.kind is RequestKind.UPGRADE or state.returning:
        return None

    def first_fit(
        victims: Callable[[], Iterable[Group]], may_leave: Callable[[Group], bool]
    ) -> Sliced[Proposal | None]:
        for candidate in candidates:
            if not isinstance((yield from candidate.search(state.capacity, empty=True)), NoFit):
                admitted = policy.admit(request, candidate)
                if found := (
                    yield from fewest_leavers(state, group, admitted, victims(), may_leave)
                ):
                    return found
        return None

    rivals = [o for o in overdue if is_rival(policy, request, o)] if request.overdue else []
    rivals.sort(key=lambda rival: policy.sort_key(policy.position(rival)), reverse=True)
    if rivals and (proposal := (yield from first_fit(rivals.copy, set(rivals).__contains__))):
        return proposal
    if not policy.may_evict_any(group):
        return None
    return (
        yield from first_fit(lambda: policy.victims(group), lambda v: policy.may_evict(group, v))
    )


def is_still_possible(
    state: ClusterState, policy: SchedulingPolicy, request: PendingRequest, proposal: Proposal
) -> bool:
    """Whether a proposal's nodes can still be used, and its victims still be made to leave."""
    nodes = (state.nodes.get(slot.node_id) for slot in proposal.slots.values())
    return all(node and node.usable for node in nodes) and all(
        victim.nodes
        and (policy.may_evict(request.group, victim) or is_rival(policy, request, victim))
        for victim in proposal.victims
    )


def room_after(
    state: ClusterState, node: NodeInfo, leaves: Callable[[Group], bool]
) -> dict[str, int]:
    """No less than a bundle could get on a node once some groups had left it."""
    room = dict(state.capacity.free(node.id))
    for group in state.residents[node]:
        if (placement := group.status.placement) and leaves(group):
            for bundle, _ in placement.held(placement.nodes[node]):
                for name, units in bundle.resources:
                    room[name] += units
    return room


def fewest_leavers(
    state: ClusterState,
    group: Group,
    candidate: Candidate,
    in_order: Iterable[Group],
    may_leave: Callable[[Group], bool],
) -> Sliced[Proposal | None]:
    """Find room for a candidate among the first of some groups, with none that could be spared."""
    budget = Budget()

    def without(leaving: list[Group]) -> Sliced[Proposal | None]:
        if budget.spend(2 * (len(leaving) + len(candidate.option.bundles)) + SEARCH_STEPS):
            yield
        freed = [pair for other in leaving for pair in other.held()]
        outcome = yield from candidate.search(state.capacity, freed)
        if not isinstance(outcome, Found):
            return None
        slots = candidate.new_slots(outcome)
        used = {slot.node_id for slot in slots.values()}
        in_the_way = [other for other in leaving if any(node.id in used for node in other.nodes)]
        return Proposal(candidate.option_index, slots, victims=tuple(in_the_way))

    is_of_use = _usefulness(state, candidate, lambda other: other is group or may_leave(other))
    best, leaving, tried = None, list[Group](), 0
    for other in in_order:
        if any(map(is_of_use, other.nodes)):
            leaving.append(other)
        if len(leaving) > 2 * tried:
            tried = len(leaving)
            if best := (yield from without(leaving)):
                break
        if budget.spend(3):
            yield
    if best is None and len(leaving) > tried:
        best = yield from without(leaving)
    return best and (yield from _spare(best, without))


def _spare(
    best: Proposal, without: Callable[[list[Group]], Sliced[Proposal | None]]
) -> Sliced[Proposal]:
    """Try to do without each victim in turn, the most valuable first."""
    needed = set()
    for spared in reversed(best.victims):
        # Sparing one that holds the same as a victim that is needed would do no better.
        if spared in best.victims and (footprint := _footprint(spared)) not in needed:
            if fewer := (yield from without([v for v in best.victims if v is not spared])):
                best = fewer
            else:
                needed.add(footprint)
    return best


def _footprint(group: Group) -> Hashable:
    """What a group holds on each node. Which GPUs they are matters only for fractions."""
    return tuple(
        (slot.node_id, bundle.resources, slot.devices if amount(bundle, GPU) < UNIT else ())
        for bundle, slot in group.held()
    )


def _usefulness(
    state: ClusterState, candidate: Candidate, leaves: Callable[[Group], bool]
) -> Callable[[NodeInfo], bool]:
    """A test that a node passes if it might hold one of the bundles after some groups left."""
    kinds = set(candidate.option.bundles)
    known: dict[NodeInfo, bool] = {}

    def is_of_use(node: NodeInfo) -> bool:
        if node not in known:
            room = room_after(state, node, leaves) if node.usable else {}
            known[node] = len(kinds) > _KINDS_TESTED or any(
                all(room.get(name, 0) >= units for name, units in resources)
                and all(term.matches(node.labels) for term in selector)
                for resources, selector in kinds
            )
        return known[node]

    return is_of_use
