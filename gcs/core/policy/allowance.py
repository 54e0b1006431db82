"""What quota lets one group take, as a narrower candidate for the ordinary search.

Quota is charged by the nodes that a group gets. So where a team is short of one GPU model, only as
many bundles as it can afford are let onto that model, by a further term in the others' selectors.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from gcs.core.placement import Candidate
from gcs.core.placement.node import amount
from gcs.core.state.accounts import Tally
from gcs.core.state.booking import Charge, charge_of, least_charge
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group
from gcs.core.state.reservations import WaitReservation
from gcs_common.model.labels import ACCELERATOR_TYPE, SelectorTerm
from gcs_common.model.quantities import GPU
from gcs_common.model.quotas import MODEL_PREFIX, is_model
from gcs_common.model.requirements import Bundle


class Bound(Enum):
    """The ways in which quota bounds a group."""

    LIMIT = auto()
    OWNER_LIMIT = auto()
    OTHERS_GUARANTEES = auto()
    """What is guaranteed to other teams is for preemptible groups only."""
    GUARANTEE = auto()
    """Beyond it a group may run, but neither goes first nor evicts another team's."""


class Shortage(NamedTuple):
    """A bound that denies or narrows a candidate, and cannot cease to with less than `needed`."""

    bound: Bound
    key: str
    needed: int
    room: float


class Allowance:
    """A group's room under each bound, were it to give up some of its bundles for others."""

    def __init__(
        self,
        state: ClusterState,
        group: Group,
        replaced: Collection[int] = (),
        *,
        gone: Collection[Group] = (),
        less: Tally | None = None,
        kept: Collection[WaitReservation] = (),
        alone: bool = False,
    ) -> None:
        """`gone` are teammates that would leave, or `less` is what preemptible ones would free.

        `kept` are the reservations that bind it.

        With `alone`, no other team has spoken for more than its guarantee.
        """
        self._accounts, self._group, self._kept, self._alone = state.accounts, group, kept, alone
        self.account = state.accounts.of(group.spec.namespace, state.clock.now)
        self.shortages: list[Shortage] = []
        self._given_up: Tally = Counter()
        self.credit: Tally = Counter()
        """What it would give up: some of its bundles, and any planned move."""
        if (booking := group.cache.booking).committed:
            self._given_up.update(dict(charge_of(group.held(replaced), state.nodes)))
            promised = Counter(dict(booking.committed)) - Counter(dict(booking.held))
            self.credit = self._given_up + promised
        self._gone: dict[Bound, Tally] = {}
        for bound in Bound if gone or less or booking.committed else ():
            freed = self._gone[bound] = self.credit.copy()
            freed.update(less if bound is not Bound.OTHERS_GUARANTEES else None)
            for other in gone:
                freed.update(dict(other.cache.booking.held) if self._counts(bound, other) else None)

    def used(self, bound: Bound) -> Mapping[str, int]:
        """What counts against a bound, besides the new bundles."""
        account = self.account
        used = account.firm if bound is Bound.OTHERS_GUARANTEES else account.committed
        if bound is Bound.OWNER_LIMIT:
            used = account.committed_by.get(self._group.spec.owner, Counter())
        return used - self._gone[bound] if self._gone else used

    def rooms(self, bound: Bound) -> dict[str, int]:
        """What it may still take of each key that a bound has."""
        account, accounts, used = self.account, self._accounts, self.used(bound)
        if bound is Bound.GUARANTEE:
            return {key: max(0, left) for key, left in account.unused(used).items()}
        own: Mapping[str, int] = {}
        if bound is not Bound.OTHERS_GUARANTEES:
            most = account.quota.limit if bound is Bound.LIMIT else account.quota.owner_limit
        elif self._group.policy.preemptible:
            return {}
        else:
            most, own = accounts.left_to(account, alone=self._alone), account.guarantee
        kept = self._reserved(bound) if most and self._kept else {}
        # A move that takes no more than it gives up is always allowed.
        return {
            key: max(
                self._given_up[key], max(own.get(key, 0), units - kept.get(key, 0)) - used[key]
            )
            for key, units in most.items()
        }

    def narrow(self, candidate: Candidate) -> Candidate | None:
        """A candidate that cannot pass the limits or take others' guarantees, if there is one."""
        narrowed: Candidate | None = candidate
        for bound in (Bound.LIMIT, Bound.OWNER_LIMIT, Bound.OTHERS_GUARANTEES):
            if narrowed and (rooms := self.rooms(bound)):
                narrowed = self._narrow(narrowed, bound, rooms)
        return narrowed

    def within_guarantee(self, candidate: Candidate) -> Candidate | None:
        """A candidate that cannot pass the team's guarantee, if there is one."""
        if not (rooms := self.rooms(Bound.GUARANTEE)):
            return None
        asked = dict(least_charge(candidate))
        # GPUs must be guaranteed, or else something that it asks for.
        if rooms.keys().isdisjoint([GPU] if GPU in asked else asked):
            return None
        models = {key: room for key, room in rooms.items() if is_model(key)}
        shared = rooms.pop(GPU, 0)
        rooms = {key: room + shared * is_model(key) for key, room in rooms.items()}
        rooms[GPU] = shared + sum(models.values())
        rooms |= {key: shared for key in asked if is_model(key) and key not in rooms}
        if self._is_short(Bound.GUARANTEE, asked, rooms):
            return None
        return self._by_model(candidate, Bound.GUARANTEE, models, shared, closed=())

    def fits(self, charge: Charge) -> bool:
        """Whether it may have bundles of a known charge."""
        bounds = (Bound.LIMIT, Bound.OWNER_LIMIT, Bound.OTHERS_GUARANTEES)
        rooms = [self.rooms(bound) for bound in bounds]
        return all(units <= room.get(key, units) for room in rooms for key, units in charge)

    def is_covered(self, charge: Charge) -> bool:
        """Whether bundles of a known charge would be within the team's guarantee."""
        return self.account.covers(
            charge, Counter(self.used(Bound.GUARANTEE)) + Counter(dict(charge))
        )

    def _narrow(
        self, candidate: Candidate, bound: Bound, rooms: dict[str, int]
    ) -> Candidate | None:
        asked = dict(least_charge(candidate))
        if self._is_short(bound, asked, rooms):
            return None
        models = {key: room for key, room in rooms.items() if is_model(key)}
        if GPU not in asked or not models:
            return candidate
        if bound is Bound.OTHERS_GUARANTEES and self._accounts.has_generic:
            # GPUs beyond its own models' guarantees must also leave others their GPUs of any model.
            unused = self.account.unused(self.used(bound))
            own = {key: max(self._given_up[key], unused.get(key, 0)) for key in models}
            if (shared := rooms[GPU] - sum(own.values())) < asked[GPU]:
                closed = [key for key, room in models.items() if room - own[key] < shared]
                return self._by_model(candidate, bound, own, shared, closed)
        return self._by_model(candidate, bound, models, math.inf, closed=models)

    def _is_short(self, bound: Bound, asked: Mapping[str, int], rooms: Mapping[str, int]) -> bool:
        short = [key for key, units in asked.items() if units > rooms.get(key, units)]
        self.shortages += [Shortage(bound, key, asked[key], rooms[key]) for key in short[-1:]]
        return bool(short)

    def _by_model(
        self,
        candidate: Candidate,
        bound: Bound,
        rooms: Mapping[str, int],
        shared: float,
        closed: Collection[str],
    ) -> Candidate | None:
        """Let bundles onto each model as far as its room goes, and `shared` onto any not closed."""
        bundles, fixed = list(candidate.option.bundles), candidate.fixed
        sizes = {i: amount(b, GPU) for i, b in enumerate(bundles) if not (fixed and fixed[i])}
        sizes = {index: units for index, units in sizes.items() if units}
        total = sum(sizes.values())
        if shared >= total and all(rooms.get(key, 0) >= total for key in closed):
            return candidate
        allowed: dict[int, set[str | None]] = {index: set() for index in sizes}
        for key, room in (*rooms.items(), (None, shared)):
            model = key and key.removeprefix(MODEL_PREFIX)
            suited = [index for index in sizes if model is None or _may_be(bundles[index], model)]
            left = room
            for index in sorted(suited, key=lambda index: len(allowed[index])):
                if sizes[index] <= left:
                    left -= sizes[index]
                    allowed[index].add(model)
            if suited and room < sum(map(sizes.__getitem__, suited)):
                least = min(map(sizes.__getitem__, suited))
                self.shortages.append(Shortage(bound, key or GPU, least, room))
        barred = frozenset(key.removeprefix(MODEL_PREFIX) for key in closed)
        for index, models in allowed.items():
            if (bundle := _confined(bundles[index], frozenset(models), barred)) is None:
                return None
            bundles[index] = bundle
        return candidate._replace(option=replace(candidate.option, bundles=tuple(bundles)))

    def _counts(self, bound: Bound, teammate: Group) -> bool:
        if bound is Bound.OWNER_LIMIT:
            return teammate.spec.owner == self._group.spec.owner
        return bound is not Bound.OTHERS_GUARANTEES or not teammate.policy.preemptible

    def _reserved(self, bound: Bound) -> Tally:
        """The room that is kept for waiting groups, unless they could evict this one for it."""
        group, kept = self._group, Counter[str]()
        for reservation in self._kept:
            waiting, charge = reservation.group, Counter(dict(reservation.charge))
            if waiting.spec.namespace == group.spec.namespace:
                gives_way = (
                    group.policy.preemptible and group.policy.priority < waiting.policy.priority
                )
                if self._counts(bound, waiting) and not gives_way:
                    kept += charge
            elif bound is Bound.OTHERS_GUARANTEES and not waiting.policy.preemptible:
                theirs = self._accounts.teams[waiting.spec.namespace]
                if not reservation.over_limit:
                    kept += charge - (Counter(theirs.guarantee) - theirs.firm)
        return kept


def _may_be(bundle: Bundle, model: str) -> bool:
    labels = {ACCELERATOR_TYPE: model}
    return all(term.matches(labels) for term in bundle.selector if term.key == ACCELERATOR_TYPE)


def _confined(
    bundle: Bundle, allowed: frozenset[str | None], barred: frozenset[str]
) -> Bundle | None:
    """A bundle that keeps to some models; or with None among them, to all that are not barred."""
    named = frozenset(filter(None, allowed))
    if None in allowed:
        term = SelectorTerm(ACCELERATOR_TYPE, barred - named, negated=True)
    else:
        term = SelectorTerm(ACCELERATOR_TYPE, named)
    for own in bundle.selector:
        if own.key == ACCELERATOR_TYPE and not own.negated:
            left = own.values - term.values if term.negated else own.values & term.values
            if left == own.values or not left:
                return bundle if left else None
    if not term.values:
        return bundle if term.negated else None
    return bundle._replace(selector=(*bundle.selector, term))
