"""Brings one group up to date with what has happened to it and to its nodes."""

import math

from gcs.core.lifecycle import moves, sickness
from gcs.core.policy.interface import SchedulingPolicy
from gcs.core.queue.queue import SchedulingQueue
from gcs.core.queue.requests import next_changes, request_of
from gcs.core.queue.reserver import Reserver
from gcs.core.state import node_transitions, transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.events import Fault
from gcs.core.state.group import Group
from gcs.core.state.node import NodeInfo
from gcs.core.state.spec import Phase
from gcs_protos.v1.node_pb2 import HoldingReport


class Reconciler:
    """Confirmation, loss and timeouts. Events only change facts; `reconcile` draws conclusions."""

    def __init__(
        self,
        state: ClusterState,
        policy: SchedulingPolicy,
        queue: SchedulingQueue,
        reserver: Reserver,
    ) -> None:
        self._state, self._policy, self._queue, self._reserver = state, policy, queue, reserver
        self.excused_until = 0.0
        """No assignment times out before this, because the daemon itself was not listening."""

    def reconcile(self, group: Group) -> None:
        """Settle a group's losses and moves, queue what it asks for, and set its timer."""
        state, status, cache = self._state, group.status, group.cache
        if group.policy.time_limit:
            self._expire(group)
        if cache.lost_node:
            self._take_loss(group)
        if cache.unconfirmed and state.clock.now >= self._confirm_by(group):
            self._undo(group, Fault.TIMED_OUT, list(cache.unconfirmed))
        if status.failures:
            sickness.reconcile(state, group)
        state.dirty.pop(group, None)
        times = [status.restart_by]
        may_stop = status.notice or status.move or cache.evictor or status.pause_requested
        if may_stop or state.drained or group.policy.time_limit:
            moves.advance(state, group)
            times += moves.deadlines(state, group)
        request = request_of(state, self._policy, group)
        if request != cache.request:
            self._queue.update(group, request)
        if request:
            times += next_changes(state, request)
        elif cache.unconfirmed:
            times.append(self._confirm_by(group))
        elif status.infeasible or not cache.answered:
            transitions.answer(state, group, infeasible=False)
        if status.reservation or group in self._reserver.trackers:
            times.append(self._reserver.reconcile(group))
        if state.settings.min_runtime and status.placement and group.policy.preemptible:
            times.append(self._end_of_protection(group))
        self._set_timer(group, times)

    def report(self, group: Group, node: NodeInfo, report: HoldingReport) -> None:
        """Take a node's answer, unless it is about an earlier assignment or notice."""
        status, cache = group.status, group.cache
        if cache.unconfirmed and node in cache.unconfirmed and report.epoch == status.epoch:
            if report.refusal:
                self._undo(group, Fault.REFUSED, [node], report.refusal)
            else:
                self._confirm(group, node, cache.unconfirmed)
        notice, running = status.notice, cache.still_running
        if notice and running and report.vacated_notice_id == notice.notice_id:
            running.discard(node)
            if not running:
                self._state.enqueue(group)

    def take_gpu_loss(self, node: NodeInfo, device: int, cause: str) -> None:
        """Have the bundles on a GPU lost, as if their node had died."""
        state, detail = self._state, f"GPU {device}: {cause}"

        def on_it(group: Group) -> list[int]:
            placement = group.status.placement
            slots = enumerate(placement.slots if placement else ())
            return [i for i, s in slots if s and s.node_id == node.id and device in s.devices]

        node_transitions.call_off_plans(state, node)
        for group in list(state.residents[node]):
            if group.cache.lost_node:
                self._take_loss(group)
            if on_it(group) and group.cache.unconfirmed and group.divisible:
                transitions.lose(state, group, group.last_assigned(), Fault.BAD_GPU, [node], detail)
            if indexes := on_it(group):
                lost = indexes if group.divisible else None
                transitions.lose(state, group, lost, Fault.BAD_GPU, [node], detail)
                if not group.nodes:
                    transitions.start_over(state, group)
        node_transitions.set_withdrawn(state, node, device, cause)

    def _expire(self, group: Group) -> None:
        now, limit = self._state.clock.now, group.policy.time_limit
        if now >= group.expires_at(now) and group.status.phase is not Phase.REMOVED:
            transitions.remove(self._state, group, f"it reached its time limit of {limit:,.10g} s")

    def _end_of_protection(self, group: Group) -> float:
        """Once a preemptible group has had its `min_runtime`, others may want its place."""
        if (safe_until := self._state.safe_until(group)) <= self._state.clock.now:
            self._state.offer(group.nodes)
            if self._state.accounts.with_quota:
                transitions.note_rebooked(self._state, group)
        return safe_until

    def _confirm(self, group: Group, node: NodeInfo, unconfirmed: dict[NodeInfo, None]) -> None:
        node.failures = 0
        del unconfirmed[node]
        if not unconfirmed:
            transitions.confirm(self._state, group)

    def _confirm_by(self, group: Group) -> float:
        return max(group.cache.confirm_by, self.excused_until)

    def _undo(self, group: Group, fault: Fault, nodes: list[NodeInfo], detail: str = "") -> None:
        """Take back the last assignment, and only that."""
        for node in nodes:
            node_transitions.back_off(self._state, node)
        transitions.lose(self._state, group, group.last_assigned(), fault, nodes, detail)

    def _take_loss(self, group: Group) -> None:
        state, status = self._state, group.status
        group.cache.lost_node = False
        if not (dead := [node for node in group.nodes if not node.alive]):
            return
        whole = len(dead) == len(group.nodes) or not group.divisible
        if group.cache.unconfirmed and not whole:
            self._undo(group, Fault.DIED, dead, dead[0].record.death_cause)
            dead = [node for node in dead if node in group.nodes]
        if dead and status.placement:
            indexes = None if whole else status.placement.on(dead)
            transitions.lose(state, group, indexes, Fault.DIED, dead, dead[0].record.death_cause)
            if not group.nodes:
                transitions.start_over(state, group)

    def _set_timer(self, group: Group, times: list[float]) -> None:
        clock, earliest = self._state.clock, math.inf
        for time in times:
            if clock.now < time < earliest:
                earliest = time
        if earliest < math.inf:
            clock.set(group, earliest, self._state.enqueue)
        else:
            clock.cancel(group)
