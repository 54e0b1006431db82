"""Judges how soon nodes will be ready for a waiting group, and finds those that will be first.

Only a time limit says when work ends. Without one, fewer groups in the way are taken to be sooner,
and so are younger ones. Ages are taken as of when the wait began: were they to grow, a reservation
would keep leaving work that is nearly done for work that has just begun.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import filterfalse, islice

from gcs.core.placement import Candidate
from gcs.core.placement.node import RELEASE, Footprint, NodeCapacity, condensed
from gcs.core.policy.allowance import Allowance, Bound
from gcs.core.policy.backfill import binding
from gcs.core.policy.departures import Departures, cheapest_departures, make_room
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.slicing import Sliced, for_each
from gcs.core.state.candidates import candidates_of, could_hold, replaced_for
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, Leaver, PendingRequest
from gcs.core.state.node import NodeInfo
from gcs.core.state.reservations import Readiness, WaitReservation

_BLOCKER = 1_000
_AGE = 6 * 3600.0
"""Work that had run for this long counts as much as one more group."""
_AHEAD = 100
"""How much more a group counts if it goes before the waiting one."""
_WEIGHED_PER_SLICE = 1000
_SHORTLIST = 32
"""Among more groups than that, these many spare nodes are looked at first."""

_EVICTABLE, _ENDING, _ENDLESS, _SHARED, _STALLED = range(5)
"""A level is whether the wait is contested, then one of these, and for `_ENDING` the time."""
_SHARING = Readiness((False, _SHARED), ends_by=math.inf)
"""An earlier group has reserved the same capacity, but does not keep this one out yet."""


class Forecast:
    """The view of one pending request."""

    def __init__(
        self, state: ClusterState, policy: SchedulingPolicy, request: PendingRequest
    ) -> None:
        self._state, self._policy, self._request = state, policy, request
        self._group, status = request.group, request.group.status
        self._since = status.starving_since
        self._ahead: dict[Group, bool] = {}
        self._key: tuple[float, ...] = ()
        self._timeout = state.hold_timeout(request.group)
        self._stalled_before = status.lapse_time - self._timeout / 2

    def soonest(self, *, behind_only: bool = False) -> Sliced[Departures | None]:
        """Find the placement that will be ready first, around what earlier groups have reserved.

        With `behind_only`, no group that goes before this one may be in its way.
        """
        state = self._state
        if len(state.placed) > _WEIGHED_PER_SLICE:
            found = yield from self._soonest_among(self._on_emptiest_nodes(), behind_only)
            if found and not found[0].is_contested:
                return found[1]
        found = yield from self._soonest_among(list(state.placed), behind_only)
        return found and found[1]

    def within_quota(self) -> list[Candidate]:
        """The candidates that quota allows, once lower teammates have been evicted."""
        candidates = candidates_of(self._state, self._request)
        if not self._state.accounts.with_quota:
            return candidates
        narrowed = [(allowance := self.allowance(c), allowance.narrow(c)) for c in candidates]
        return [allowance.within_guarantee(c) or c for allowance, c in narrowed if c]

    def allowance(self, candidate: Candidate) -> Allowance:
        """The group's room under quota, less what earlier groups have reserved."""
        state, group = self._state, self._group
        account = state.accounts.of(group.spec.namespace, state.clock.now)
        lower = account.preemptibles.held_below(group.policy.priority)
        kept = self._earlier(state.reservations.waiting.values())
        return Allowance(state, group, replaced_for(group, candidate), less=lower, kept=kept)

    def for_quota(self) -> tuple[Candidate, Readiness, bool] | None:
        """The first option that only others' use of quota keeps it from, and how soon that ends.

        The last part says whether it is its team's own limit that it waits for.
        """
        state, group = self._state, self._group
        teammates = [
            g
            for g in state.accounts.teams[group.spec.namespace].groups
            if g.nodes and g is not group
        ]
        passers = [g for g in teammates if (leaver := self._weigh(g)) and self._gives_way(leaver)]
        for candidate in candidates_of(state, self._request):
            replaced, allowance = replaced_for(group, candidate), self.allowance(candidate)
            without = partial(Allowance, state, group, replaced, alone=True)
            if not allowance.narrow(candidate) and without(gone=teammates).narrow(candidate):
                bound, _, needed, room = allowance.shortages[-1]
                exclusive = bool(without(gone=passers).narrow(candidate))
                readiness = Readiness(
                    (not exclusive,), int(needed - room), exclusive, ends_by=math.inf
                )
                return candidate, readiness, bound is not Bound.OTHERS_GUARANTEES
        return None

    def on_node(
        self, node: NodeInfo, footprint: Footprint, whole: bool
    ) -> tuple[list[Leaver], Readiness] | None:
        """Who is in the way of some bundles on a node, or None if waiting there is of no use.

        `whole` says that the group would give up its own bundles for these.
        """
        state = self._state
        if not node.alive or node.closed:
            return None
        for earlier, sharing in self._ways_around(state.reservations.waiting_on(node)):
            kept = [reservation.footprints[node] for reservation in earlier]
            if (leavers := self._in_the_way(node, footprint, kept, whole)) is not None:
                readiness = Readiness.of([sharing, *map(self._readiness, leavers)])
                return (
                    None if sharing is _SHARING and readiness.is_contested else (leavers, readiness)
                )
        return None

    def blockers(self, reservation: WaitReservation) -> list[Leaver]:
        """Who is on the group's reserved nodes, in its way; nobody, if those are of no use."""
        reserved, blockers = self._group.status.reservation, dict[Group, Leaver]()
        assert reserved
        whole = len(reserved.slots) == len(self._group.options[reserved.option_index].bundles)
        for node, footprint in reservation.footprints.items():
            if (judged := self.on_node(node, footprint, whole)) is None:
                return []
            blockers |= {leaver.group: leaver for leaver in judged[0]}
        return list(blockers.values())

    def summarize(self, blockers: list[Leaver]) -> Readiness:
        """How soon some groups will all have left."""
        return Readiness.of(map(self._readiness, blockers))

    def _soonest_among(
        self, groups: list[Group], behind_only: bool
    ) -> Sliced[tuple[Readiness, Departures] | None]:
        state, leavers = self._state, list[Leaver]()

        def weigh(other: Group) -> None:
            if not (behind_only and self._is_ahead(other)) and (leaver := self._weigh(other)):
                leavers.append(leaver)

        yield from for_each(groups, weigh, _WEIGHED_PER_SLICE)
        leavers.sort(key=Leaver.order)
        best: tuple[Readiness, Departures] | None = None
        for kept, sharing in self._ways_around(state.reservations.waiting.values()):
            if sharing is _SHARING:
                if best and not best[0].is_contested:
                    break
                leavers = [leaver for leaver in leavers if not leaver.level[0]]
            reserved = [footprint for r in kept for footprint in r.footprints.values()]
            for candidate in self.within_quota():
                around = [candidate._replace(reserved=reserved)]
                found = yield from cheapest_departures(state, around, leavers.__iter__)
                if isinstance(found, Departures):
                    readiness = Readiness.of([self.summarize(found.leavers), sharing])
                    if not best or readiness.is_sooner_than(best[0]):
                        best = readiness, found
        return best

    def _on_emptiest_nodes(self) -> list[Group]:
        """The groups on the nodes that have the fewest, of those that suit each option."""
        state, groups = self._state, dict[Group, None]()
        by_crowd = sorted(state.residents, key=lambda node: len(state.residents[node]))
        for candidate in candidates_of(state, self._request):
            bundles = candidate.missing()
            kinds = set(bundles)
            unreserved = filterfalse(state.reservations.waiting_on, by_crowd)
            suited = (node for node in unreserved if could_hold(state, node, kinds))
            for node in islice(suited, _SHORTLIST + 2 * len(bundles)):
                groups |= state.residents[node]
        return list(groups)

    def _ways_around(
        self, among: Collection[WaitReservation]
    ) -> Iterator[tuple[list[WaitReservation], Readiness]]:
        """Keep off all earlier reservations, or else only those which keep it out.

        The second way is worth taking only where no earlier group is in its way.
        """
        yield (earlier := self._earlier(among)), Readiness()
        binds = set(binding(self._state, self._policy, self._request, earlier))
        firm = [r for r in earlier if r in binds or not self._is_ahead(r.group)]
        if len(firm) < len(earlier):
            yield firm, _SHARING

    def _in_the_way(
        self, node: NodeInfo, footprint: Footprint, kept: list[Footprint], whole: bool
    ) -> list[Leaver] | None:
        kept = condensed(kept)

        def is_enough(capacity: NodeCapacity) -> bool:
            return (capacity.less(kept) if kept else capacity).covers(footprint)

        state = self._state
        if not is_enough(state.capacity.node(node.id, empty=True)):
            return None
        own = self._group.held_on(node) if whole else []
        free = state.capacity.node(node.id).changed_by(own, RELEASE)
        if is_enough(free):
            return []
        leavers = sorted(
            filter(None, map(self._weigh, state.residents[node])),
            key=lambda leaver: (not self._gives_way(leaver), leaver.level, leaver.cost),
        )
        made = make_room(free, [(x, x.group.held_on(node)) for x in leavers], is_enough)
        return made[0] if made else None

    def _readiness(self, blocker: Leaver) -> Readiness:
        state, other = self._state, blocker.group
        exclusive, end = self._gives_way(blocker), other.expires_at(state.clock.now)
        if blocker.level[1] == _EVICTABLE:
            notice = min(other.policy.grace_period, state.settings.max_grace_period)
            return Readiness(exclusive=exclusive, ends_by=state.safe_until(other), notice=notice)
        busy_until = end if end < math.inf else 0
        return Readiness(blocker.level, blocker.cost, exclusive, True, busy_until, end)

    def _weigh(self, other: Group) -> Leaver | None:
        policy, placement = self._policy, other.status.placement
        if other is self._group or placement is None or other.cache.lost_node:
            return None
        if policy.may_evict_eventually(self._group, other):
            return Leaver(other, (False, _EVICTABLE), 1)
        is_ahead = self._is_ahead(other)
        began, now = other.status.held_since, self._state.clock.now
        cost = int(_BLOCKER * (1 + max(0, self._since - began) / _AGE)) * (
            _AHEAD if is_ahead else 1
        )
        if (end := other.expires_at(now)) <= now + self._timeout:
            return Leaver(other, (is_ahead, _ENDING, end), cost)
        if end == math.inf and began <= self._stalled_before:
            return Leaver(other, (True, _STALLED), cost)
        return Leaver(other, (is_ahead, _ENDLESS), cost)

    def _gives_way(self, blocker: Leaver) -> bool:
        """Whether a group may be evicted or has passed the waiting one, unlike older work."""
        policy, other = self._policy, blocker.group
        if blocker.level[1] == _EVICTABLE:
            return True
        if policy.outranks(self._group, other):
            return other.status.held_since >= self._group.status.waiting_since
        return not self._is_ahead(other)

    def _earlier(self, among: Iterable[WaitReservation]) -> list[WaitReservation]:
        """The reservations of others that it may not take over."""
        policy, group = self._policy, self._group
        others = (reservation for reservation in among if reservation.group is not group)
        return [
            r for r in others if self._is_ahead(r.group) or not policy.may_displace(group, r.group)
        ]

    def _is_ahead(self, other: Group) -> bool:
        if (is_ahead := self._ahead.get(other)) is None:
            position = self._policy.position(other)
            own = self._request.position
            if position.queue == own.queue:
                is_ahead = position.order < own.order
            else:
                self._key = self._key or self._policy.sort_key(own)
                is_ahead = self._policy.sort_key(position) < self._key
            self._ahead[other] = is_ahead
        return is_ahead
