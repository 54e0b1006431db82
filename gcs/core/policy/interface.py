"""The decisions that a scheduling policy makes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from gcs.core.placement import Candidate
from gcs.core.state.group import Group, PendingRequest, Position, RequestKind
from gcs.core.state.node import NodeInfo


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
    def admit(self, request: PendingRequest, candidate: Candidate) -> Candidate:
        """Narrow a candidate to the nodes that the request may have."""

    @abstractmethod
    def admits(self, request: PendingRequest, node: NodeInfo, resources: Iterable[str]) -> bool:
        """False only if `admit` would keep a bundle of these resources off a node."""

    @abstractmethod
    def may_evict(self, group: Group, victim: Group) -> bool:
        """Whether one group may take another's place."""

    @abstractmethod
    def may_evict_any(self, group: Group) -> bool:
        """False only if `victims` would be empty. This is asked often, and must be quick."""

    @abstractmethod
    def victims(self, group: Group) -> Iterator[Group]:
        """The groups that one may evict, those that should go first at the front."""
