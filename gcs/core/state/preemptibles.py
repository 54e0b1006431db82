"""The placed groups that could be evicted and are not being, in the order in which they would."""

from collections import Counter
from collections.abc import Iterator

from gcs.core.state.booking import Booking, plus
from gcs.core.state.group import Group


class Preemptibles:
    """Groups by priority, then by size, then by when they were placed."""

    def __init__(self) -> None:
        self.by_priority: dict[int, dict[int, dict[Group, None]]] = {}
        self._held: dict[int, Counter[str]] = {}

    def book(self, group: Group, booking: Booking, sign: int) -> None:
        """List a group, or undo that."""
        priority, size = group.policy.priority, booking.work
        if priority not in self.by_priority:
            self.by_priority[priority], self._held[priority] = {}, Counter()
        by_size, held = self.by_priority[priority], self._held[priority]
        for key, units in booking.held:
            held[key] += sign * units
        if sign > 0:
            by_size.setdefault(size, {})[group] = None
            return
        del by_size[size][group]
        if not by_size[size]:
            del by_size[size]
        if not by_size:
            del self.by_priority[priority], self._held[priority]

    def has_any_below(self, priority: float) -> bool:
        """Whether some group has a lower priority."""
        return bool(self.by_priority) and min(self.by_priority) < priority

    def held_below(self, priority: float) -> dict[str, int]:
        """What the groups of lower priorities hold."""
        return plus({}, *[held.items() for lower, held in self._held.items() if lower < priority])

    def at(self, priority: int) -> Iterator[Group]:
        """The groups of one priority: the smallest first, and of those the latest placed."""
        for _, peers in sorted(self.by_priority.get(priority, {}).items()):
            yield from reversed(list(peers))
