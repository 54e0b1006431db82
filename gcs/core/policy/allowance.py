"""What quota lets one group take, as a narrower candidate for the ordinary search.

Quota is charged by the nodes that a group gets. So where a team is short of one GPU model, only as
many bundles as it can afford are let onto that model, by a further term in the others' selectors.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

from gcs.core.placement import Candidate
from gcs.core.placement.node import amount
from gcs.core.state.booking import Charge, charge_of, least_charge, minus, plus
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group
from gcs.core.state.reservations import WaitReservation
from gcs_common.model.labels import ACCELERATOR_TYPE, SelectorTerm
from gcs_common.model.quantities import GPU
from gcs_common.model.quotas import MODEL_PREFIX, is_model
from gcs_common.model.requirements import Bundle


class Bound(IntEnum):
    """The ways in which quota bounds a group."""

    LIMIT = auto()
    OWNER_LIMIT = auto()
    OTHERS_GUARANTEES = auto()
    """What is guaranteed to other teams is for preemptible groups only."""
    GUARANTEE = auto()
    """Beyond it a group may run, but neither goes first nor evicts another team's."""


_CEILINGS = (Bound.LIMIT, Bound.OWNER_LIMIT, Bound.OTHERS_GUARANTEES)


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
        less: Mapping[str, int] | None = None,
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
        self._gone, self._less = gone, less
        self._used: dict[Bound, Mapping[str, int]] = {}
        self._given_up: dict[str, int] = {}
        self.credit: dict[str, int] = {}
        """What it would give up: some of its bundles, and any planned move."""
        if (booking := group.cache.booking).committed:
            if replaced:
                self._given_up = dict(charge_of(group.held(replaced), state.nodes))
            promised = minus(dict(booking.committed), dict(booking.held))
            self.credit = plus(promised, self._given_up.items())

    def used(self, bound: Bound) -> Mapping[str, int]:
        """What counts against a bound, besides the new bundles."""
        account, is_firm = self.account, bound is Bound.OTHERS_GUARANTEES
        used: Mapping[str, int] = account.firm if is_firm else account.committed
        if bound is Bound.OWNER_LIMIT:
            used = account.committed_by.get(self._group.spec.owner, {})
        if not (self.credit or self._gone or self._less):
            return used
        if bound not in self._used:
            held = [other.cache.booking.held for other in self._gone if self._counts(bound, other)]
            less = self._less.items() if self._less and not is_firm else ()
            self._used[bound] = minus(used, plus(self.credit, less, *held))
        return self._used[bound]

    def rooms(self, bound: Bound) -> dict[str, int]:
        """What it may still take of each key that a bound has."""
        account, accounts = self.account, self._accounts
        if bound is Bound.GUARANTEE:
            return {key: max(0, left) for key, left in account.unused(self.used(bound)).items()}
        own: Mapping[str, int] = {}
        if bound is not Bound.OTHERS_GUARANTEES:
            most = account.quota.limit if bound is Bound.LIMIT else account.quota.owner_limit
        elif self._group.policy.preemptible:
            return {}
        else:
            most, own = accounts.left_to(account, alone=self._alone), account.guarantee
        if not most:
            return {}
        used, kept = self.used(bound), self._reserved(bound) if self._kept else {}
        # A move that takes no more than it gives up is always allowed.
        return {
            key: max(
                self._given_up.get(key, 0),
                max(own.get(key, 0), units - kept.get(key, 0)) - used.get(key, 0),
            )
            for key, units in most.items()
        }

    def narrow(self, candidate: Candidate) -> Candidate | None:
        """A candidate that cannot pass the limits or take others' guarantees, if there is one."""
        narrowed: Candidate | None = candidate
        for bound in _CEILINGS:
            if narrowed and (rooms := self.rooms(bound)):
                narrowed = self._narrow(narrowed, bound, rooms)
        return narrowed

    def within_guarantee(self, candidate: Candidate) -> Candidate | None:
        """A candidate that cannot pass the team's guarantee, if there is one."""
        asked = dict(least_charge(candidate))
        # GPUs must be guaranteed, or else something that it asks for.
        if self.account.guarantee.keys().isdisjoint([GPU] if GPU in asked else asked):
            return None
        rooms = self.rooms(Bound.GUARANTEE)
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
        rooms = [self.rooms(bound) for bound in _CEILINGS]
        return all(units <= room.get(key, units) for room in rooms for key, units in charge)

    def is_covered(self, charge: Charge) -> bool:
        """Whether bundles of a known charge would be within the team's guarantee."""
        return self.account.covers(charge, plus(self.used(Bound.GUARANTEE), charge))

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
            own = {key: max(self._given_up.get(key, 0), unused.get(key, 0)) for key in models}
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
        total = dict(least_charge(candidate)).get(GPU, 0)
        if shared >= total and all(rooms.get(key, 0) >= total for key in closed):
            return candidate
        bundles, fixed = list(candidate.option.bundles), candidate.fixed
        sizes = {i: amount(b, GPU) for i, b in enumerate(bundles) if not (fixed and fixed[i])}
        sizes = {index: units for index, units in sizes.items() if units}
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

    def _reserved(self, bound: Bound) -> dict[str, int]:
        """The room that is kept for waiting groups, unless they could evict this one for it."""
        group, kept = self._group, list[Iterable[tuple[str, int]]]()
        for reservation in self._kept:
            waiting, charge = reservation.group, reservation.charge
            if waiting.spec.namespace == group.spec.namespace:
                gives_way = (
                    group.policy.preemptible and group.policy.priority < waiting.policy.priority
                )
                if self._counts(bound, waiting) and not gives_way:
                    kept.append(charge)
            elif bound is Bound.OTHERS_GUARANTEES and not waiting.policy.preemptible:
                theirs = self._accounts.teams[waiting.spec.namespace]
                if not reservation.over_limit:
                    kept.append(minus(dict(charge), minus(theirs.guarantee, theirs.firm)).items())
        return plus({}, *kept)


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
