"""The events and reads that the daemon calls. Only values and messages cross this boundary."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gcs.core.cycle import Cycle
from gcs.core.lifecycle import admission, sickness
from gcs.core.lifecycle.admission import Batch
from gcs.core.lifecycle.reports import AutoscalerReports
from gcs.core.lifecycle.restore import restore
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.policy.teams import TeamPolicy
from gcs.core.queue.requests import request_of
from gcs.core.settings import SchedulerSettings
from gcs.core.slicing import Sliced, run_to_end
from gcs.core.state import node_transitions, quota_transitions, records, transitions
from gcs.core.state.cluster import Changes, ClusterState
from gcs.core.state.events import Created, GroupChange, NodeEvent
from gcs.core.state.group import Group, GroupStatus
from gcs.core.state.node import NodeInfo
from gcs.core.state.spec import GroupSpec, Phase
from gcs.core.views import history
from gcs.core.views.demand import DemandView
from gcs.core.views.explain import Explainer
from gcs.core.views.nodes import NodeView
from gcs.core.views.quota import team_statuses
from gcs.core.views.statistics import Statistics, take_statistics
from gcs_common.model.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    quote,
)
from gcs_common.model.labels import NOT_ADMINS_ONLY
from gcs_common.model.nodes import check_gpu_count, gpu_count
from gcs_common.model.quotas import TeamQuota
from gcs_common.model.requirements import Requirements, is_movable
from gcs_protos.v1.explanation_pb2 import Explanation
from gcs_protos.v1.node_pb2 import Holding, HoldingReport, Node, NodeStatus
from gcs_protos.v1.quota_pb2 import TeamStatus


class OwnerHolding(NamedTuple):
    """All that one owner's groups hold, in units, by the keys of a quota."""

    namespace: str
    owner: str | None
    """None stands for the part of all that the team holds which is within its guarantee."""
    held: dict[str, int]


class Decisions(NamedTuple):
    """All that has changed since the last step. Store the records, then send the assignments."""

    groups: list[GroupChange]
    nodes: list[Node]
    """The record of each node that joined, died, or was closed or opened to new bundles."""
    assignments: list[Holding]
    """In an order in which no node is ever asked to hold more than it has."""
    sync: bool
    """False if the only changes follow from confirmations, which nodes would repeat."""
    busy: bool
    """Whether more scheduling is due at once."""
    holdings: list[OwnerHolding]
    """What each owner holds whose groups gained or lost bundles; after a start, every owner."""
    node_events: list[NodeEvent]


class Scheduler:
    """Call `advance`, then any events, then `step`. An event that raises has changed nothing.

    `groups` and `nodes` are the stored records of the live ones, in sequence order. `recent_use`
    has the unit-seconds of each key that each team has used, halved for each `HALF_LIFE` since.
    """

    def __init__(
        self,
        settings: SchedulerSettings,
        now: float,
        groups: Iterable[bytes] = (),
        nodes: Iterable[bytes] = (),
        quotas: Iterable[TeamQuota] = (),
        recent_use: Mapping[str, Mapping[str, float]] = {},
        policy: Callable[[ClusterState], SchedulingPolicy] = TeamPolicy,
    ) -> None:
        self._state = state = ClusterState(settings, now)
        self._policy = policy(state)
        self._cycle = cycle = Cycle(state, self._policy)
        self._demand = DemandView(state)
        self.reports = AutoscalerReports(state)
        self.nodes = NodeView(state)
        self._stalled = False

        for namespace, used in recent_use.items():
            state.accounts.of(namespace, now).remember(used)
        quota_transitions.set_quotas(state, quotas, ())
        restore(state, groups, nodes)
        state.accounts.share_out(now)
        while state.dirty:
            cycle.reconciler.reconcile(next(iter(state.dirty)))
        # No node is usable yet, so every attempt would fail.
        cycle.queue.active.clear()
        for request in [request for request in cycle.queue if request.ready]:
            cycle.feasibility.recheck(waiting := cycle.queue.park(request))
            transitions.answer(state, request.group, waiting.infeasible)
        if state.nodes:
            state.returning.update(state.nodes.values())
            node_transitions.expect_return(state)

    # The clock

    def advance(self, now: float) -> None:
        """Set the time. Timers that are due fire in the next step, after the events before it."""
        self._state.clock.now = max(now, self._state.clock.now)

    @property
    def wake_at(self) -> float | None:
        """When to call `advance` and `step` even if there is no event."""
        return self._state.clock.earliest()

    def excuse_stall(self) -> None:
        """The daemon was frozen, or slow to load: nodes get their full time to answer again."""
        self._stalled = True

    def step(self) -> Decisions:
        """Do one bounded slice of scheduling, and hand over all that has changed."""
        state, now = self._state, self._state.clock.now
        if self._stalled:
            self._stalled = False
            self._cycle.reconciler.excused_until = now + state.settings.assignment_timeout
            if state.returning:
                node_transitions.expect_return(state)
        busy = self._cycle.run_round()
        changes, state.changes = state.changes, Changes()
        groups = []
        for group, events in changes.groups.items():
            if changes.batched.pop(group, None) is not None:
                events.insert(0, Created())
            if events:
                group.history = history.extend(group.history, group.spec, events, now)
            record = records.encode_group(group)
            groups.append(GroupChange(group.spec, group.status.phase, record, events))
        nodes = [records.node_record(state, node) for node in changes.nodes]
        teams, unrecorded = state.accounts.teams, state.accounts.unrecorded
        holdings = [
            OwnerHolding(n, o, dict(teams[n].held_by.get(o, ()))) for n, o in changes.owners
        ]
        holdings += [OwnerHolding(a.namespace, None, a.within_guarantee()) for a in unrecorded]
        unrecorded.clear()
        return Decisions(
            [*changes.batched.values(), *groups],
            nodes,
            changes.assignments,
            changes.must_sync,
            busy,
            holdings,
            changes.node_events,
        )

    # Events about groups. A change is reconciled at once, so that the reply shows its effect.

    def create(self, specs: Sequence[GroupSpec]) -> None:
        """Add all of the groups, or none if a name is taken or a team may not have one."""
        admission.create(self._state, specs)

    def prepare(self, specs: Iterable[GroupSpec], now: float) -> Sliced[Batch]:
        """Make ready more groups than `create` could add without holding up other callers."""
        return admission.prepare(self._state, specs, now)

    def create_batch(self, batch: Batch) -> None:
        """Like `create`, but later groups may pass these while they join the queue."""
        admission.create_batch(self._state, batch)

    def remove(self, group_id: str, cause: str, by: str = "") -> None:
        """Free a group's bundles at once, and forget it. An unknown id is ignored."""
        if group := self._state.groups.get(group_id):
            transitions.remove(self._state, group, cause, by)
            self._cycle.reconciler.reconcile(group)

    def pause(self, group_id: str, by: str = "") -> None:
        """Give a group's work notice, then free its bundles and keep its request."""
        if not (group := self._group(group_id)).status.pause_requested:
            transitions.pause(self._state, group, by)
            self._cycle.reconciler.reconcile(group)

    def resume(self, group_id: str, by: str = "") -> None:
        """Undo a pause. A group that has given up its bundles starts again as if it were new."""
        if (group := self._group(group_id)).status.pause_requested:
            transitions.resume(self._state, group, by)
            self._cycle.reconciler.reconcile(group)

    def work_failed(self, group_id: str, node_id: str) -> None:
        """Learn that the job which owns a group failed on a node, and is to be started again."""
        group, node = self._state.groups.get(group_id), self._state.nodes.get(node_id)
        if group and node and node in group.nodes:
            sickness.work_failed(self._state, group, node)
            self._cycle.reconciler.reconcile(group)

    def work_failed_for_good(self, group_id: str, node_id: str) -> None:
        """Learn that the job which owns a group failed on a node, and has no restart left."""
        group, node = self._state.groups.get(group_id), self._state.nodes.get(node_id)
        if group and node and node in group.nodes:
            sickness.work_failed_for_good(self._state, group, node)

    def work_succeeded(self, group_id: str, node_ids: Iterable[str]) -> None:
        """Learn that a job succeeded on some nodes of a group."""
        state, group = self._state, self._state.groups.get(group_id)
        if group and group.status.placement and (state.accusers or state.sick or state.streaks):
            nodes = dict.fromkeys(filter(None, map(state.nodes.get, node_ids)))
            sickness.work_succeeded(state, group, nodes)

    def set_quotas(self, quotas: Iterable[TeamQuota], removed: Iterable[str] = ()) -> None:
        """Replace the quotas of some teams, and remove those of others. This evicts nobody."""
        quota_transitions.set_quotas(self._state, quotas, removed)

    # Events about nodes

    def report(self, report: HoldingReport) -> None:
        """Take a node's confirmation, refusal or word that work has stopped."""
        group = self._state.groups.get(report.placement_group_id)
        node = self._state.nodes.get(report.node_id)
        if group and node:
            self._cycle.reconciler.report(group, node, report)

    def add_node(self, node: Node) -> None:
        """Add a reachable, empty node."""
        if node.node_id in self._state.nodes:
            raise AlreadyExists(f"node_id: {quote(node.node_id)} is taken")
        record = Node()
        record.CopyFrom(node)
        self._cycle.feasibility.node_joined(node_transitions.add(self._state, record))

    def node_died(self, node_id: str, cause: str) -> None:
        """Take the loss of a node and all that it held. An unknown id is ignored."""
        if node := self._state.nodes.get(node_id):
            node_transitions.mark_dead(self._state, node, cause)
            self._cycle.feasibility.node_died(node)

    def node_thawed(self, node_id: str, seconds: float) -> None:
        """Take a node's word that its work was frozen for so long."""
        for group in self._state.residents[node := self._node(node_id)]:
            transitions.note_thaw(self._state, group, node, seconds)

    def set_reachable(self, node_id: str, reachable: bool) -> None:
        """An unreachable node keeps its bundles, and takes no new ones."""
        node = self._state.nodes.get(node_id)
        if node and node.reachable != reachable:
            node_transitions.set_reachable(self._state, node, reachable)

    def set_external_usage(self, node_id: str, amounts: Mapping[str, float]) -> None:
        """Replace what work that is unknown to the scheduler uses of a node."""
        node_transitions.set_external_usage(self._state, self._node(node_id), amounts)

    def set_status(self, node_id: str, status: NodeStatus) -> bool:
        """Take what a node's agent has found out about it. Say whether a GPU was withdrawn."""
        node = self._node(node_id)
        check_gpu_count(node.record, status, "status")
        node_transitions.set_health(self._state, node, status.health_failure)
        del node.record.gpus[:]
        node.record.gpus.extend(status.gpus)
        withdrawn = node.record.withdrawn_gpus
        faults = {
            i: gpu.fault for i, gpu in enumerate(status.gpus) if gpu.fault and i not in withdrawn
        }
        for device, fault in faults.items():
            self._cycle.reconciler.take_gpu_loss(node, device, fault)
            self._cycle.feasibility.node_died(node)
        return bool(faults)

    def enable_gpu(self, node_id: str, device: int, by: str = "") -> None:
        """Take a withdrawn GPU back into use, unless it still has a fault."""
        record = (node := self._node(node_id)).record
        if device >= (count := gpu_count(record)):
            raise InvalidArgument(f"gpu: is {device}, and the node has {count}, numbered from 0")
        if device < len(record.gpus) and (fault := record.gpus[device].fault):
            raise FailedPrecondition(f"GPU {device} still has a fault: {fault}")
        if device in record.withdrawn_gpus:
            node_transitions.set_withdrawn(self._state, node, device, "", by)
            self._cycle.feasibility.node_joined(node)

    def enable_node(self, node_id: str) -> None:
        """Forget the failures for which a node is avoided, or may come to be."""
        sickness.enable(self._state, self._node(node_id))

    def drain(
        self,
        node_id: str,
        seconds: float | None,
        only_if_idle: bool,
        by: str = "",
        only_if_movable: bool = False,
    ) -> None:
        """Stop new placements on a node, and have its groups leave within `seconds`."""
        state, node = self._state, self._node(node_id)
        groups = [*state.residents[node], *state.reservations.groups_on(node)]
        if only_if_idle and groups:
            raise FailedPrecondition(f"the node {quote(node_id)} holds or is promised a bundle")
        if only_if_movable and not all(is_movable(group.policy) for group in groups):
            raise FailedPrecondition(f"the node {quote(node_id)} has a group that may not be moved")
        seconds = state.settings.drain_timeout if seconds is None else seconds
        node_transitions.drain(state, node, state.clock.now + seconds, by)

    def undrain(self, node_id: str, by: str = "") -> None:
        """Take a node back into use. Its groups stay, unless they have left already."""
        node_transitions.undrain(self._state, self._node(node_id), by)

    def cordon(self, node_id: str, by: str = "") -> None:
        """Stop new placements on a node, and leave its groups in peace."""
        if not (node := self._node(node_id)).record.cordoned:
            node_transitions.cordon(self._state, node, by)

    def uncordon(self, node_id: str, by: str = "") -> None:
        """Undo `cordon`. A drain is not undone."""
        if (node := self._node(node_id)).record.cordoned:
            node_transitions.uncordon(self._state, node, by)

    # Reads

    def specs(self) -> Iterator[GroupSpec]:
        """What each live group asked for, in order of creation."""
        return (group.spec for group in self._state.groups.values())

    def spec(self, group_id: str) -> GroupSpec | None:
        """What a live group asked for."""
        return group.spec if (group := self._state.groups.get(group_id)) else None

    def named(self, namespace: str, name: str) -> GroupSpec | None:
        """What the live group with a name asked for."""
        return group.spec if (group := self._state.names.get((namespace, name))) else None

    def phase(self, group_id: str) -> Phase:
        """Where a group is in its life. One that is unknown counts as REMOVED."""
        return group.status.phase if (group := self._state.groups.get(group_id)) else Phase.REMOVED

    def is_answered(self, group_id: str) -> bool:
        """Whether a group has had its first answer since it was created or resumed."""
        return (group := self._state.groups.get(group_id)) is None or group.cache.answered

    def is_waiting(self, group_id: str) -> bool:
        """Whether a group asks for bundles."""
        return bool((group := self._state.groups.get(group_id)) and group.cache.request)

    @property
    def node_ids(self) -> Collection[str]:
        """The live nodes, in order of registration."""
        return self._state.nodes.keys()

    def is_closed_to_users(self, group_id: str) -> bool:
        """Whether a group could get a node that is for admins only, were one to join.

        Format 1 did not record who made a group, so one with no owner may well be a user's.
        """
        spec = self.spec(group_id)
        if spec is None or not (spec.owner or self._state.admins_only):
            return False
        return any(NOT_ADMINS_ONLY not in b.selector for o in spec.options for b in o.bundles)

    def node_record(self, node_id: str) -> Node:
        """A live node, with what is free on it."""
        return records.node_record(self._state, self._node(node_id))

    def assignments(self, node_id: str) -> list[Holding]:
        """All that a live node should hold now."""
        node = self._node(node_id)
        return [records.assignment(group, node) for group in self._state.residents[node]]

    @property
    def unstored_changes(self) -> int:
        """Grows when demand or a node's usability changes, which may be in no `Decisions`."""
        return self._state.unstored_changes

    def demand(self, now: float) -> list[bytes]:
        """A serialized `GangResourceRequest` for each waiting group, in queue order."""
        return self._demand.encode(self._cycle.queue, now)

    def teams(self) -> list[TeamStatus]:
        """Where each team that has a quota or a group stands."""
        return team_statuses(self._state, self._cycle.queue.unordered())

    def check_policy(self, requirements: Requirements, namespace: str) -> None:
        """Refuse a priority or a time limit that a team's quota does not allow."""
        quota_transitions.check_policy(self._state, namespace, requirements)

    def statistics(self, now: float) -> Sliced[Statistics]:
        """Count the groups and nodes."""
        return take_statistics(self._state, now)

    def explain(self, group_id: str, now: float) -> Explanation:
        """Where a live group stands."""
        return run_to_end(self._explainer(self._group(group_id), now).explain())

    def plan(
        self, requirements: Requirements, namespace: str, owner: str = "", by_user: bool = False
    ) -> Sliced[Explanation]:
        """Where a group would stand if it were created now. Events and steps may come between."""
        now = self._state.clock.now
        self.check_policy(requirements, namespace)
        requirements = quota_transitions.with_time_limit(self._state, namespace, requirements)
        spec = GroupSpec("", sys.maxsize, "", namespace, "", requirements, owner, by_user=by_user)
        group = Group(spec, GroupStatus(now, now, now))
        group.cache.request = request_of(self._state, self._policy, group)
        return (yield from self._explainer(group, now).plan())

    def _explainer(self, group: Group, now: float) -> Explainer:
        return Explainer(self._state, self._policy, self._cycle.queue, group, now)

    def _group(self, group_id: str) -> Group:
        if group := self._state.groups.get(group_id):
            return group
        raise NotFound(f"no live group has the id {quote(group_id)}")

    def _node(self, node_id: str) -> NodeInfo:
        if node := self._state.nodes.get(node_id):
            return node
        raise NotFound(f"no live node has the id {quote(node_id)}")
