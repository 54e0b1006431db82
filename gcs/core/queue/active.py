"""The requests that are due an attempt, and the scans that may add to them."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.index import Scan
from gcs.core.state.group import Group, PendingRequest, Position


class ActiveQueue:
    """A heap for each queue. The policy chooses among their heads, anew for every attempt."""

    def __init__(self, policy: SchedulingPolicy) -> None:
        self._policy = policy
        self._heaps: dict[str, list[tuple[Position, int, PendingRequest | Scan]]] = {}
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

    def advance_scan(self) -> bool:
        """Clear a scan or an outdated entry from the head of a queue. False if there was none."""
        for heap in self._heaps.values():
            position, _, head = heap[0]
            if isinstance(head, Scan):
                self._pop(position)
                if head.position == position and (request := head.advance()):
                    self.add(request)
                    self.resume(head)
                return True
            if self._members.get(head.group) is not head:
                self._pop(position)
                return True
        return False

    def pop(self, unless: Callable[[Position], bool]) -> PendingRequest | None:
        """Take the request that goes first, once `advance_scan` has nothing more to do."""
        heads = [heap[0][0] for heap in self._heaps.values()]
        if len(heads) > 1:
            heads.sort(key=self._policy.sort_key)
        if not heads or unless(heads[0]):
            return None
        request = self._pop(heads[0])
        assert not isinstance(request, Scan)
        return self._members.pop(request.group)

    def _push(self, position: Position, serial: int, item: PendingRequest | Scan) -> None:
        heappush(self._heaps.setdefault(position.queue, []), (position, serial, item))

    def _pop(self, head: Position) -> PendingRequest | Scan:
        _, _, item = heappop(heap := self._heaps[head.queue])
        if not heap:
            del self._heaps[head.queue]
        return item
