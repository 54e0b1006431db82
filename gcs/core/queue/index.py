"""Finds, in queue order, the pending requests that some nodes could help.

A request is filed as rows of amounts, in buckets. A bucket holds one queue's bundles that have the
same selector, name the same resources and keep to the same kind of domain, so a node is matched
once for the bucket and then compared with whole pages of rows. The tests are necessary, not
sufficient: a search decides.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import attrgetter, le
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gcs.core.placement.cluster import Supply
from gcs.core.placement.node import merged
from gcs.core.placement.problem import effective_strategies, packed_within
from gcs.core.state.group import PendingRequest, Position
from gcs.core.state.node import NodeInfo
from gcs_common.model.labels import Selector
from gcs_common.model.quantities import CPU, GPU, MEMORY
from gcs_common.model.requirements import Bundle, OptionSpec
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD

Amounts: TypeAlias = Sequence[int]
Room: TypeAlias = Callable[[NodeInfo, PendingRequest | None], Mapping[str, int] | None]
"""The most that one bundle could get on a node, for this request or for any."""
Supplier: TypeAlias = Callable[[Bundle, tuple[str, ...]], Supply | None]
"""The supply for a bundle within one domain of a path of labels, or None if it is not known."""

position_of = attrgetter("position")

_PAGE_ROWS = 4096
_BUCKETS_PER_OPTION = 16


class Need(NamedTuple):
    """One row. Its bundles get no further until a node has `each` and all have `gang`."""

    selector: Selector
    names: tuple[str, ...]
    each: tuple[int, ...]
    gang: tuple[int, ...]
    """The sum of each resource over the bundles, then the number of nodes. Zeros ask nothing."""
    within: tuple[str, ...] = ()
    """The path of labels, such as zone and rack, in one domain of which `gang` must be."""


_ANY_NODE = Need((), ("",), (0,), (0, 0))


def just_after(position: Position) -> Position:
    """A position that comes after one, and before every other request's."""
    return Position(position.queue, (*position.order, 0))


def needs_of(
    option: OptionSpec, bundles: Sequence[Bundle], own: Sequence[NodeInfo] = ()
) -> list[Need]:
    """The rows for some of an option's bundles, which may also use what is on the `own` nodes."""
    counts, strategies = Counter(bundles), set(effective_strategies(option))
    # Below a level that spreads, STRICT_PACK means one node in each domain.
    if strategies == {STRICT_PACK}:
        counts = Counter([merged(counts)])
    buckets: dict[tuple[Selector, tuple[str, ...]], list[tuple[tuple[int, ...], int]]] = {}
    for bundle, count in counts.items():
        names, amounts = zip(*bundle.resources, strict=True)
        buckets.setdefault((bundle.selector, names), []).append((amounts, count))
    if len(buckets) > _BUCKETS_PER_OPTION:
        return [_ANY_NODE]
    needs = []
    for (selector, names), kinds in buckets.items():
        each = tuple(map(min, zip(*[amounts for amounts, _ in kinds], strict=True)))
        gang = [0] * (len(names) + 1)
        if counts.total() > 1:
            for column, name in enumerate(names):
                total = sum(amounts[column] * count for amounts, count in kinds)
                gang[column] = max(0, total - sum(node.total.get(name, 0) for node in own))
            if STRICT_SPREAD in strategies:
                gang[-1] = max(0, sum(count for _, count in kinds) - len(own))
        within = packed_within(option) if any(gang) else ()
        needs.append(Need(selector, names, each, tuple(gang), within))
    return needs


def scarcest(needs: list[Need], supply: Callable[[Bundle, tuple[str, ...]], Supply]) -> list[Need]:
    """Of one option's rows, one that cannot be met now, as the rest must wait for it; or all."""
    if len(needs) == 1:
        return needs
    for need in sorted(needs, key=lambda need: _anchors(need)[0] in (CPU, MEMORY)):
        nodes, totals = supply(
            Bundle(tuple(zip(need.names, need.each, strict=True)), need.selector), need.within
        )
        if not nodes or not all(map(le, need.gang, [*map(totals.__getitem__, need.names), nodes])):
            return [need]
    return needs


class _Page:
    """Rows in queue order, stored by column."""

    __slots__ = ("columns", "least", "requests")

    def __init__(
        self, requests: list[PendingRequest], columns: list["array[int]"], least: Amounts
    ) -> None:
        self.requests, self.columns = requests, columns
        self.least = least
        """No row is below this. Removals leave it loose until a fruitless query tightens it."""

    def find(self, position: Position) -> int:
        """The first row at or after a position."""
        return bisect_left(self.requests, position, key=position_of)

    def first(self, start: int, bound: Amounts, rooms: NDArray[np.int64]) -> tuple[int, int] | None:
        """The first row from `start` within `bound` that one of `rooms` holds, and that room."""
        columns = [np.frombuffer(column, np.int64) for column in self.columns[: len(bound)]]
        within = columns[0][start:] <= bound[0]
        for column, most in zip(columns[1:], bound[1:], strict=True):
            within &= column[start:] <= most
        rows = within.nonzero()[0] + start
        batch = max(1, 256 // rooms.shape[1])
        for at in range(0, len(rows), batch):
            some = rows[at : at + batch]
            holds = columns[0][some, None] <= rooms[0]
            for column, room in zip(columns[1:], rooms[1:], strict=False):
                holds &= column[some, None] <= room
            row, node = divmod(int(holds.argmax()), rooms.shape[1])
            if holds[row, node]:
                return int(some[row]), node
        self.least = [int(np.frombuffer(column, np.int64).min()) for column in self.columns]
        return None


class Bucket:
    """The rows of one selector, one set of resource names and one kind of domain."""

    __slots__ = ("has_gangs", "least", "names", "pages", "queue", "selector", "within")

    def __init__(self, queue: str, need: Need) -> None:
        self.queue, self.selector, self.names = queue, need.selector, need.names
        self.within = need.within
        self.least: Amounts = need.each
        self.has_gangs = False
        row = need.each + need.gang
        self.pages = [_Page([], [array("q") for _ in row], row)]

    def insert(self, request: PendingRequest, need: Need) -> None:
        """Add a row."""
        row = need.each + need.gang
        number = self._page_of(request.position)
        page = self.pages[number]
        at = page.find(request.position)
        page.requests.insert(at, request)
        for column, units in zip(page.columns, row, strict=True):
            column.insert(at, units)
        page.least = tuple(map(min, page.least, row))
        self.least = tuple(map(min, self.least, row))
        self.has_gangs |= any(need.gang)
        if len(page.requests) > _PAGE_ROWS:
            self.pages[number : number + 1] = [
                _Page(page.requests[half], [column[half] for column in page.columns], page.least)
                for half in (slice(_PAGE_ROWS // 2), slice(_PAGE_ROWS // 2, None))
            ]

    def delete(self, request: PendingRequest) -> None:
        """Remove one of a request's rows."""
        number = self._page_of(request.position)
        page = self.pages[number]
        at = page.find(request.position)
        del page.requests[at]
        for column in page.columns:
            del column[at]
        if not page.requests:
            del self.pages[number]

    def first(
        self, start: Position, rooms: NDArray[np.int64], supply: Supplier | None
    ) -> tuple[PendingRequest, int, Amounts] | None:
        """The first row from `start` that one of `rooms` holds: request, room and amounts."""
        bound: list[int] = rooms.max(axis=1).tolist()
        if not self.pages or not all(map(le, self.least, bound)):
            return None
        if supply and self.has_gangs:
            smallest = Bundle(tuple(zip(self.names, self.least, strict=True)), self.selector)
            if known := supply(smallest, self.within):
                nodes, totals = known
                bound += [*(totals.get(name, 0) for name in self.names), nodes]
        for page in self.pages[self._page_of(start) :]:
            if not all(map(le, page.least, bound)):
                continue
            if found := page.first(page.find(start), bound, rooms):
                row, node = found
                return page.requests[row], node, [column[row] for column in page.columns]
        leasts = zip(*[page.least for page in self.pages], strict=True)
        self.least = tuple(map(min, leasts))[: len(self.names)]
        return None

    def requests(self, start: Position, count: int) -> Iterator[PendingRequest]:
        """The requests of a few rows, from a position onwards."""
        for page in self.pages[self._page_of(start) :][:2]:
            at = page.find(start)
            yield from page.requests[at : at + count]

    def _page_of(self, position: Position) -> int:
        last = len(self.pages) - 1
        return bisect_left(self.pages, position, hi=last, key=lambda p: p.requests[-1].position)


class NeedIndex:
    """Buckets, each listed under something that a node must have to match it."""

    def __init__(self) -> None:
        self.buckets: dict[Hashable, Bucket] = {}
        self._anchored: dict[Hashable, dict[Bucket, None]] = {}

    def insert(self, request: PendingRequest, need: Need) -> None:
        """File a row."""
        key = request.position.queue, need.selector, need.names, need.within
        if (bucket := self.buckets.get(key)) is None:
            bucket = self.buckets[key] = Bucket(request.position.queue, need)
            for anchor in _anchors(need):
                self._anchored.setdefault(anchor, {})[bucket] = None
        bucket.insert(request, need)

    def delete(self, request: PendingRequest, need: Need) -> None:
        """Undo `insert`. All rows of a request must go before the index is read again."""
        key = request.position.queue, need.selector, need.names, need.within
        (bucket := self.buckets[key]).delete(request)
        if not bucket.pages:
            del self.buckets[key]
            for anchor in _anchors(need):
                del self._anchored[anchor][bucket]
                if not self._anchored[anchor]:
                    del self._anchored[anchor]

    def buckets_of(self, node: NodeInfo) -> Iterator[Bucket]:
        """The buckets whose selector the node matches, less some whose resources it lacks."""
        for anchor in ("", *node.total, *node.labels.items()):
            for bucket in self._anchored.get(anchor, ()):
                if all(term.matches(node.labels) for term in bucket.selector):
                    yield bucket


def _anchors(need: Need) -> list[Hashable]:
    """Labels, or a resource, of which a matching node has one. The rarer, the better."""
    for name in need.names:
        if name not in (CPU, MEMORY, GPU):
            return [name]
    for term in need.selector:
        if not term.negated:
            return [(term.key, value) for value in term.values]
    return [GPU if GPU in need.names else need.names[0]]


class Sweep:
    """Offers nodes to an index, under one meaning of room."""

    def __init__(self, index: NeedIndex, room: Room, supply: Supplier | None = None) -> None:
        self.index, self.room, self.supply = index, room, supply
        self.scans: dict[Bucket, Scan] = {}

    def offer(self, node: NodeInfo) -> Iterator["Scan"]:
        """Add the node to the scan of each bucket that it may help. Yields those to start again."""
        if not self.index.buckets:
            return
        buckets = list(self.index.buckets_of(node))
        most = self.room(node, None) if buckets and node.alive else None
        for bucket in buckets:
            room = _columns(most, bucket)
            if all(map(le, bucket.least, room)):
                scan = self.scans.get(bucket) or self.scans.setdefault(bucket, Scan(self, bucket))
                if scan.add(node, room):
                    yield scan

    def measure(self, node: NodeInfo, request: PendingRequest, bucket: Bucket) -> Amounts:
        """The node's room, in the columns of a bucket."""
        return _columns(self.room(node, request) if node.alive else None, bucket)


def _columns(room: Mapping[str, int] | None, bucket: Bucket) -> Amounts:
    return [-1 if room is None else room.get(name, 0) for name in bucket.names]


class Scan:
    """One pass over a bucket on behalf of some nodes. Their rooms only shrink while it lasts."""

    def __init__(self, sweep: Sweep, bucket: Bucket) -> None:
        self._sweep, self._bucket = sweep, bucket
        self._offers: dict[NodeInfo, Amounts] = {}
        self._nodes: list[NodeInfo] = []
        self._rooms: NDArray[np.int64] | None = None
        self.position: Position | None = None
        """While it runs, every row before this has been seen."""

    def add(self, node: NodeInfo, room: Amounts) -> bool:
        """Include a node and go back to the start. False if it was there already."""
        self._offers[node] = room
        self._rooms = None
        before, self.position = self.position, Position(self._bucket.queue, ())
        return before != self.position

    def advance(self) -> PendingRequest | None:
        """Pass the next row that one of the nodes has room for, and return its request."""
        assert self.position
        if self._rooms is None:
            self._nodes = list(self._offers)
            self._rooms = np.array(list(self._offers.values()), np.int64).T.copy()
        while found := self._bucket.first(self.position, self._rooms, self._sweep.supply):
            request, column, amounts = found
            node = self._nodes[column]
            room = self._rooms[:, column] = self._sweep.measure(node, request, self._bucket)
            self._offers[node], self.position = room, request.position
            if all(map(le, amounts, room)):
                self.position = just_after(request.position)
                return request
        self.position = None
        del self._sweep.scans[self._bucket]
        return None
