"""Whom a waiting group's reservation keeps out, and to whom its capacity is lent."""

from collections.abc import Collection, Iterable, Iterator

from gcs.core.placement import Candidate
from gcs.core.placement.node import RELEASE, Footprint, footprints
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Proposal, RequestKind
from gcs.core.state.reservations import WaitReservation


def binding(
    state: ClusterState,
    policy: SchedulingPolicy,
    request: PendingRequest,
    among: Iterable[WaitReservation],
) -> Iterator[WaitReservation]:
    """Those of some reservations whose capacity is kept from a request, unless it borrows.

    A group that has to replace bundles cannot end until it has. If waiting groups need its nodes or
    its quota, keeping it out would have each wait for the other.
    """
    replaces = request.kind in (RequestKind.REPAIR, RequestKind.DRAIN)
    if replaces:
        theirs = (r for node in request.group.nodes for r in state.reservations.waiting_on(node))
        if any(reservation.group is not request.group for reservation in theirs):
            return
    for reservation in among:
        group = reservation.group
        if replaces and not reservation.nodes:
            continue
        applies = reservation.readiness.exclusive or policy.outranks(group, request.group)
        if applies and policy.precedes(policy.position(group), request.position):
            yield reservation


def around(
    request: PendingRequest,
    candidate: Candidate,
    binds: list[WaitReservation],
    widest: bool,
    closed: Collection[WaitReservation] = (),
) -> list[Candidate]:
    """A candidate that keeps off some reservations; then, if it may, one that borrows from them.

    Those that are `closed` lend to others, but not to this request.
    """
    if not binds:
        return [candidate]
    admitted = [candidate._replace(reserved=_footprints(binds))]
    # An upgrade would give up a safe place for one that it must leave again.
    may_borrow = request.group.policy.preemptible and not request.is_optional
    firm = [r for r in binds if not r.readiness.lends or r in closed] if may_borrow else binds
    if len(firm) < len(binds):
        admitted.append(candidate._replace(reserved=_footprints(firm)))
    return admitted[-1:] if widest else admitted


def lenders(
    state: ClusterState, policy: SchedulingPolicy, request: PendingRequest, proposal: Proposal
) -> tuple[Group, ...]:
    """The waiting groups whose reserved capacity a preemptible group's proposal would use."""
    group, delay = request.group, state.settings.max_grace_period * bool(proposal.victims)
    binds, lent = set(outlasted(state, policy, request, delay)), dict[Group, None]()
    bundles = group.options[proposal.option_index].bundles
    for footprint in footprints((bundles[index], slot) for index, slot in proposal.slots.items()):
        node = state.nodes.get(footprint.node_id)
        if node and (here := [r for r in state.reservations.waiting_on(node) if r in binds]):
            freed = [pair for victim in proposal.victims for pair in victim.held_on(node)]
            free = state.capacity.node(node.id).changed_by(freed, RELEASE)
            if not free.less(r.footprints[node] for r in here).covers(footprint):
                lent |= {reservation.group: None for reservation in here}
    return tuple(lent)


def has_borrowed(state: ClusterState, borrower: Group, lender: Group) -> bool:
    """Whether a group is on loan from another's present reservation."""
    placement, reservation = borrower.status.placement, state.reservations.waiting.get(lender)
    if not (placement and reservation and lender.loan_id in placement.loans):
        return False
    return any(node in reservation.nodes for node in placement.nodes)


def outlasted(
    state: ClusterState, policy: SchedulingPolicy, request: PendingRequest, delay: float
) -> list[WaitReservation]:
    """The binding reservations, less those that are not ready until its time limit has ended."""
    if not state.reservations.waiting:
        return []
    end = request.group.expires_at(state.clock.now + delay)
    binds = binding(state, policy, request, state.reservations.waiting.values())
    return [reservation for reservation in binds if end > reservation.readiness.busy_until]


def _footprints(reservations: list[WaitReservation]) -> list[Footprint]:
    return [footprint for r in reservations for footprint in r.footprints.values()]
