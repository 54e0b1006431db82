"""The requests that are due an attempt, and the scans that may add to them."""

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
        self._members: set[Group] = set()
        self._serials = count(1)

    def add(self, request: PendingRequest) -> None:
        """Have a request attempted when its turn comes."""
        if request.group not in self._members:
            self._members.add(request.group)
            self._push(request.position, next(self._serials), request)

    def discard(self, group: Group) -> None:
        """Undo `add`. The heap's entry stays, and is skipped when it comes up."""
        self._members.discard(group)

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
        """Run a scan that heads a queue, until it finds a request. False if there was none."""
        for heap in self._heaps.values():
            position, _, scan = heap[0]
            if isinstance(scan, Scan):
                self._pop(position)
                if scan.position == position and (request := scan.advance()):
                    self.add(request)
                    self.resume(scan)
                return True
        return False

    def head(self) -> Position | None:
        """Where the next attempt is due. Call `advance_scan` first, for as long as it is true."""
        heads = [heap[0][0] for heap in self._heaps.values()]
        return min(heads, key=self._policy.sort_key) if heads else None

    def pop(self, head: Position) -> PendingRequest | None:
        """Take the request at `head`, unless its group no longer asks for that."""
        request = self._pop(head)
        assert not isinstance(request, Scan)
        if not (request.is_current() and request.group in self._members):
            return None
        self._members.remove(request.group)
        return request

    def _push(self, position: Position, serial: int, item: PendingRequest | Scan) -> None:
        heappush(self._heaps.setdefault(position.queue, []), (position, serial, item))

    def _pop(self, head: Position) -> PendingRequest | Scan:
        _, _, item = heappop(heap := self._heaps[head.queue])
        if not heap:
            del self._heaps[head.queue]
        return item
