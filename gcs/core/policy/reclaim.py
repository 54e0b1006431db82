"""Which groups of other teams may be evicted: borrowers, and no more of them than were lent to."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping

from gcs.core.policy.backfill import has_borrowed
from gcs.core.policy.priority import price
from gcs.core.state.accounts import Account, Accounts, Tally
from gcs.core.state.booking import Charge, size_of
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver
from gcs_common.model.quotas import is_model

_BORROWED, _IN_THE_WAY = 0, 2
"""Levels, between which lie the evictor's own teammates."""


def is_borrower(accounts: Accounts, group: Group, victim: Group) -> bool:
    """Whether a victim's team would keep its guarantee without it, or the victim straddles that."""
    if not victim.policy.preemptible or victim.cache.evictor or group.must_spare(victim):
        return False
    owed, account = accounts.teams[group.spec.namespace], accounts.teams[victim.spec.namespace]
    held = victim.cache.booking.held
    return not account.guarantee or _level(owed, account, held, account.staying) is not None


def may_take(state: ClusterState, group: Group, victim: Group) -> bool:
    """Whether a group of another team is a borrower that has had its `min_runtime`."""
    return state.clock.now >= state.safe_until(victim) and is_borrower(
        state.accounts, group, victim
    )


def spares_guarantees(accounts: Accounts, group: Group, victims: Iterable[Group]) -> bool:
    """Whether each victim is still a borrower when its turn comes. The largest go last."""
    owed = accounts.teams[group.spec.namespace]
    staying: dict[Account, Tally] = {}
    for victim in sorted(victims, key=lambda victim: size_of(victim.cache.booking.held)):
        account, charge = accounts.teams[victim.spec.namespace], victim.cache.booking.held
        if account.guarantee:
            used = staying.get(account) or staying.setdefault(account, account.staying.copy())
            if _level(owed, account, charge, used) is None:
                return False
            used.subtract(dict(charge))
    return True


def borrowers(state: ClusterState, group: Group) -> Iterator[Leaver]:
    """The borrowers of all other teams. Priorities are compared only within each team."""
    owed = state.accounts.teams[group.spec.namespace]
    others = [
        a for a in state.accounts.teams.values() if a.preemptibles.by_priority and a is not owed
    ]
    for level in (_BORROWED, _IN_THE_WAY) if state.accounts.has_generic else (_BORROWED,):
        merged = heapq.merge(*(_of_team(state, owed, a, level) for a in others), key=Leaver.order)
        yield from (leaver for leaver in merged if not group.must_spare(leaver.group))


def borrowers_from(state: ClusterState, group: Group) -> list[Leaver]:
    """The groups of other teams that are on loan from a group's reservation."""
    reservation = state.reservations.waiting.get(group)
    nodes = reservation.nodes if reservation else ()
    nearby = {other: None for node in nodes for other in state.residents.get(node, ())}
    lent = (
        g
        for g in nearby
        if g.spec.namespace != group.spec.namespace and has_borrowed(state, g, group)
    )
    return sorted(
        (price(state, g, (_BORROWED, 0)) for g in lent if may_take(state, group, g)),
        key=Leaver.order,
    )


def merge(*streams: Callable[[], Iterable[Leaver]]) -> Iterator[Leaver]:
    """Several streams of leavers as one."""
    return heapq.merge(*(stream() for stream in streams), key=Leaver.order)


def _of_team(state: ClusterState, owed: Account, account: Account, level: int) -> Iterator[Leaver]:
    levels: dict[Charge, int | None] = {}
    for rank, priority in enumerate(sorted(account.preemptibles.by_priority)):
        for victim in account.preemptibles.at(priority):
            if (charge := victim.cache.booking.held) not in levels:
                levels[charge] = _level(owed, account, charge, account.staying)
            is_free = victim.status.placement and not victim.cache.evictor
            if levels[charge] == level and is_free and state.clock.now >= state.safe_until(victim):
                yield price(state, victim, (level, rank))


def _level(owed: Account, account: Account, charge: Charge, used: Mapping[str, int]) -> int | None:
    """A guarantee of any GPUs gives way to one of a model, since it can be met elsewhere."""
    if not account.covers(charge, used):
        return _BORROWED
    for key, _ in charge:
        is_owed = is_model(key) and owed.committed[key] < owed.guarantee.get(key, 0)
        if is_owed and used[key] > account.guarantee.get(key, 0):
            return _IN_THE_WAY
    return None
