"""One group's turn: its options in order on free capacity, and only then at the cost of others."""

from collections.abc import Iterable
from functools import partial

from gcs.core import eviction
from gcs.core.group import Group, Proposal
from gcs.core.intent import intended
from gcs.core.ledger import Ledger
from gcs.core.node import Node
from gcs.core.placement import Found, NoFit, Undecided, search
from gcs.core.shapes import Shape, shapes_of, whole
from gcs.core.starvation import Holds
from gcs.core.tasks import Task
from gcs.core.wants import Kind, Want
from gcs_common.model.requirements import Option

_SEARCHES_PER_SLICE = 32
_DIAGNOSED_NODES_PER_SLICE = 40_000


class Trials:
    """Proposes placements and changes nothing. Each method yields between slices of work."""

    def __init__(self, ledger: Ledger, holds: Holds, overdue: Iterable[Group]) -> None:
        self._ledger, self._holds, self._overdue = ledger, holds, overdue

    def propose(self, group: Group, want: Want, budget: int) -> Task[Proposal | NoFit | Undecided]:
        """Find the first placement that the group can have."""
        ledger = self._ledger
        if want.kind is Kind.REPAIR and not _survivors_are_reachable(group):
            return NoFit()
        shapes = shapes_of(group)
        if ledger.returning:
            del shapes[1:]
        proposal, undecided = None, []
        for number, shape in enumerate(shapes, 1):
            restricted = self._holds.restrict(want.turn, shape)
            planned = intended(ledger, group, restricted) if group.outlook.remarks else None
            outcome = planned or (yield from restricted.search(ledger.cluster, (), budget))
            if isinstance(outcome, Found):
                proposal = shape.propose(outcome)
                break
            if isinstance(outcome, Undecided):
                undecided.append(shape.option_index)
            if number % _SEARCHES_PER_SLICE == 0:
                yield
        proposal = proposal or (yield from self.displace(group, want, shapes))
        if proposal is None:
            return Undecided() if undecided else NoFit()
        if proposal.option_index == 0:
            return proposal
        reasons = yield from self._passed_over(group, want, proposal.option_index, undecided)
        return proposal._replace(passed_over=reasons)

    def renew(
        self, group: Group, want: Want, spoiled: Proposal, budget: int
    ) -> Task[Proposal | None]:
        """Find the like of a placement that can no longer be had: its option, at no higher cost."""
        if want.kind is Kind.REPAIR and not _survivors_are_reachable(group):
            return None
        like = spoiled.option_index, group.stays_in_place(spoiled)
        (shape,) = (s for s in shapes_of(group) if (s.option_index, any(s.fixed)) == like)
        restricted = self._holds.restrict(want.turn, shape)
        outcome = yield from restricted.search(self._ledger.cluster, (), budget)
        proposal = shape.propose(outcome) if isinstance(outcome, Found) else None
        if proposal is None and spoiled.victims:
            proposal = yield from self.displace(group, want, [shape])
        return proposal and proposal._replace(passed_over=spoiled.passed_over)

    def displace(self, group: Group, want: Want, shapes: list[Shape]) -> Task[Proposal | None]:
        """Find the first shape that would fit if others, who may be made to, left."""
        ledger = self._ledger
        if want.claimed or want.kind is Kind.UPGRADE or ledger.returning:
            return None
        rivals = (
            [other for other in self._overdue if other.rank > group.rank] if want.overdue else []
        )
        rivals.sort(key=lambda rival: -rival.rank)
        is_rival, is_evictable = set(rivals).__contains__, partial(eviction.may_evict, want.turn)
        for shape in shapes if rivals else ():
            if proposal := (yield from self._displace(group, shape, rivals, is_rival)):
                return proposal
        for shape in shapes if eviction.is_possible(ledger, want.turn) else ():
            candidates = eviction.preemptible(ledger, want.turn)
            if proposal := (yield from self._displace(group, shape, candidates, is_evictable)):
                return proposal
        return None

    def witness(self, options: Iterable[Option]) -> Task[tuple[Node | None, ...]]:
        """Nodes that would hold an option if they were empty, `(None,)` if undecided, or none."""
        witness: tuple[Node | None, ...] = ()
        for number, option in enumerate(options, 1):
            outcome = yield from search(self._ledger.cluster, option, empty=True)
            if isinstance(outcome, Found):
                nodes = [self._ledger.nodes.get(slot.node_id) for slot in outcome.slots]
                return tuple(dict.fromkeys(nodes))
            if isinstance(outcome, Undecided):
                witness = (None,)
            if number % _SEARCHES_PER_SLICE == 0:
                yield
        return witness

    def _displace(
        self, group: Group, shape: Shape, candidates: Iterable[Group], is_candidate: eviction.Leaves
    ) -> Task[Proposal | None]:
        cluster = self._ledger.cluster
        at_best = yield from search(cluster, shape.option, fixed=shape.fixed, empty=True)
        if isinstance(at_best, NoFit):
            return None
        restricted = self._holds.restrict(group.rank, shape)
        return (yield from eviction.displace(cluster, group, restricted, candidates, is_candidate))

    def _passed_over(
        self, group: Group, want: Want, taken: int, undecided: list[int]
    ) -> Task[tuple[str, ...]]:
        reasons = []
        per_slice = max(2, _DIAGNOSED_NODES_PER_SLICE // (1000 + len(self._ledger.nodes)))
        for index, shape in enumerate(whole(group, range(taken))):
            if index not in want.allowed:
                reasons.append("its fallback_after had not passed")
            elif index in undecided:
                reasons.append("the search ran out of steps")
            else:
                restricted = self._holds.restrict(want.turn, shape)
                reasons.append(restricted.diagnose(self._ledger.cluster).nearest_miss)
            if (index + 1) % per_slice == 0:
                yield
        return tuple(reasons)


def _survivors_are_reachable(group: Group) -> bool:
    """A survivor that is cut off may be dead as well, and then the loss is whole."""
    return group.placement is not None and all(node.reachable for node in group.placement.shares)
