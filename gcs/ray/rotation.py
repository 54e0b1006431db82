"""Chooses the option of each waiting group to show to Ray's autoscaler, which reads only one."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from gcs_protos.v1.autoscaler_report_pb2 import OptionReport
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.explanation_pb2 import Explanation, OptionExplanation

_LONGEST_BOOT = 10
"""In multiples of the patience. Ray does not say for which gang a machine boots."""


@dataclass
class ShownGang:
    """A group, and the option that is shown for it."""

    gang: GangResourceRequest
    index: int = -1
    shown_at: float = 0.0
    failures: dict[int, tuple[float, str]] = field(default_factory=dict)
    """When and why each option was last given up."""

    def failed_at(self, index: int) -> float:
        """When an option was last given up."""
        return self.failures[index][0] if index in self.failures else -math.inf

    @property
    def repairs(self) -> bool:
        """Whether only the group's missing bundles are shown."""
        return self.gang.HasField("missing") and self.index == self.gang.active_option_index


class Rotation:
    """Each group shows its best option that has not failed, or else the one that failed first."""

    def __init__(self, patience: float, limit: int) -> None:
        """An option is given up after `patience` seconds in which no machine boots."""
        self.shown: dict[str, ShownGang] = {}
        """At most `limit` groups, by id. Those that have failed make room for the others."""
        self._patience, self._limit = patience, limit
        self._entries: dict[str, ShownGang] = {}
        self._booting_at = -math.inf

    def update(self, gangs: Iterable[GangResourceRequest], now: float) -> None:
        """Take the groups that wait now, in queue order."""
        known, self._entries = self._entries, {}
        for gang in gangs:
            if gang.claimed or not gang.allowed_options:
                continue
            group_id = gang.placement_group_id
            entry = known.get(group_id)
            if entry is None or entry.gang.kind != gang.kind:
                entry = ShownGang(gang)
            entry.gang = gang
            indexes = list(gang.allowed_options)
            if gang.HasField("missing") and gang.active_option_index in indexes:
                indexes.insert(0, gang.active_option_index)
            index = min(indexes, key=entry.failed_at)
            if index != entry.index or group_id not in self.shown:
                entry.index, entry.shown_at = index, now
            self._entries[group_id] = entry
        entries = sorted(self._entries.values(), key=lambda entry: entry.failed_at(entry.index))
        self.shown = {entry.gang.placement_group_id: entry for entry in entries[: self._limit]}

    def hear(self, infeasible: Collection[str], booting: bool, now: float) -> None:
        """Take the autoscaler's word on the options that are shown."""
        if booting:
            self._booting_at = now
        for group_id, entry in self.shown.items():
            progress_at = min(self._booting_at, entry.shown_at + _LONGEST_BOOT * self._patience)
            if group_id in infeasible:
                cause = "Ray's autoscaler has no node types for it, within their limits"
            elif now >= max(entry.shown_at, progress_at) + self._patience:
                cause = f"Ray's autoscaler made no progress in {self._patience:g} s"
            else:
                continue
            entry.failures[entry.index], entry.shown_at = (now, cause), now

    def reports(self, explain: Callable[[str], Explanation]) -> Iterator[OptionReport]:
        """What to tell the daemon. `explain` is asked only about groups that still hold out."""
        listed: defaultdict[tuple[int, OptionReport.Status.ValueType, str], list[str]]
        listed = defaultdict(list)
        for group_id, entry in self.shown.items():
            gang = entry.gang
            if self._booting_at >= entry.shown_at and entry.index not in entry.failures:
                status = OptionReport.REPLACING if entry.repairs else OptionReport.LAUNCHING
                listed[entry.index, status, "Ray's autoscaler is starting nodes"].append(group_id)
            holds_out = gang.kind == gang.NEW and len(gang.allowed_options) < len(gang.options)
            options = explain(group_id).options if holds_out and entry.failures else ()
            hopeless = {
                o.option_index for o in options if o.verdict == OptionExplanation.INFEASIBLE
            }
            for index, (_, cause) in entry.failures.items():
                unobtainable = gang.infeasible or index in hopeless
                status = OptionReport.UNOBTAINABLE if unobtainable else OptionReport.BLOCKED
                listed[index, status, cause].append(group_id)
        for (index, status, detail), ids in listed.items():
            yield OptionReport(
                placement_group_ids=ids, option_index=index, status=status, detail=detail
            )
