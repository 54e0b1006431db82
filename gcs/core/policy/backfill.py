"""Whom a waiting group's reservation keeps out, and to whom its capacity is lent."""

from collections.abc import Iterable, Iterator

from gcs.core.placement import Candidate
from gcs.core.placement.node import Footprint
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Proposal, RequestKind
from gcs.core.state.reservations import WaitReservation


def binding(
    policy: SchedulingPolicy, request: PendingRequest, among: Iterable[WaitReservation]
) -> Iterator[WaitReservation]:
    """Those of some reservations whose capacity is kept from a request, unless it borrows."""
    for reservation in among:
        group = reservation.group
        applies = reservation.readiness.exclusive or policy.outranks(group, request.group)
        if applies and policy.precedes(policy.position(group), request.position):
            yield reservation


def around(
    request: PendingRequest, candidate: Candidate, binds: list[WaitReservation], widest: bool
) -> list[Candidate]:
    """A candidate that keeps off some reservations; then, if it may, one that borrows from them."""
    if not binds:
        return [candidate]
    admitted = [candidate._replace(reserved=_footprints(binds))]
    # An upgrade would give up a safe place for one that it must leave again.
    may_borrow = request.group.policy.preemptible and request.kind is not RequestKind.UPGRADE
    if may_borrow and any(reservation.readiness.lends for reservation in binds):
        firm = [reservation for reservation in binds if not reservation.readiness.lends]
        admitted.append(candidate._replace(reserved=_footprints(firm)))
    return admitted[-1:] if widest else admitted


def lenders(
    state: ClusterState, policy: SchedulingPolicy, request: PendingRequest, proposal: Proposal
) -> tuple[Group, ...]:
    """The waiting groups on whose reserved nodes a preemptible group's proposal lies."""
    node_ids = {slot.node_id for slot in proposal.slots.values()}
    delay = state.settings.max_grace_period if proposal.victims else 0
    binds = outlasted(state, policy, request, delay)
    return tuple(r.group for r in binds if any(node.id in node_ids for node in r.nodes))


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
    end = request.group.expires_at(state.clock.now + delay)
    binds = binding(policy, request, state.reservations.waiting.values())
    return [reservation for reservation in binds if end > reservation.readiness.busy_until]


def _footprints(reservations: list[WaitReservation]) -> list[Footprint]:
    return [footprint for r in reservations for footprint in r.footprints.values()]
