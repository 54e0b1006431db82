"""Finds, in order of turn, the waiting groups that some nodes could help.

A waiting group is filed as rows of amounts, in lanes. A lane holds the bundles that have the same
selector and name the same resources, so a node is matched once for the lane and then compared
with whole pages of rows. The tests are necessary, not sufficient: a search has the last word.
"""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import le
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gcs.core.node import Node
from gcs.core.placement.problem import effective_strategies
from gcs_common.model.labels import Selector
from gcs_common.model.quantities import CPU, GPU, MEMORY, UNIT
from gcs_common.model.requirements import Bundle, Option
from gcs_protos.v1.spec_pb2 import STRICT_PACK, STRICT_SPREAD

Amounts: TypeAlias = Sequence[int]
Room: TypeAlias = Callable[[Node, float, tuple[str, ...]], Mapping[str, int] | None]
"""The most that one bundle of these resources could get on a node, for a group with this turn."""
Supply: TypeAlias = Callable[[Bundle], tuple[int, Mapping[str, int]]]
"""How many nodes could hold a bundle, and how much they have between them."""

_PAGE_ROWS = 4096
_LANES_PER_OPTION = 16


class Need(NamedTuple):
    """One row. Bundles of this lane get no further until a node has `each` and all have `gang`."""

    selector: Selector
    names: tuple[str, ...]
    each: tuple[int, ...]
    gang: tuple[int, ...]
    """The sum of each resource over the bundles, then the number of nodes. Zeros ask nothing."""


_ANY_NODE = Need((), ("",), (0,), (0, 0))


def needs_of(option: Option, bundles: Sequence[Bundle], own: Sequence[Node] = ()) -> list[Need]:
    """The rows for some of an option's bundles, which may also use what is on the `own` nodes."""
    counts, strategies = Counter(bundles), set(effective_strategies(option))
    # Below a level that spreads, STRICT_PACK means one node in each domain.
    if strategies == {STRICT_PACK}:
        counts = Counter([_merged(counts)])
    lanes: dict[tuple[Selector, tuple[str, ...]], list[tuple[tuple[int, ...], int]]] = {}
    for bundle, count in counts.items():
        names, amounts = zip(*bundle.resources, strict=True)
        lanes.setdefault((bundle.selector, names), []).append((amounts, count))
    if len(lanes) > _LANES_PER_OPTION:
        return [_ANY_NODE]
    needs = []
    for (selector, names), kinds in lanes.items():
        each = tuple(map(min, zip(*[amounts for amounts, _ in kinds], strict=True)))
        gang = [0] * (len(names) + 1)
        if counts.total() > 1:
            for column, name in enumerate(names):
                total = sum(amounts[column] * count for amounts, count in kinds)
                gang[column] = max(0, total - sum(node.total.get(name, 0) for node in own))
            if STRICT_SPREAD in strategies:
                gang[-1] = max(0, sum(count for _, count in kinds) - len(own))
        needs.append(Need(selector, names, each, tuple(gang)))
    return needs


def scarcest(needs: list[Need], supply: Supply) -> list[Need]:
    """Of one option's rows, one that cannot be met now, as the rest must wait for it; or all."""
    if len(needs) == 1:
        return needs
    for need in sorted(needs, key=lambda need: _anchors(need)[0] in (CPU, MEMORY)):
        nodes, totals = supply(
            Bundle(tuple(zip(need.names, need.each, strict=True)), need.selector)
        )
        if not nodes or not all(map(le, need.gang, [*map(totals.__getitem__, need.names), nodes])):
            return [need]
    return needs


def _merged(counts: Counter[Bundle]) -> Bundle:
    """One bundle that a node can hold if it can hold all of these."""
    amounts: Counter[str] = Counter()
    fraction = 0
    for bundle, count in counts.items():
        for name, units in bundle.resources:
            if name == GPU and units < UNIT:
                fraction = max(fraction, units)
            else:
                amounts[name] += units * count
    if fraction:
        amounts[GPU] = max(amounts[GPU], fraction)
    return Bundle(
        tuple(sorted(amounts.items())), max((bundle.selector for bundle in counts), key=len)
    )


class _Page:
    """Rows in order of turn, stored by column."""

    __slots__ = ("columns", "least", "turns")

    def __init__(self, turns: list[int], columns: list["array[int]"], least: Amounts) -> None:
        self.turns, self.columns = turns, columns
        self.least = least
        """No row is below this. Removals leave it loose until a fruitless query tightens it."""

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


class Lane:
    """The rows of one selector and one set of resource names."""

    __slots__ = ("has_gangs", "least", "names", "pages", "selector")

    def __init__(self, need: Need) -> None:
        self.selector, self.names = need.selector, need.names
        self.least: Amounts = need.each
        self.has_gangs = False
        row = need.each + need.gang
        self.pages = [_Page([], [array("q") for _ in row], row)]

    def insert(self, turn: int, need: Need) -> None:
        """Add a row."""
        row = need.each + need.gang
        number = self._page_of(turn)
        page = self.pages[number]
        at = bisect_left(page.turns, turn)
        page.turns.insert(at, turn)
        for column, amount in zip(page.columns, row, strict=True):
            column.insert(at, amount)
        page.least = tuple(map(min, page.least, row))
        self.least = tuple(map(min, self.least, row))
        self.has_gangs |= any(need.gang)
        if len(page.turns) > _PAGE_ROWS:
            self.pages[number : number + 1] = [
                _Page(page.turns[half], [column[half] for column in page.columns], page.least)
                for half in (slice(_PAGE_ROWS // 2), slice(_PAGE_ROWS // 2, None))
            ]

    def delete(self, turn: int) -> None:
        """Remove one of the rows with this turn."""
        number = self._page_of(turn)
        page = self.pages[number]
        at = bisect_left(page.turns, turn)
        del page.turns[at]
        for column in page.columns:
            del column[at]
        if not page.turns:
            del self.pages[number]

    def first(
        self, turn: float, rooms: NDArray[np.int64], supply: Supply | None
    ) -> tuple[int, int, Amounts] | None:
        """The first row from `turn` that one of `rooms` holds: its turn, that room, its amounts."""
        bound: list[int] = rooms.max(axis=1).tolist()
        if not self.pages or not all(map(le, self.least, bound)):
            return None
        if supply and self.has_gangs:
            smallest = Bundle(tuple(zip(self.names, self.least, strict=True)), self.selector)
            nodes, totals = supply(smallest)
            bound += [*(totals.get(name, 0) for name in self.names), nodes]
        for page in self.pages[self._page_of(turn) :]:
            if not all(map(le, page.least, bound)):
                continue
            if found := page.first(bisect_left(page.turns, turn), bound, rooms):
                row, node = found
                return page.turns[row], node, [column[row] for column in page.columns]
        leasts = zip(*[page.least for page in self.pages], strict=True)
        self.least = tuple(map(min, leasts))[: len(self.names)]
        return None

    def turns(self, start: float, count: int) -> list[int]:
        """The turns of a few rows, from a turn onwards."""
        turns: list[int] = []
        for page in self.pages[self._page_of(start) :][:2]:
            at = bisect_left(page.turns, start)
            turns += page.turns[at : at + count]
        return turns

    def _page_of(self, turn: float) -> int:
        last = len(self.pages) - 1
        return bisect_left(self.pages, turn, hi=last, key=lambda page: page.turns[-1])


class Index:
    """Lanes, each listed under something that a node must have to match it."""

    def __init__(self) -> None:
        self.lanes: dict[tuple[Selector, tuple[str, ...]], Lane] = {}
        self._anchored: dict[Hashable, dict[Lane, None]] = {}

    def insert(self, turn: int, need: Need) -> None:
        """File a row."""
        lane = self.lanes.get(need[:2])
        if lane is None:
            lane = self.lanes[need[:2]] = Lane(need)
            for anchor in _anchors(need):
                self._anchored.setdefault(anchor, {})[lane] = None
        lane.insert(turn, need)

    def delete(self, turn: int, need: Need) -> None:
        """Undo `insert`. All rows of a turn must go before the index is read again."""
        lane = self.lanes[need[:2]]
        lane.delete(turn)
        if not lane.pages:
            del self.lanes[need[:2]]
            for anchor in _anchors(need):
                del self._anchored[anchor][lane]
                if not self._anchored[anchor]:
                    del self._anchored[anchor]

    def lanes_of(self, node: Node) -> Iterator[Lane]:
        """The lanes whose selector the node matches, less some whose resources it lacks."""
        for anchor in ("", *node.total, *node.labels.items()):
            for lane in self._anchored.get(anchor, ()):
                if all(term.matches(node.labels) for term in lane.selector):
                    yield lane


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

    def __init__(self, index: Index, room: Room, supply: Supply | None = None) -> None:
        self.index, self.room, self.supply = index, room, supply
        self.scans: dict[Lane, Scan] = {}

    def offer(self, node: Node) -> Iterator["Scan"]:
        """Add the node to the scan of each lane that it may help. Yields those to start again."""
        if not self.index.lanes:
            return
        for lane in self.index.lanes_of(node):
            room = self.measure(node, -math.inf, lane)
            if all(map(le, lane.least, room)):
                scan = self.scans.get(lane) or self.scans.setdefault(lane, Scan(self, lane))
                if scan.add(node, room):
                    yield scan

    def measure(self, node: Node, turn: float, lane: Lane) -> Amounts:
        """The node's room, in the columns of a lane."""
        room = self.room(node, turn, lane.names) if node.alive else None
        return [-1 if room is None else room.get(name, 0) for name in lane.names]


class Scan:
    """One pass over a lane on behalf of some nodes. Their rooms only shrink while it lasts."""

    def __init__(self, sweep: Sweep, lane: Lane) -> None:
        self._sweep, self._lane = sweep, lane
        self._offers: dict[Node, Amounts] = {}
        self._nodes: list[Node] = []
        self._rooms: NDArray[np.int64] | None = None
        self.position = math.inf
        """Every row with an earlier turn has been seen."""

    def add(self, node: Node, room: Amounts) -> bool:
        """Include a node and go back to the start. False if it was there already."""
        self._offers[node] = room
        self._rooms = None
        moved, self.position = self.position > -math.inf, -math.inf
        return moved

    def advance(self) -> int | None:
        """Pass the next row that one of the nodes has room for, and return its turn."""
        if self._rooms is None:
            self._nodes = list(self._offers)
            self._rooms = np.array(list(self._offers.values()), np.int64).T.copy()
        while found := self._lane.first(self.position, self._rooms, self._sweep.supply):
            turn, column, amounts = found
            node = self._nodes[column]
            room = self._rooms[:, column] = self._sweep.measure(node, turn, self._lane)
            self._offers[node], self.position = room, turn
            if all(map(le, amounts, room)):
                self.position = turn + 1
                return turn
        self.position = math.inf
        del self._sweep.scans[self._lane]
        return None
