"""The events and reads that the daemon calls."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from gcs.core import history
from gcs.core.demand import Demand
from gcs.core.dispatch import Dispatcher
from gcs.core.explain import Explainer
from gcs.core.group import LAST_OF_PRIORITY, Group, NewGroup
from gcs.core.ledger import Decisions, Ledger, holding_of
from gcs.core.lifecycle import Lifecycle
from gcs.core.moves import Moves
from gcs.core.node import Node
from gcs.core.queue import Queue
from gcs.core.reports import Reports
from gcs.core.restore import restore
from gcs.core.settings import Settings
from gcs.core.starvation import Holds
from gcs.core.survey import Survey
from gcs.core.wants import want_of
from gcs_common.model.errors import AlreadyExists, FailedPrecondition, NotFound, quote
from gcs_common.model.requirements import Requirements
from gcs_protos.v1 import node_pb2
from gcs_protos.v1.explanation_pb2 import Explanation
from gcs_protos.v1.history_pb2 import GroupEvent


class Scheduler:
    """Call `advance`, then any events, then `step`. An event that raises has changed nothing.

    `groups` and `nodes` are the stored records of the live ones, in sequence order.
    """

    def __init__(
        self,
        settings: Settings,
        now: float,
        groups: Iterable[bytes] = (),
        nodes: Iterable[bytes] = (),
    ) -> None:
        self._ledger = ledger = Ledger(settings, now)
        self._moves = Moves(ledger)
        self._holds = Holds(ledger)
        self._queue = Queue(ledger, self._holds)
        self._lifecycle = Lifecycle(ledger, self._moves, self._queue)
        self._dispatcher = Dispatcher(
            ledger, self._lifecycle, self._moves, self._queue, self._holds
        )
        self._demand = Demand(ledger)
        self.reports = Reports(ledger)
        self.survey = Survey(ledger)
        self._stalled = False

        restore(ledger, self._moves, groups, nodes)
        self._names = {(g.namespace, g.name): g for g in ledger.groups.values() if g.name}
        while ledger.stale:
            self._lifecycle.review(ledger.stale.popleft())
        self._queue.line_up_all()
        if ledger.nodes:
            ledger.returning.update(ledger.nodes.values())
            self._expect_nodes()

    # The clock

    def advance(self, now: float) -> None:
        """Set the time. Timers that are due fire in the next step, after the events before it."""
        self._ledger.clock.now = max(now, self._ledger.clock.now)

    @property
    def wake_at(self) -> float | None:
        """When to call `advance` and `step` even if there is no event."""
        return self._ledger.clock.earliest()

    def excuse_stall(self) -> None:
        """The daemon was frozen: outstanding confirmations get their full time again."""
        self._stalled = True

    def step(self) -> Decisions:
        """Do one bounded slice of scheduling, and hand over all that has changed."""
        ledger = self._ledger
        if self._stalled:
            self._stalled = False
            self._lifecycle.excused_until = ledger.clock.now + ledger.settings.assignment_timeout
            if ledger.returning:
                self._expect_nodes()
        return ledger.decisions(self._dispatcher.run())

    # Events about groups

    def create(self, new: Sequence[NewGroup]) -> list[Group]:
        """Add all of the groups, or none if a name is taken."""
        ledger = self._ledger
        groups = [Group(request, ledger.clock.now) for request in new]
        names: dict[tuple[str, str], Group] = {}
        for group in groups:
            key = (group.namespace, group.name)
            if group.name and (key in self._names or names.setdefault(key, group) is not group):
                raise AlreadyExists(
                    f"name: {quote(group.name)} is taken in the namespace {quote(group.namespace)}"
                )
        self._names.update(names)
        for group in groups:
            ledger.groups[group.id] = group
            ledger.cluster.observe(group.requirements.options[0])
            ledger.save(group)
            ledger.revisit(group)
        self._dispatcher.unanswered.extend(groups)
        return groups

    def remove(self, group_id: str, cause: str) -> None:
        """Free a group's bundles at once, and forget it. An unknown id is ignored."""
        if group := self._ledger.groups.pop(group_id, None):
            if group.name:
                del self._names[group.namespace, group.name]
            group.removal_cause = cause
            history.note(group, self._ledger.clock.now, GroupEvent.REMOVED)
            self._ledger.release(group)
            self._update(group)

    def pause(self, group_id: str, by: str = "") -> None:
        """Give a group's work notice, then free its bundles and keep its request."""
        group = self._group(group_id)
        if not group.pause_requested:
            group.pause_requested = True
            history.note(group, self._ledger.clock.now, GroupEvent.PAUSED, by and f"by {by}")
            self._update(group)

    def resume(self, group_id: str, by: str = "") -> None:
        """Undo a pause. A group that has given up its bundles starts again as if it were new."""
        group = self._group(group_id)
        if group.pause_requested:
            group.pause_requested = False
            history.note(group, self._ledger.clock.now, GroupEvent.RESUMED, by and f"by {by}")
            if group.placement is None:
                group.answered = group.displaced = False
                self._dispatcher.unanswered.append(group)
                group.waiting_since = group.patient_since = self._ledger.clock.now
            self._update(group)

    def report(self, report: node_pb2.HoldingReport) -> None:
        """Take a node's confirmation, refusal or word that work has stopped."""
        group = self._ledger.groups.get(report.placement_group_id)
        node = self._ledger.nodes.get(report.node_id)
        if group and node:
            self._lifecycle.report(group, node, report)

    # Events about nodes

    def add_node(self, node: node_pb2.Node) -> None:
        """Add a reachable, empty node."""
        if node.node_id in self._ledger.nodes:
            raise AlreadyExists(f"node_id: {quote(node.node_id)} is taken")
        record = node_pb2.Node()
        record.CopyFrom(node)
        added = Node(record, self._ledger.clock.now, reachable=True)
        self._ledger.add_node(added)
        self._ledger.save_node(added)
        self._queue.node_joined(added)

    def node_died(self, node_id: str, cause: str) -> None:
        """Take the loss of a node and all that it held. An unknown id is ignored."""
        if node := self._ledger.nodes.get(node_id):
            self._ledger.remove_node(node, cause)
            self._moves.cancel_on(node)
            self._queue.node_died(node)
            self._stop_expecting(node)

    def set_reachable(self, node_id: str, reachable: bool) -> None:
        """An unreachable node keeps its bundles, and takes no new ones."""
        node = self._ledger.nodes.get(node_id)
        if node and node.reachable != reachable:
            node.reachable = reachable
            self._ledger.update_node(node)
            self._stop_expecting(node)
            if not reachable:
                self._moves.cancel_on(node)

    def withhold(self, node_id: str, amounts: Mapping[str, float]) -> None:
        """Replace what other work uses of a node. Agents repeat this, so it is not stored."""
        node = self._node(node_id)
        if dict(node.record.resources_withheld) != dict(amounts):
            node.record.resources_withheld.clear()
            node.record.resources_withheld.update(amounts)
            self._ledger.freed[node] = None

    def drain(self, node_id: str, seconds: float | None, only_if_idle: bool, by: str = "") -> None:
        """Stop new placements on a node, and have its groups leave within `seconds`."""
        node, now = self._node(node_id), self._ledger.clock.now
        if only_if_idle and (node.groups or node.claimants):
            raise FailedPrecondition(f"the node {quote(node_id)} holds or is promised a bundle")
        deadline = now + (self._ledger.settings.drain_timeout if seconds is None else seconds)
        if node.drained:
            # A second warning may bring the end closer, but cannot undo the first.
            deadline = min(deadline, node.record.drain_deadline)
        else:
            node.record.drain_time, node.record.drained_by = now, by
        node.record.drain_deadline = deadline
        self._moves.cancel_on(node)
        self._update_drain(node)

    def undrain(self, node_id: str) -> None:
        """Take a node back into use. Its groups stay, unless they have left already."""
        node = self._node(node_id)
        node.record.ClearField("drain_deadline")
        node.record.ClearField("drain_time")
        node.record.ClearField("drained_by")
        self._update_drain(node)

    # Reads

    @property
    def groups(self) -> Mapping[str, Group]:
        """The live groups, in order of creation."""
        return self._ledger.groups

    def named(self, namespace: str, name: str) -> Group | None:
        """The live group with a name."""
        return self._names.get((namespace, name))

    @property
    def node_ids(self) -> Collection[str]:
        """The live nodes, in order of registration."""
        return self._ledger.nodes.keys()

    def node_record(self, node_id: str) -> node_pb2.Node:
        """A live node, with what is free on it."""
        return self._ledger.describe(self._node(node_id))

    def holdings(self, node_id: str) -> list[node_pb2.Holding]:
        """All that a live node should hold now."""
        node = self._node(node_id)
        return [holding_of(group, node) for group in node.groups]

    @property
    def unstored_changes(self) -> int:
        """Grows when demand or a node's usability changes, which may be in no `Decisions`."""
        return self._ledger.unstored_changes

    def demand(self, now: float) -> list[bytes]:
        """A serialized `GangResourceRequest` for each waiting group, in rank order."""
        return self._demand.encode(map(self._queue.groups.__getitem__, self._queue.turns), now)

    def explain(self, group_id: str, now: float) -> Explanation:
        """Where a live group stands."""
        return self._explainer(self._group(group_id), now).explain()

    def plan(self, requirements: Requirements, namespace: str, now: float) -> Explanation:
        """Where a group would stand if it were created now."""
        new = NewGroup("", LAST_OF_PRIORITY - 1, "", namespace, "", requirements)
        group = Group(new, self._ledger.clock.now)
        group.want = want_of(self._ledger, group)
        return self._explainer(group, self._ledger.clock.now).plan()

    def _explainer(self, group: Group, now: float) -> Explainer:
        trials = self._dispatcher.trials
        return Explainer(self._ledger, self._queue, self._holds, trials, group, now)

    def _group(self, group_id: str) -> Group:
        if group := self._ledger.groups.get(group_id):
            return group
        raise NotFound(f"no live group has the id {quote(group_id)}")

    def _node(self, node_id: str) -> Node:
        if node := self._ledger.nodes.get(node_id):
            return node
        raise NotFound(f"no live node has the id {quote(node_id)}")

    def _update(self, group: Group) -> None:
        """Review at once, so that the reply shows the effect even if many reviews are due."""
        self._ledger.save(group)
        self._lifecycle.review(group)

    def _update_drain(self, node: Node) -> None:
        self._ledger.update_node(node)
        self._ledger.save_node(node)
        for group in node.groups:
            self._ledger.revisit(group)

    def _expect_nodes(self) -> None:
        """A slow load counts as a stall, so it does not use up the time that nodes have."""
        clock, window = self._ledger.clock, self._ledger.settings.reattach_window
        clock.set(self, clock.now + window, Scheduler._stop_expecting_nodes)

    def _stop_expecting(self, node: Node) -> None:
        if node in self._ledger.returning:
            self._ledger.returning.remove(node)
            if not self._ledger.returning:
                self._stop_expecting_nodes()

    def _stop_expecting_nodes(self) -> None:
        ledger = self._ledger
        ledger.clock.cancel(self)
        ledger.returning.clear()
        ledger.freed.update(dict.fromkeys(ledger.nodes.values()))
