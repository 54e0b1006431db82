"""Drives the real scheduler in virtual time, with nodes that answer at once."""

import heapq
import math
from collections.abc import Callable, Iterable
from itertools import count

from gcs.core import GroupChange, Scheduler, SchedulerSettings
from gcs_common.model.nodes import parse_node
from gcs_protos.v1.node_pb2 import HoldingReport, NodeSpec


class VirtualCluster:
    """Work stops as soon as it is given notice."""

    def __init__(
        self,
        nodes: Iterable[NodeSpec],
        on_change: Callable[[GroupChange], None],
    ) -> None:
        self.now = 0.0
        self.scheduler = Scheduler(SchedulerSettings(), self.now)
        self._on_change = on_change
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = count()
        for sequence, spec in enumerate(nodes):
            node = parse_node(spec)
            node.sequence = sequence
            self.scheduler.add_node(node)

    def at(self, time: float, action: Callable[[], object]) -> None:
        """Have something happen later."""
        heapq.heappush(self._agenda, (time, next(self._serials), action))

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Go from one moment at which something happens to the next."""
        agenda, scheduler = self._agenda, self.scheduler
        while not is_done():
            wake_at = math.inf if scheduler.wake_at is None else scheduler.wake_at
            self.now = min(agenda[0][0] if agenda else math.inf, wake_at)
            if self.now == math.inf:
                raise RuntimeError("groups wait on an idle cluster")
            scheduler.advance(self.now)
            while agenda and agenda[0][0] <= self.now:
                heapq.heappop(agenda)[2]()
            self.settle()

    def settle(self) -> None:
        """Step until the scheduler rests."""
        busy = True
        while busy:
            decisions = self.scheduler.step()
            for change in decisions.groups:
                self._on_change(change)
            assigned = [assignment for assignment in decisions.assignments if assignment.bundles]
            busy = decisions.busy or bool(assigned)
            for assignment in assigned:
                report = HoldingReport(
                    node_id=assignment.node_id,
                    placement_group_id=assignment.placement_group_id,
                    epoch=assignment.epoch,
                    vacated_notice_id=assignment.notice.notice_id,
                )
                self.scheduler.report(report)
