"""What autoscalers have reported, and what follows from it for each group.

Reports are not stored. Each lapses unless it is repeated, and its effects go with it.
"""

from collections import defaultdict
from typing import NamedTuple

from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Group
from gcs.core.state.provisioning import UNREPORTED, OptionStatus, ProvisioningStatus
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, quote
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport, AutoscalerStatus, OptionReport

_UNOBTAINABLE = OptionReport.UNOBTAINABLE


class _StandingReport(NamedTuple):
    status: AutoscalerStatus
    options: dict[str, list[OptionStatus]]
    """By the id of the group that they are about."""
    superseded: frozenset[str]
    """The earlier runs under this name."""


class AutoscalerReports:
    """The standing report of each autoscaler, by its name."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._entries: dict[str, _StandingReport] = {}

    def statuses(self) -> list[AutoscalerStatus]:
        """The standing reports."""
        return [entry.status for entry in self._entries.values()]

    def take(self, report: AutoscalerReport, ttl: float) -> None:
        """Put a report in the place of its autoscaler's last, for `ttl` seconds."""
        clock, name, old = self._state.clock, report.name, self._entries.get(report.name)
        if old and report.run_id in old.superseded:
            raise FailedPrecondition(f"another autoscaler named {quote(name)} has taken over")
        count = len({*self._entries, name})
        limits.check_count(count, limits.AUTOSCALERS, "autoscalers", "the cluster")
        status = AutoscalerStatus(report=report, report_time=clock.now, expire_time=clock.now + ttl)
        clock.set((self, name), status.expire_time, self._expire)
        if old is None:
            self._entries[name] = _StandingReport(status, _by_group(report), frozenset())
            self._reconsider(self._reported())
            return
        superseded = (old.superseded | {old.status.report.run_id}) - {report.run_id, ""}
        if report.options == old.status.report.options:
            self._entries[name] = _StandingReport(status, old.options, superseded)
            return
        options = _by_group(report)
        self._entries[name] = _StandingReport(status, options, superseded)
        self._reconsider([i for i in old.options | options if old.options.get(i) != options.get(i)])

    def _expire(self, key: tuple["AutoscalerReports", str]) -> None:
        group_ids = self._reported()
        del self._entries[key[1]]
        self._reconsider(group_ids)

    def _reported(self) -> list[str]:
        return list({id_: None for entry in self._entries.values() for id_ in entry.options})

    def _reconsider(self, group_ids: list[str]) -> None:
        for group_id in group_ids:
            if group := self._state.groups.get(group_id):
                group.cache.provisioning = self._provisioning(group)
                self._state.enqueue(group)

    def _provisioning(self, group: Group) -> ProvisioningStatus:
        options = [r for entry in self._entries.values() for r in entry.options.get(group.id, ())]
        if not options:
            return UNREPORTED
        # What one autoscaler cannot get, another may.
        lost = {(r.autoscaler, r.option_index) for r in options if r.status == _UNOBTAINABLE}
        unobtainable = 0
        while all((name, unobtainable) in lost for name in self._entries):
            unobtainable += 1
        replacing = any(reported.status == OptionReport.REPLACING for reported in options)
        deferral = self._state.settings.repair_deferral if replacing else 0
        return ProvisioningStatus(unobtainable, deferral, tuple(options))


def _by_group(report: AutoscalerReport) -> dict[str, list[OptionStatus]]:
    options = defaultdict(list)
    for option in report.options:
        reported = OptionStatus(
            report.name, option.option_index, option.status, option.detail, option.intended
        )
        for group_id in option.placement_group_ids:
            options[group_id].append(reported)
    return dict(options)
