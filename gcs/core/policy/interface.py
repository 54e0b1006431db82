"""The decisions that a scheduling policy makes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from gcs.core.placement import Candidate
from gcs.core.state.group import Group, Leaver, PendingRequest, Position, RequestKind


class SchedulingPolicy(ABC):
    """Order, admission and the choice of victims. It reads the state and changes nothing."""

    @abstractmethod
    def position(self, group: Group, kind: RequestKind = RequestKind.NEW) -> Position:
        """The queue that a group waits in, and its place there. No two groups share a place."""

    @abstractmethod
    def sort_key(self, position: Position) -> tuple[Any, ...]:
        """Orders the requests of all queues; the lowest goes first.

        It is asked again before every attempt, so it may change with each placement. Within one
        queue it must agree with the positions.
        """

    def precedes(self, first: Position, second: Position) -> bool:
        """Whether one position goes before another now."""
        return self.sort_key(first) < self.sort_key(second)

    @abstractmethod
    def outranks(self, group: Group, other: Group) -> bool:
        """Whether one group goes before another for more than having come first."""

    @abstractmethod
    def admit(
        self, request: PendingRequest, candidate: Candidate, delay: float = 0
    ) -> list[Candidate]:
        """The forms of a candidate that a request may have, each wider than the one before.

        `delay` is the most seconds from now at which it would start.
        """

    @abstractmethod
    def could_evict(self, group: Group, victim: Group) -> bool:
        """Whether one group may take another's place, once that has had its `min_runtime`."""

    @abstractmethod
    def may_evict(self, group: Group, victim: Group) -> bool:
        """Whether one group may take another's place now."""

    @abstractmethod
    def may_evict_any(self, group: Group) -> bool:
        """False only if `victims` would be empty. This is asked often, and must be quick."""

    @abstractmethod
    def victims(self, group: Group) -> Iterator[Leaver]:
        """What a group may evict, in order of level and then of cost."""
