"""The groups that want something, and whose turn it is.

A group is given a turn when its want changes. If that fails it joins a line of groups that want
the same, and sleeps. Only the head of a line is indexed, and wakes only for what could help it.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush, nsmallest
from itertools import count, zip_longest

from gcs.core import eviction
from gcs.core.group import Group
from gcs.core.index import Index, Need, Scan, Sweep, needs_of, scarcest
from gcs.core.ledger import Ledger
from gcs.core.node import Node
from gcs.core.shapes import shapes_of
from gcs.core.starvation import Holds
from gcs.core.wants import Kind, Want


class Line:
    """Groups for which the same turn would have the same result."""

    __slots__ = ("filed", "infeasible", "key", "retries", "retry_due", "turns", "witness")

    def __init__(self, key: Hashable, infeasible: bool) -> None:
        self.key = key
        self.turns: list[int] = []
        self.infeasible = infeasible
        self.witness: tuple[Node | None, ...] = ()
        """Nodes that would hold an option if they were empty. None stands for any node."""
        self.retries = 0
        """How often its search has been undecided and given more steps."""
        self.retry_due = False
        self.filed: tuple[Index, int, tuple[Need, ...], tuple[Node, ...]] | None = None


_LinesByNode = dict[Node | None, dict[Line, None]]


class Queue:
    """Waiting groups in order of turn, and an agenda of those that are awake."""

    def __init__(self, ledger: Ledger, holds: Holds) -> None:
        self._ledger, self._holds = ledger, holds
        self.turns: list[int] = []
        """The turn of every group that has a want, sorted."""
        self.groups: dict[int, Group] = {}
        """Those groups, by turn."""
        self.overdue: dict[Group, None] = {}
        self.line_of: dict[Group, Line] = {}
        self.doubted: dict[Line, None] = {}
        """Lines whose `infeasible` may be out of date."""
        self.node_changes = 0
        """How often a node has joined or died."""
        self.agenda: list[tuple[float, int, Scan | None]] = []
        """A heap of the turns that are awake, and of scans that may wake more."""

        self._awake: set[int] = set()
        self._serials = count()
        self._lines: dict[Hashable, Line] = {}
        self._witnessed: _LinesByNode = {}
        self._residents: _LinesByNode = {}
        """Lines whose group has bundles on a node, to add to whatever is freed there."""
        self._feasible, self._infeasible, self._overdue = Index(), Index(), Index()
        cluster = ledger.cluster
        self._supply_when_empty = partial(cluster.supply, empty=True)
        self._sweeps = (
            Sweep(self._feasible, self._free_room, cluster.supply),
            Sweep(self._feasible, self._room_after_eviction),
            Sweep(self._overdue, partial(self._room_after_eviction, overdue=True)),
        )
        self._sweep_of_joins = Sweep(
            self._infeasible, lambda node, *_: node.total, self._supply_when_empty
        )

    def update(self, group: Group, want: Want | None) -> None:
        """Replace what a group wants, and wake it."""
        if old := group.want:
            del self.turns[bisect_left(self.turns, old.turn)]
            del self.groups[old.turn]
            self._awake.discard(old.turn)
            self.overdue.pop(group, None)
            if line := self.line_of.pop(group, None):
                self._leave(line, old.turn)
        group.want, group.demand = want, None
        self._ledger.unstored_changes += 1
        if want:
            insort(self.turns, want.turn)
            self.groups[want.turn] = group
            if want.ready:
                self.wake(want.turn)
            if group.placement and want.overdue:
                self.overdue[group] = None
                self._ledger.freed.update(dict.fromkeys(group.placement.shares))

    def wake(self, turn: int) -> None:
        """Put a group on the agenda."""
        if turn not in self._awake:
            self._awake.add(turn)
            heappush(self.agenda, (turn, 0, None))

    def pop(self) -> Group | None:
        """Do the first item of the agenda. Returns the group whose turn it is, if it was one."""
        turn, _, scan = heappop(self.agenda)
        if scan is None:
            if turn in self._awake:
                self._awake.remove(int(turn))
                return self.groups[int(turn)]
        elif scan.position == turn and (found := scan.advance()) is not None:
            self.wake(found)
            self._resume(scan)
        return None

    def offer(self, node: Node) -> None:
        """Wake, each in its turn, the groups that a node's room may help."""
        if self._lines:
            for line in self._residents.get(node, ()):
                self.wake(line.turns[0])
            for sweep in self._sweeps:
                for scan in sweep.offer(node):
                    self._resume(scan)

    def is_offering(self, turn: int) -> bool:
        """Whether some offer has yet to reach a turn."""
        sweeps = (*self._sweeps, self._sweep_of_joins)
        return any(scan.position <= turn for sweep in sweeps for scan in sweep.scans.values())

    def node_joined(self, node: Node) -> None:
        """Wake the infeasible groups that a new node may help."""
        self.node_changes += 1
        for scan in self._sweep_of_joins.offer(node):
            self._resume(scan)

    def node_died(self, node: Node) -> None:
        """Doubt the groups that were known to be feasible thanks to a node."""
        self.node_changes += 1
        for line in [*self._witnessed.get(node, ()), *self._witnessed.get(None, ())]:
            self._set_witness(line, ())
            self.doubted[line] = None

    def is_behind_its_like(self, group: Group, want: Want) -> bool:
        """Whether a group that wants the same has had an earlier turn, in vain."""
        line = self._lines.get(_key(group, want)) if self._lines else None
        return line is not None and line.turns[0] < want.turn

    def line_up(self, group: Group, want: Want) -> Line:
        """Put a group in its line, and index it by what it lacks now."""
        line = self.line_of.get(group)
        if line is None:
            key = _key(group, want)
            line = self._lines.get(key) or self._lines.setdefault(key, Line(key, group.infeasible))
            self.line_of[group] = line
            insort(line.turns, want.turn)
        if line.turns[0] == want.turn:
            self._refile(line)
        return line

    def line_up_all(self) -> None:
        """Send every group to sleep with no turn, as is right while no node is usable."""
        for turn in sorted(self._awake):
            group = self.groups[turn]
            assert group.want
            line = self.line_up(group, group.want)
            self.doubted[line] = None
            if group.infeasible != line.infeasible:
                group.infeasible = line.infeasible
                self._ledger.save(group)
        self._awake.clear()
        self.agenda.clear()

    def conclude(self, line: Line, witness: tuple[Node | None, ...]) -> bool:
        """Record a line's witness; with none it is infeasible. Returns whether that is a change."""
        self.doubted.pop(line, None)
        self._set_witness(line, witness)
        if line.infeasible != bool(witness):
            return False
        line.infeasible = not witness
        self._refile(line)
        return True

    def heads(self, start: float, count: int) -> list[int]:
        """The turns of the first few feasible lines from a turn onwards."""
        lanes = (*self._feasible.lanes.values(), *self._overdue.lanes.values())
        return nsmallest(count, {turn for lane in lanes for turn in lane.turns(start, count)})

    def _resume(self, scan: Scan) -> None:
        # The negative serial puts a scan before a group of the same turn, which it might wake.
        heappush(self.agenda, (scan.position, -1 - next(self._serials), scan))

    def _leave(self, line: Line, turn: int) -> None:
        at = bisect_left(line.turns, turn)
        del line.turns[at]
        if at == 0:
            self._refile(line)
        if not line.turns:
            del self._lines[line.key]
            self._set_witness(line, ())
            self.doubted.pop(line, None)
            self._ledger.clock.cancel(line)
        elif at == 0:
            self.wake(line.turns[0])

    def _refile(self, line: Line) -> None:
        """Index the line under its present head."""
        if line.filed:
            index, turn, needs, homes = line.filed
            line.filed = None
            for need in needs:
                index.delete(turn, need)
            _unlist(self._residents, homes, line)
        if line.turns:
            turn = line.turns[0]
            group = self.groups[turn]
            index = self._overdue if group in self.overdue else self._feasible
            index = self._infeasible if line.infeasible else index
            homes = _homes(group)
            needs = tuple(dict.fromkeys(self._needs(group, index, homes)))
            line.filed = (index, turn, needs, homes)
            for need in needs:
                index.insert(turn, need)
            for node in homes:
                self._residents.setdefault(node, {})[line] = None

    def _needs(self, group: Group, index: Index, homes: Sequence[Node]) -> Iterator[Need]:
        assert group.want
        if index is self._infeasible:
            for option in group.requirements.options:
                yield from scarcest(needs_of(option, option.bundles), self._supply_when_empty)
            return
        # What is short on free capacity need not be what is short once others have left.
        alone = not homes and not eviction.is_possible(self._ledger, group.want.turn)
        for shape in shapes_of(group):
            slots = zip_longest(shape.option.bundles, shape.fixed)
            missing = [bundle for bundle, slot in slots if slot is None]
            needs = needs_of(shape.option, missing, homes if shape.own else ())
            yield from scarcest(needs, self._ledger.cluster.supply) if alone else needs

    def _set_witness(self, line: Line, witness: tuple[Node | None, ...]) -> None:
        _unlist(self._witnessed, line.witness, line)
        line.witness = witness
        for node in witness:
            self._witnessed.setdefault(node, {})[line] = None

    def _free_room(self, node: Node, turn: float, names: tuple[str, ...]) -> dict[str, int] | None:
        if not node.usable or self._holds.keeps(node, turn, names):
            return None
        return self._ledger.cluster.room(node.id)

    def _room_after_eviction(
        self, node: Node, turn: float, names: tuple[str, ...], overdue: bool = False
    ) -> Mapping[str, int] | None:
        if not (overdue or eviction.is_possible(self._ledger, turn)):
            return None
        if not node.usable or self._holds.keeps(node, turn, names):
            return None

        def leaves(other: Group) -> bool:
            is_rival = overdue and other in self.overdue and turn < other.rank
            return is_rival or eviction.may_evict(turn, other)

        return eviction.room_after(self._ledger.cluster, node, leaves)


def _key(group: Group, want: Want) -> Hashable:
    if want.kind is Kind.NEW and not want.claimed:
        return group.policy.priority, group.requirements.options, want.allowed
    return group


def _homes(group: Group) -> tuple[Node, ...]:
    """The nodes on which a group holds or has claimed something."""
    held = group.placement.shares if group.placement else ()
    return tuple(dict.fromkeys([*held, *(group.claim.nodes if group.claim else ())]))


def _unlist(lists: _LinesByNode, nodes: tuple[Node | None, ...], line: Line) -> None:
    for node in nodes:
        del lists[node][line]
        if not lists[node]:
            del lists[node]
