"""The requests that are due an attempt, and the scans that may add to them."""

from collections.abc import Callable
from heapq import heappop, heappush, heapreplace
from itertools import count
from typing import Any, TypeAlias

from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.index import Scan
from gcs.core.state.group import Group, PendingRequest, Position

_Entry: TypeAlias = tuple[Position, int, PendingRequest | Scan]


class ActiveQueue:
    """A heap for each queue. The policy chooses among their heads, anew for every attempt."""

    def __init__(self, policy: SchedulingPolicy) -> None:
        self._policy = policy
        self._heaps: dict[str, list[_Entry]] = {}
        self._order: list[tuple[tuple[Any, ...], str]] = []
        """A heap of the queues, each under a key that its head has had."""
        self._keys: dict[str, tuple[Any, ...]] = {}
        """The latest key of each. Its other entries are dropped when they come up."""
        self._unordered: dict[str, None] = {}
        self._front: PendingRequest | None = None
        self._members: dict[Group, PendingRequest] = {}
        self._serials = count(1)

    def add(self, request: PendingRequest) -> None:
        """Have a request attempted when its turn comes."""
        if request.group not in self._members:
            self._members[request.group] = request
            self._push(request.position, next(self._serials), request)

    def discard(self, group: Group) -> None:
        """Undo `add`. The heap's entry stays, and is skipped when it comes up."""
        self._members.pop(group, None)

    def resume(self, scan: Scan) -> None:
        """Have a scan go on when the requests before its position have been attempted."""
        assert scan.position
        # The negative serial puts a scan before a request at its position, which it might add.
        self._push(scan.position, -next(self._serials), scan)

    def clear(self) -> None:
        """Forget every request and scan."""
        self._heaps.clear()
        self._members.clear()

    def reorder(self) -> None:
        """Ask the policy about every queue again. Between calls, a queue can only fall back."""
        self._unordered = dict.fromkeys(self._heaps)
        self._order.clear()
        self._keys.clear()

    def advance_scan(self) -> bool:
        """Clear a scan or an outdated entry from the front. False if there was none."""
        if (heap := self._first()) is None:
            return False
        position, _, head = heap[0]
        if isinstance(head, Scan):
            self._pop(position)
            if head.position == position and (request := head.advance()):
                self.add(request)
                self.resume(head)
        elif self._members.get(head.group) is not head:
            self._pop(position)
        else:
            self._front = head
            return False
        return True

    def pop(self, unless: Callable[[Position], bool]) -> PendingRequest | None:
        """Take the request at the front, once `advance_scan` has nothing more to do."""
        request, self._front = self._front, None
        if request is None or unless(request.position):
            return None
        self._pop(request.position)
        return self._members.pop(request.group)

    def _first(self) -> list[_Entry] | None:
        """The heap of the queue that goes first."""
        heaps, order, key = self._heaps, self._order, self._policy.sort_key
        if len(heaps) <= 1:
            return next(iter(heaps.values()), None)
        fresh = {name: key(heaps[name][0][0]) for name in self._unordered if name in heaps}
        self._unordered.clear()
        self._keys |= fresh
        for name, present in fresh.items():
            heappush(order, (present, name))
        while True:
            known, name = order[0]
            if name not in heaps or known is not self._keys[name]:
                heappop(order)
            elif name not in fresh and (present := key(heaps[name][0][0])) != known:
                fresh[name] = self._keys[name] = present
                heapreplace(order, (present, name))
            else:
                return heaps[name]

    def _push(self, position: Position, serial: int, item: PendingRequest | Scan) -> None:
        heappush(heap := self._heaps.setdefault(position.queue, []), (position, serial, item))
        if heap[0][2] is item:
            self._unordered[position.queue] = None

    def _pop(self, head: Position) -> None:
        heappop(heap := self._heaps[head.queue])
        if heap:
            self._unordered[head.queue] = None
        else:
            del self._heaps[head.queue]
