"""Turns a proposal into a placement, or into a planned move if some work has to stop first."""

from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.preemption import is_rival
from gcs.core.state import transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import PendingRequest, Proposal, RequestKind
from gcs_protos.v1.group_pb2 import Notice

_REASONS = {
    RequestKind.REPAIR: Notice.OVERDUE_REPAIR,
    RequestKind.DRAIN: Notice.DRAIN,
    RequestKind.UPGRADE: Notice.UPGRADE,
    RequestKind.RESTART: Notice.RESTART,
}


def commit(
    state: ClusterState, policy: SchedulingPolicy, request: PendingRequest, proposal: Proposal
) -> bool:
    """Act on a proposal; or say that the cluster has changed since it was made."""
    group = request.group
    gives_up_nothing = not group.status.placement or (
        request.kind is RequestKind.REPAIR and group.stays_in_place(proposal)
    )
    is_immediate = gives_up_nothing and not proposal.victims
    if not is_immediate and not _is_still_possible(state, policy, request, proposal):
        return False
    if not policy.allows(request, proposal):
        return False
    if group.policy.preemptible and state.reservations.waiting:
        proposal = proposal._replace(loans=policy.loans(request, proposal))
    for other in (*proposal.overruled, *(victim.cache.evictor for victim in proposal.victims)):
        if other:
            transitions.cancel_move(state, other)
    transitions.note_victims(state, group, proposal)
    if is_immediate:
        transitions.cancel_move(state, group)
        return transitions.assign(state, group, proposal)
    reason = Notice.EVICTION if gives_up_nothing else _REASONS[request.kind]
    return transitions.plan_move(state, group, reason, proposal)


def _is_still_possible(
    state: ClusterState, policy: SchedulingPolicy, request: PendingRequest, proposal: Proposal
) -> bool:
    """Whether a proposal's nodes can still be used, and its victims still be made to leave."""
    nodes = (state.nodes.get(slot.node_id) for slot in proposal.slots.values())
    return all(node and node.usable for node in nodes) and all(
        victim.nodes
        and (policy.may_evict(request.group, victim) or is_rival(policy, request, victim))
        for victim in proposal.victims
    )
