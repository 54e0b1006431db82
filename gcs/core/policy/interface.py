"""The decisions that a scheduling policy makes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from gcs.core.placement import Candidate
from gcs.core.policy.departures import Departures
from gcs.core.state.group import Group, Leaver, PendingRequest, Position, Proposal, RequestKind
from gcs.core.state.placement import LoanId


class Eviction(NamedTuple):
    """Admitted candidates, and who may be evicted for them."""

    candidates: list[Candidate]
    leavers: Callable[[], Iterable[Leaver]]
    """Gives them in order of level, and then of cost."""
    permits: Callable[[list[Leaver]], bool] | None = None
    """Whether some may all be evicted together. If they may, so may any of them."""
    complete: Callable[[Departures], Departures | None] | None = None
    """Adds those who are in nobody's way, but whose quota is needed."""


class SchedulingPolicy(ABC):
    """Order, admission and the choice of victims. It reads the state and changes nothing."""

    @abstractmethod
    def position(self, group: Group, kind: RequestKind = RequestKind.NEW) -> Position:
        """The queue that a group waits in, and its place there. No two groups share a place."""

    @abstractmethod
    def sort_key(self, position: Position) -> tuple[Any, ...]:
        """Orders the requests of all queues; the lowest goes first.

        It is asked again before every attempt, so it may change with each placement. Within one
        queue, the positions decide.
        """

    def precedes(self, first: Position, second: Position) -> bool:
        """Whether one position goes before another now."""
        if first.queue == second.queue:
            return first.order < second.order
        return self.sort_key(first) < self.sort_key(second)

    def reservation_key(self, group: Group) -> tuple[Any, ...]:
        """Orders the groups that reserve. Unlike `precedes`, this never goes in a circle."""
        return self.sort_key(self.position(group))

    def may_displace(self, group: Group, other: Group) -> bool:
        """Whether a waiting group may reserve what another has. This must never go in a circle."""
        return self.precedes(self.position(group), self.position(other))

    @abstractmethod
    def outranks(self, group: Group, other: Group) -> bool:
        """Whether one group goes before another for more than having come first."""

    @abstractmethod
    def admit(
        self, request: PendingRequest, candidate: Candidate, *, evicting: bool = False
    ) -> list[Candidate]:
        """The forms of a candidate that a request may have, best first; none if it is denied.

        With `evicting` it would start only after its victims' notice.
        """

    def allows(self, request: PendingRequest, proposal: Proposal) -> bool:
        """Whether a proposal is still admitted, which a pause in its search may have changed."""
        return True

    @abstractmethod
    def loans(self, request: PendingRequest, proposal: Proposal) -> tuple[LoanId, ...]:
        """What a preemptible group would borrow from the reservations of waiting ones."""

    def is_owed(self, group: Group) -> bool:
        """Whether what a group asks for, or else what it holds, is within its team's guarantee."""
        return False

    def may_reclaim(self, group: Group) -> bool:
        """Whether a group may evict other teams' borrowers, for its own team's guarantee."""
        return False

    @abstractmethod
    def may_evict_eventually(self, group: Group, victim: Group) -> bool:
        """Whether one group may take another's place, once that has had its `min_runtime`."""

    @abstractmethod
    def may_evict(self, group: Group, victim: Group) -> bool:
        """Whether one group may take another's place now."""

    @abstractmethod
    def may_evict_any(self, group: Group) -> bool:
        """False only if `evictions` would find nobody. This is asked often, and must be quick."""

    def highest_victim(self, group: Group) -> float:
        """A priority that no group in `evictions` exceeds. All of those must be preemptible."""
        return math.inf

    @abstractmethod
    def evictions(self, request: PendingRequest, candidates: list[Candidate]) -> Iterator[Eviction]:
        """The ways in which a request may make room, to be tried in turn."""
