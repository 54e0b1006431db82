"""The scheduler's idea of the time, and what is to happen later."""

import math
from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, TypeAlias, TypeVar

Key = TypeVar("Key", bound=Hashable)
_Timer: TypeAlias = tuple[float, int, Any, Callable[[Any], None]]


class Clock:
    """At most one timer for each key. Those for one moment fire in the order they were set."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._timers: dict[Hashable, _Timer] = {}
        self._heap: list[_Timer] = []
        self._serials = count()

    def set(self, key: Key, when: float, action: Callable[[Key], None]) -> None:
        """Call `action(key)` at `when`, in place of whatever was set for the key."""
        timer = self._timers[key] = (when, next(self._serials), key, action)
        heappush(self._heap, timer)
        # Cancelled timers stay in the heap, and would keep removed groups alive.
        if len(self._heap) > 2 * len(self._timers) + 64:
            self._heap = list(self._timers.values())
            heapify(self._heap)

    def due(self, key: Hashable) -> float:
        """When the key's timer fires, which without one is never."""
        return timer[0] if (timer := self._timers.get(key)) else math.inf

    def cancel(self, key: Hashable) -> None:
        """Forget the key's timer, if it has one."""
        self._timers.pop(key, None)

    def earliest(self) -> float | None:
        """When the next timer is due."""
        heap = self._heap
        while heap and self._timers.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][0] if heap else None

    def is_due(self) -> bool:
        """Whether the next timer's time has come."""
        if not self._heap or self._heap[0][0] > self.now:
            return False
        when = self.earliest()
        return when is not None and when <= self.now

    def fire(self) -> None:
        """Run the timer that `is_due` found."""
        _, _, key, action = heappop(self._heap)
        del self._timers[key]
        action(key)
