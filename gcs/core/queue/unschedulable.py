"""The classes whose attempt failed, indexed so that each is activated only by what could help."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from heapq import nsmallest

from gcs.core.placement.node import RELEASE, Slot
from gcs.core.policy.backfill import binding, has_borrowed
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.active import ActiveQueue
from gcs.core.queue.classes import ClassesByNode, EquivalenceClass
from gcs.core.queue.gates import Gates, Row
from gcs.core.queue.index import (
    Need,
    NeedIndex,
    Sweep,
    just_after,
    needs_of,
    position_of,
    scarcest,
)
from gcs.core.state.candidates import candidates_of
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group, PendingRequest, Position
from gcs.core.state.node import NodeInfo
from gcs_common.model.requirements import Bundle


class Unschedulable:
    """Each class is indexed under its first request, by what that lacks."""

    def __init__(self, state: ClusterState, policy: SchedulingPolicy, active: ActiveQueue) -> None:
        self._state, self._policy, self._active = state, policy, active
        self._rows: dict[EquivalenceClass, tuple[PendingRequest, tuple[Row, ...]]] = {}
        self.gates = Gates(state, policy, active)
        self._owners = ClassesByNode()
        """Where each holds or has reserved something, which it could add to what is freed there."""
        self._infeasible = NeedIndex()
        self._supply_when_empty = partial(state.capacity.supply, empty=True)
        self._when_joined = Sweep(
            self._infeasible, lambda node, *_: node.total, self._supply_when_empty
        )
        # In a sweep, no request may have more room than one before it. Those that may use reserved
        # capacity, or evict beyond priority, therefore have indexes of their own.
        self._plain, self._borrowing, self._evicting = NeedIndex(), NeedIndex(), NeedIndex()
        evictable = state.eviction_bounds.loosest.supply
        self._when_freed = (
            Sweep(self._plain, self._room, state.capacity.supply),
            Sweep(self._borrowing, partial(self._room, borrows=True), state.capacity.supply),
            Sweep(self._evicting, lambda node, _: self._room_after_eviction(node, None), evictable),
        )
        self._when_evictable = (
            Sweep(self._plain, self._room_after_eviction, evictable),
            Sweep(self._borrowing, partial(self._room_after_eviction, borrows=True), evictable),
        )

    def reindex(self, waiting: EquivalenceClass) -> None:
        """Index a class as it is now. One with no requests is forgotten."""
        if indexed := self._rows.pop(waiting, None):
            for index, need in indexed[1]:
                index.delete(indexed[0], need)
        if not waiting.requests:
            self._owners.link(waiting, ())
            return
        request, rows, is_denied = waiting.requests[0], list[Row](), False
        if self._state.accounts.with_quota and not waiting.infeasible:
            rows, is_denied = self.gates.rows(request)
        homes = self._homes(request.group)
        if not is_denied:
            index = self._infeasible if waiting.infeasible else self._index_for(request)
            rows += [(index, need) for need in self._needs(request, waiting.infeasible, homes)]
        self._rows[waiting] = request, tuple(dict.fromkeys(rows))
        for index, need in self._rows[waiting][1]:
            index.insert(request, need)
        self._owners.link(waiting, homes)

    def offer(self, node: NodeInfo) -> None:
        """Activate, each in its turn, the requests that a node's room may help."""
        if self._rows:
            for waiting in self._owners.on(node):
                self._active.add(waiting.requests[0])
            is_evictable = self._state.accounts.preemptibles.by_priority or self._state.evictors
            for sweep in self._when_freed + self._when_evictable * bool(is_evictable):
                for scan in sweep.offer(node):
                    self._active.resume(scan)

    def offer_new(self, node: NodeInfo) -> None:
        """Activate the infeasible requests that a new node may help."""
        for scan in self._when_joined.offer(node):
            self._active.resume(scan)

    def is_being_offered(self, position: Position) -> bool:
        """Whether some scan has yet to reach a position."""
        sweeps = (*self._when_freed, *self._when_evictable, self._when_joined, *self.gates.sweeps())
        reached = (scan.position for sweep in sweeps for scan in sweep.scans.values())
        return any(at and at.queue == position.queue and at <= position for at in reached)

    def feasible(self, after: Position | None, count: int) -> list[PendingRequest]:
        """The first requests of a few classes that wait for capacity, and of a few that wait for
        quota: those at the front, or else those after a position."""
        start, found = just_after(after) if after else Position("", ()), list[PendingRequest]()
        key = position_of if after else lambda request: self._policy.sort_key(request.position)
        gates = [sweep.index for sweep in self.gates.sweeps()]
        for indexes in ((self._plain, self._borrowing, self._evicting), gates):
            buckets = (bucket for index in indexes for bucket in index.buckets.values())
            heads = {r.group: r for bucket in buckets for r in bucket.requests(start, count)}
            found += nsmallest(count, heads.values(), key=key)
        return found

    def _index_for(self, request: PendingRequest) -> NeedIndex:
        policy = request.group.policy
        if request.overdue or self._policy.may_reclaim(request.group):
            return self._evicting
        may_use_reserved = policy.preemptible or policy.time_limit or request.group.nodes
        return self._borrowing if may_use_reserved else self._plain

    def _homes(self, group: Group) -> tuple[NodeInfo, ...]:
        reservation = self._state.reservations.of(group)
        return tuple(dict.fromkeys([*group.nodes, *(reservation.nodes if reservation else ())]))

    def _needs(
        self, request: PendingRequest, infeasible: bool, homes: Sequence[NodeInfo]
    ) -> Iterator[Need]:
        if infeasible:
            for option in request.group.options:
                yield from scarcest(needs_of(option, option.bundles), self._supply_when_empty)
            return
        # What is short on free capacity need not be what is short once others have left.
        alone = not homes and not self._policy.may_evict_any(request.group)
        recalls = request.reserving and self._evicts_beyond_priority(request.group, homes)
        for candidate in candidates_of(self._state, request):
            gains = candidate.own or recalls
            needs = needs_of(candidate.option, candidate.missing(), homes if gains else ())
            if request.overdue:  # No supply counts its rivals, which need not be preemptible.
                needs = [need._replace(gang=(0,) * len(need.gang)) for need in needs]
            yield from scarcest(needs, self._state.capacity.supply) if alone else needs

    def _evicts_beyond_priority(self, group: Group, homes: Sequence[NodeInfo]) -> bool:
        """Whether it has lent to a group that it could not evict otherwise.

        Each new loan offers the node, so that the lender is attempted and indexed again.
        """
        state, namespace, priority = self._state, group.spec.namespace, group.policy.priority
        return any(
            (other.policy.priority >= priority or other.spec.namespace != namespace)
            and has_borrowed(state, other, group)
            for node in homes
            for other in state.residents.get(node, ())
        )

    def _room(
        self,
        node: NodeInfo,
        request: PendingRequest | None,
        borrows: bool = False,
        freed: Iterable[tuple[Bundle, Slot]] = (),
    ) -> Mapping[str, int] | None:
        if not node.usable:
            return None
        capacity = self._state.capacity.node(node.id).changed_by(freed, RELEASE)
        if request and not borrows and (waiting := self._state.reservations.waiting_on(node)):
            binds = binding(self._state, self._policy, request, waiting)
            capacity = capacity.less(reservation.footprints[node] for reservation in binds)
        return capacity.room()

    def _room_after_eviction(
        self,
        node: NodeInfo,
        request: PendingRequest | None,
        borrows: bool = False,
    ) -> Mapping[str, int] | None:
        """Without a request, the most that anyone could have, even for a guarantee or a rival."""
        state, policy = self._state, self._policy
        if request and not policy.may_evict_any(request.group):
            return None

        def leaves(other: Group) -> bool:
            if request:
                return policy.may_evict(request.group, other)
            theirs = other.cache.request
            return other.policy.preemptible or bool(theirs and theirs.overdue)

        freed = [
            pair for other in filter(leaves, state.residents[node]) for pair in other.held_on(node)
        ]
        return self._room(node, request, borrows, freed + state.reservations.claimed_on(node))
