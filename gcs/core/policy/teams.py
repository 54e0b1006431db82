"""The policy for teams that share a cluster. While no quota is set, all groups are one team.

Each team has a queue, in which `PriorityPolicy` holds. Between teams, work within its guarantee
goes first, and the rest by recent use.
"""

import math
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any

from gcs.core.placement import Candidate, Slot
from gcs.core.policy import backfill, reclaim
from gcs.core.policy.allowance import Allowance
from gcs.core.policy.departures import Departures
from gcs.core.policy.interface import Eviction
from gcs.core.policy.preemption import is_rival
from gcs.core.policy.priority import PriorityPolicy
from gcs.core.state.accounts import Account
from gcs.core.state.booking import Charge, charge_of
from gcs.core.state.candidates import candidates_of, replaced_for
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver, PendingRequest, Position, Proposal, RequestKind
from gcs.core.state.placement import LoanId
from gcs.core.state.preemptibles import Preemptibles
from gcs.core.state.reservations import WaitReservation

_OWED, _SHARED = range(2)


class TeamPolicy(PriorityPolicy):
    """Admits by quota, orders by guarantee and fair share, and reclaims what was borrowed."""

    def __init__(self, state: ClusterState) -> None:
        super().__init__(state)
        self._accounts = state.accounts

    def position(self, group: Group, kind: RequestKind = RequestKind.NEW) -> Position:
        is_upgrade, spec = kind is RequestKind.UPGRADE, group.spec
        order = (-group.policy.priority, is_upgrade, spec.sequence)
        if not self._accounts.with_quota:
            return Position("", order)
        return Position(spec.namespace, order, None if is_upgrade else group)

    def sort_key(self, position: Position) -> tuple[float, ...]:
        if not position.queue:
            return position.order
        now, claimant = self._state.clock.now, position.claimant
        account = self._accounts.of(position.queue, now)
        if claimant and self.is_owed(claimant):
            return _OWED, claimant.spec.sequence
        if not position.order and account.guarantee:
            return (_OWED,)  # A scan has yet to find out what this queue holds.
        _, is_upgrade, sequence, *_ = position.order or (0, False, 0)
        return _SHARED + is_upgrade, *self._accounts.share(account, now), sequence

    def reservation_key(self, group: Group) -> tuple[Any, ...]:
        if not self._accounts.with_quota:
            return super().reservation_key(group)
        return not self.is_owed(group), self._standing(group), self.position(group).order

    def may_displace(self, group: Group, other: Group) -> bool:
        # One team's group may fall between two of another's, which priority orders the other way.
        return super().may_displace(group, other) and (
            self._are_teammates(group, other) or self._standing(group) < self._standing(other)
        )

    def outranks(self, group: Group, other: Group) -> bool:
        return not self._are_teammates(group, other) or super().outranks(group, other)

    def is_owed(self, group: Group) -> bool:
        if not (self._accounts.with_quota and (account := self._account(group)).guarantee):
            return False
        if (request := group.cache.request) is None or request.kind is RequestKind.UPGRADE:
            if (held := group.cache.booking.held) not in account.owed:
                account.owed[held] = account.covers(held, account.staying)
            return account.owed[held]
        key = group if group.cache.booking.committed else (group.options, request.allowed)
        if group.status.placement or (owed := account.owed.get(key)) is None:
            owed = account.owed[key] = any(
                self._allowance(request, candidate).within_guarantee(candidate)
                for candidate in candidates_of(self._state, request)
            )
        return owed

    def admit(
        self, request: PendingRequest, candidate: Candidate, *, evicting: bool = False
    ) -> list[Candidate]:
        if not self._accounts.with_quota:
            return super().admit(request, candidate, evicting=evicting)
        owed, borrowing = self._forms(request, candidate, evicting)
        return owed + [form for form in borrowing if form not in owed]

    def loans(self, request: PendingRequest, proposal: Proposal) -> tuple[LoanId, ...]:
        if self._accounts.with_quota and self._state.reservations.waiting:
            charge, allowance = self._check(
                request, proposal.option_index, proposal.slots, proposal.victims
            )
            if allowance.is_covered(charge):
                lenders = backfill.lenders(self._state, self, request, proposal)
                return tuple(g.loan_id for g in lenders if self._are_teammates(request.group, g))
            request = request.as_borrower()
        return super().loans(request, proposal)

    def allows(self, request: PendingRequest, proposal: Proposal) -> bool:
        if not self._accounts.with_quota:
            return True
        group, victims = request.group, proposal.victims
        charge, allowance = self._check(request, proposal.option_index, proposal.slots, victims)
        others = [
            v for v in victims if not (self._are_teammates(group, v) or is_rival(self, request, v))
        ]
        all_lent = all(backfill.has_borrowed(self._state, other, group) for other in others)
        return (
            allowance.fits(charge)
            and (all_lent or allowance.is_covered(charge))
            and reclaim.spares_guarantees(self._accounts, group, others)
        )

    def may_evict_eventually(self, group: Group, victim: Group) -> bool:
        if self._are_teammates(group, victim):
            return super().may_evict_eventually(group, victim)
        is_lent = backfill.has_borrowed(self._state, victim, group)
        return is_lent and reclaim.is_borrower(self._accounts, group, victim)

    def may_evict(self, group: Group, victim: Group) -> bool:
        if self._are_teammates(group, victim):
            return super().may_evict(group, victim)
        has_claim = backfill.has_borrowed(self._state, victim, group) or self.may_reclaim(group)
        return has_claim and reclaim.may_take(self._state, group, victim)

    def may_evict_any(self, group: Group) -> bool:
        return super().may_evict_any(group) or self.may_reclaim(group)

    def may_reclaim(self, group: Group) -> bool:
        if not (self._accounts.with_quota and (request := group.cache.request)):
            return False
        account = self._account(group)
        if not account.guarantee or request.kind is RequestKind.UPGRADE:
            return False
        priority, is_owed = group.policy.priority, self.is_owed(group)
        if is_owed or not account.preemptibles.has_any_below(priority):
            return is_owed
        key = (group if group.cache.booking.committed else group.options), request.allowed, priority
        if group.status.placement or (may := account.owed.get(key)) is None:
            lower = account.preemptibles.held_below(priority)
            may = account.owed[key] = any(
                self._allowance(request, candidate, less=lower).within_guarantee(candidate)
                for candidate in candidates_of(self._state, request)
            )
        return may

    def highest_victim(self, group: Group) -> float:
        if self._accounts.with_quota and (
            group.status.reservation or self._account(group).guarantee
        ):
            return math.inf  # Priorities mean nothing between teams.
        return super().highest_victim(group)

    def evictions(self, request: PendingRequest, candidates: list[Candidate]) -> Iterator[Eviction]:
        """Reclaim; or else evict teammates and borrowers; or else both, to get within guarantee."""
        if not self._accounts.with_quota:
            yield from super().evictions(request, candidates)
            return
        group, state = request.group, self._state

        def permits(leavers: list[Leaver]) -> bool:
            others = [x.group for x in leavers if not self._are_teammates(group, x.group)]
            return reclaim.spares_guarantees(self._accounts, group, others)

        def forms(which: int, gone: list[Group]) -> list[Candidate]:
            return [f for c in candidates for f in self._forms(request, c, True, gone)[which]]

        teammates = partial(self.victims, group)
        anyone = partial(reclaim.merge, partial(reclaim.borrowers, state, group), teammates)
        if self.is_owed(group):
            yield Eviction(forms(_OWED, []), anyone, permits)
        if not super().may_evict_any(group):
            return
        lower = [x for x in teammates() if not x.claim]
        gone, shed = [x.group for x in lower], partial(self._shed, request, lower)
        lent = partial(reclaim.borrowers_from, state, group)
        no_reclaim = partial(reclaim.merge, lent, teammates)
        yield Eviction(forms(_SHARED, gone), no_reclaim, permits, shed)
        if gone and self._account(group).guarantee:
            # `gone` may include equals on loan, whose leaving gives it no right to reclaim.
            victims = anyone if self.may_reclaim(group) else no_reclaim
            yield Eviction(forms(_OWED, gone), victims, permits, shed)

    def _forms(
        self,
        request: PendingRequest,
        candidate: Candidate,
        evicting: bool,
        gone: Collection[Group] = (),
    ) -> tuple[list[Candidate], list[Candidate]]:
        """A candidate's forms that keep within the team's guarantee, and those that need not."""
        state, group, borrower = self._state, request.group, request.as_borrower()
        delay = state.settings.max_grace_period * evicting
        binds = backfill.outlasted(state, self, borrower, delay)
        narrowed = self._allowance(request, candidate, gone=gone, kept=binds).narrow(candidate)
        owed_forms, closed = list[Candidate](), list[WaitReservation]()
        if request.position.claimant and self._account(group).guarantee:
            kept = [r for r in binds if self._binds_when_owed(r, group)]
            allowance = self._allowance(request, candidate, gone=gone, kept=kept)
            allowed = allowance.narrow(candidate) if state.reservations.waiting else narrowed
            if owed := allowed and allowance.within_guarantee(allowed):
                # Another team could not end a loan to it, since that would cut into a guarantee.
                closed = [r for r in kept if not self._are_teammates(r.group, group)]
                owed_forms = backfill.around(request, owed, kept, False, closed)
        borrowing = backfill.around(request, narrowed, binds, evicting, closed) if narrowed else []
        return owed_forms, borrowing

    def _binds_when_owed(self, reservation: WaitReservation, group: Group) -> bool:
        """Another team's reservation holds against a guarantee only if it is within its own."""
        if self._are_teammates(waiting := reservation.group, group):
            return True
        is_earlier = waiting.spec.sequence < group.spec.sequence and self.is_owed(waiting)
        return is_earlier and Allowance(self._state, waiting).is_covered(reservation.charge)

    def _shed(
        self, request: PendingRequest, lower: list[Leaver], found: Departures
    ) -> Departures | None:
        """Add the fewest teammates whose quota a placement needs, besides those in its way."""

        def is_allowed(more: list[Leaver]) -> bool:
            victims = tuple(x.group for x in (*found.leavers, *more) if not x.claim)
            return self.allows(
                request, Proposal(found.candidate.option_index, found.slots, (), victims)
            )

        upcoming, more = (x for x in lower if x not in found.leavers), list[Leaver]()
        while not is_allowed(more):
            if not (batch := list(islice(upcoming, max(1, len(more))))):
                return None
            more += batch
        for leaver in more[::-1]:
            if is_allowed(fewer := [other for other in more if other is not leaver]):
                more = fewer
        return found._replace(leavers=found.leavers + more)

    def _check(
        self,
        request: PendingRequest,
        option_index: int,
        slots: dict[int, Slot],
        victims: tuple[Group, ...],
    ) -> tuple[Charge, Allowance]:
        group, state = request.group, self._state
        bundles = group.options[option_index].bundles
        charge = charge_of(((bundles[index], slot) for index, slot in slots.items()), state.nodes)
        gone = [victim for victim in victims if self._are_teammates(group, victim)]
        replaced = group.replaced_by(Proposal(option_index, slots))
        return charge, Allowance(state, group, replaced, gone=gone)

    def _allowance(
        self, request: PendingRequest, candidate: Candidate, **changes: Any
    ) -> Allowance:
        return Allowance(
            self._state, request.group, replaced_for(request.group, candidate), **changes
        )

    def _standing(self, group: Group) -> tuple[bool, tuple[float, float], str]:
        """An order of whole teams: those short of their guarantee, and then by recent use."""
        account = self._account(group)
        is_short = any(left > 0 for left in account.unused(account.committed).values())
        return not is_short, self._accounts.share(account, self._state.clock.now), account.namespace

    def _preemptibles(self, group: Group) -> Preemptibles:
        accounts = self._accounts
        return self._account(group).preemptibles if accounts.with_quota else accounts.preemptibles

    def _are_teammates(self, group: Group, other: Group) -> bool:
        return not self._accounts.with_quota or group.spec.namespace == other.spec.namespace

    def _account(self, group: Group) -> Account:
        return self._accounts.of(group.spec.namespace, self._state.clock.now)
