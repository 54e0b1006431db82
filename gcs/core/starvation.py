"""Holds nodes for a waiting group that keeps being overtaken.

A group is starving if it would fit but for groups of lower rank that were placed while it waited.
One that is kept out by anything else gains nothing from a hold, and so blocks nobody.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from gcs.core.eviction import displace
from gcs.core.group import Group
from gcs.core.ledger import Ledger
from gcs.core.node import Node
from gcs.core.shapes import Shape, shapes_of
from gcs.core.tasks import Task, while_unchanged
from gcs.core.wants import Kind
from gcs_common.model.requirements import Option

_HOLDS = 16
_OVERTAKERS = 20_000


@dataclass
class Hold:
    """Nodes on which groups of lower rank get none of some resources."""

    epoch: int
    node_ids: frozenset[str]
    names: frozenset[str]
    blockers: list[Group]
    """The overtakers that have yet to leave."""
    progress_time: float


class Holds:
    """The present holds. They are not stored: after a restart they form again."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.held: dict[Group, Hold] = {}
        self.unfinished = False
        """Whether another review is needed even if nobody is overtaken again."""
        self._given_up: dict[Group, float] = {}

    def keeps(self, node: Node, turn: float, names: Iterable[str]) -> bool:
        """Whether a node is closed to a group with this turn that needs these resources."""
        return bool(self.held) and any(node.id in h.node_ids for h in self._before(turn, names))

    def holders(self, turn: int, option: Option) -> list[Group]:
        """The groups whose holds close nodes to this turn and option."""
        holds = self._before(turn, _names(option))
        return [group for group, hold in self.held.items() if hold in holds]

    def restrict(self, turn: int, shape: Shape) -> Shape:
        """Keep a shape off the nodes that are held for groups of higher rank."""
        if not self.held:
            return shape
        holds = self._before(turn, _names(shape.option))
        return shape._replace(excluded=frozenset().union(*[hold.node_ids for hold in holds]))

    def drop_served(self) -> bool:
        """End the holds of groups that no longer wait as they did, and say if there were any."""
        served = [g for g, hold in self.held.items() if g.epoch != hold.epoch or not _may_hold(g)]
        for group in served:
            self._drop(group)
        return bool(served)

    def review(self, waiting: Iterable[Group]) -> Task[None]:
        """Drop the holds that lead nowhere, and make new ones."""
        self._check_progress()
        too_early = False
        for group in waiting:
            if group in self.held or not _may_hold(group) or len(self.held) >= _HOLDS:
                continue
            since = max(group.waiting_since, self._given_up.get(group, 0))
            if self._ledger.clock.now < since + self._ledger.settings.starvation_after:
                too_early = True
            elif any(self._overtakers(group, max(since, group.cleared_time))):
                group.cleared_time = self._ledger.clock.now
                yield from while_unchanged(group, group.want, self._hold(group, since))
                yield
        self.unfinished = too_early or bool(self.held)

    def _before(self, turn: float, names: Iterable[str]) -> list[Hold]:
        holds = self.held.items()
        return [hold for g, hold in holds if g.rank < turn and not hold.names.isdisjoint(names)]

    def _overtakers(self, group: Group, since: float) -> Iterator[Group]:
        """Latest first: in a stream of short groups, the old ones are those that will not leave."""
        for other in islice(reversed(self._ledger.placed), _OVERTAKERS):
            if not other.placement or other.placement.time < since:
                return
            if other.rank > group.rank:
                yield other

    def _hold(self, group: Group, since: float) -> Task[None]:
        cluster, overtakers = self._ledger.cluster, dict.fromkeys(self._overtakers(group, since))
        for shape in shapes_of(group):
            restricted = self.restrict(group.rank, shape)
            search = displace(cluster, group, restricted, overtakers, overtakers.__contains__)
            if (proposal := (yield from search)) and proposal.victims:
                group.cleared_time = 0
                node_ids = frozenset(slot.node_id for slot in proposal.slots.values())
                names, blockers = _names(shape.option), list(proposal.victims)
                self.held[group] = Hold(
                    group.epoch, node_ids, names, blockers, self._ledger.clock.now
                )
                return

    def _check_progress(self) -> None:
        ledger, now = self._ledger, self._ledger.clock.now
        self._given_up = {group: time for group, time in self._given_up.items() if group.want}
        for group, hold in list(self.held.items()):
            blockers = [other for other in hold.blockers if _is_on(other, hold.node_ids)]
            if len(blockers) < len(hold.blockers):
                hold.blockers, hold.progress_time = blockers, now
            nodes = map(ledger.nodes.get, hold.node_ids)
            if not blockers or not all(node and node.usable for node in nodes):
                self._drop(group)
            elif now >= hold.progress_time + ledger.settings.hold_timeout:
                self._drop(group)
                self._given_up[group] = now

    def _drop(self, group: Group) -> None:
        for node_id in sorted(self.held.pop(group).node_ids):
            if node := self._ledger.nodes.get(node_id):
                self._ledger.freed[node] = None


def _may_hold(group: Group) -> bool:
    want = group.want
    return want is not None and want.kind is not Kind.UPGRADE and not want.claimed


def _is_on(group: Group, node_ids: Collection[str]) -> bool:
    return any(slot.node_id in node_ids for _, slot in group.held())


def _names(option: Option) -> frozenset[str]:
    return frozenset(name for bundle in set(option.bundles) for name, _ in bundle.resources)
