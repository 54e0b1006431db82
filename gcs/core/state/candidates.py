"""The searches that a pending request stands for."""

from collections.abc import Iterable
from itertools import islice

from gcs.core.placement import Candidate
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, RequestKind
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import Held
from gcs_common.model.requirements import Bundle

_STREAKS_HEEDED, _STREAK_SECONDS = 8, 600.0


def candidates_of(state: ClusterState, request: PendingRequest) -> list[Candidate]:
    """What a request would try, in order: a repair in place, then each allowed option."""
    group, placement = request.group, request.group.status.placement
    candidates = whole_options(state, group, request.allowed)
    if request.fixed and placement:
        own = _reserved(state, group)
        candidates.insert(
            0, Candidate(placement.option_index, placement.option, request.fixed, own)
        )
    if request.kind is RequestKind.RESTART:
        return [candidate._replace(excluded=group.failed_on) for candidate in candidates]
    return candidates


def candidates_to_try(state: ClusterState, request: PendingRequest) -> list[Candidate]:
    """Those of a request's candidates that need not wait for news of unreachable nodes."""
    # A survivor that is cut off may be dead as well, and then the loss is whole.
    if request.kind is RequestKind.REPAIR and not all(n.reachable for n in request.group.nodes):
        return []
    candidates = candidates_of(state, request)
    # After a restart, the nodes for a better option may be just about to return.
    return candidates[:1] if state.returning else candidates


def doubted_nodes(state: ClusterState, group: Group) -> frozenset[str]:
    """The ids of the nodes that a group takes only if its option fits no others."""
    if not (state.sick or state.streaks or group.status.failures):
        return frozenset()
    # Otherwise packing would send each of an owner's jobs to where the last ones failed.
    since, owner = state.clock.now - _STREAK_SECONDS, group.spec.full_owner
    latest = islice(reversed(state.streaks.items()), _STREAKS_HEEDED)
    failing = [node for node, s in latest if s.length > 1 and s.time > since and owner in s.owners]
    return group.failed_on.union(node.id for node in (*state.sick, *failing))


def whole_options(state: ClusterState, group: Group, indexes: Iterable[int]) -> list[Candidate]:
    """Some of a group's options, placed anew, with all that it has counted as free."""
    is_new = not (group.status.placement or state.reservations.of(group))
    own = () if is_new else group.held() + _reserved(state, group)
    return [Candidate(index, group.options[index], (), own) for index in indexes]


def replaced_for(group: Group, candidate: Candidate) -> list[int]:
    """The indexes of the bundles that a group would give up for a candidate."""
    slots, kept = group.status.placement.slots if group.status.placement else (), candidate.fixed
    return [index for index, slot in enumerate(slots) if slot and not (kept and kept[index])]


def could_use(state: ClusterState, request: PendingRequest, nodes: Iterable[NodeInfo]) -> bool:
    """Whether one of some nodes, were it empty, would hold a bundle that a request may ask for."""
    group, placement = request.group, request.group.status.placement
    options = [group.options[index] for index in request.allowed]
    options += [placement.option] if placement and request.fixed else []
    kinds = {bundle for option in options for bundle in option.bundles}
    return any(could_hold(state, node, kinds) for node in nodes)


def could_hold(state: ClusterState, node: NodeInfo, bundles: Iterable[Bundle]) -> bool:
    """Whether a node, were it empty, would hold one of some bundles."""
    return node.alive and any(map(state.capacity.node(node.id, empty=True).holds, bundles))


def _reserved(state: ClusterState, group: Group) -> Held:
    return reservation.taken if (reservation := state.reservations.of(group)) else []
