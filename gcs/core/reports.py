"""What autoscalers have reported, and what follows from it for each group.

Reports are not stored. Each lapses unless it is repeated, and its effects go with it.
"""

from collections import defaultdict
from typing import NamedTuple

from gcs.core.group import Group
from gcs.core.ledger import Ledger
from gcs.core.outlook import UNREPORTED, Outlook, Remark
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, quote
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport, AutoscalerStatus, OptionReport

_UNOBTAINABLE = OptionReport.UNOBTAINABLE


class _Entry(NamedTuple):
    status: AutoscalerStatus
    remarks: dict[str, list[Remark]]
    """By the id of the group that they are about."""
    superseded: frozenset[str]
    """The earlier runs under this name."""


class Reports:
    """The standing report of each autoscaler, by its name."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._entries: dict[str, _Entry] = {}

    def statuses(self) -> list[AutoscalerStatus]:
        """The standing reports."""
        return [entry.status for entry in self._entries.values()]

    def take(self, report: AutoscalerReport, ttl: float) -> None:
        """Put a report in the place of its autoscaler's last, for `ttl` seconds."""
        clock, name, old = self._ledger.clock, report.name, self._entries.get(report.name)
        if old and report.run_id in old.superseded:
            raise FailedPrecondition(f"another autoscaler named {quote(name)} has taken over")
        count = len({*self._entries, name})
        limits.check_count(count, limits.AUTOSCALERS, "autoscalers", "the cluster")
        status = AutoscalerStatus(report=report, report_time=clock.now, expire_time=clock.now + ttl)
        clock.set((self, name), status.expire_time, self._expire)
        if old is None:
            self._entries[name] = _Entry(status, _remarks_of(report), frozenset())
            self._reconsider(self._reported())
            return
        superseded = (old.superseded | {old.status.report.run_id}) - {report.run_id, ""}
        if report.options == old.status.report.options:
            self._entries[name] = _Entry(status, old.remarks, superseded)
            return
        remarks = _remarks_of(report)
        self._entries[name] = _Entry(status, remarks, superseded)
        self._reconsider([i for i in old.remarks | remarks if old.remarks.get(i) != remarks.get(i)])

    def _expire(self, key: tuple["Reports", str]) -> None:
        group_ids = self._reported()
        del self._entries[key[1]]
        self._reconsider(group_ids)

    def _reported(self) -> list[str]:
        return list({id_: None for entry in self._entries.values() for id_ in entry.remarks})

    def _reconsider(self, group_ids: list[str]) -> None:
        for group_id in group_ids:
            if group := self._ledger.groups.get(group_id):
                group.outlook = self._outlook(group)
                self._ledger.revisit(group)

    def _outlook(self, group: Group) -> Outlook:
        remarks = [r for entry in self._entries.values() for r in entry.remarks.get(group.id, ())]
        if not remarks:
            return UNREPORTED
        # What one autoscaler cannot get, another may.
        lost = {(r.autoscaler, r.option_index) for r in remarks if r.status == _UNOBTAINABLE}
        given_up = 0
        while all((name, given_up) in lost for name in self._entries):
            given_up += 1
        replacing = any(remark.status == OptionReport.REPLACING for remark in remarks)
        deferral = self._ledger.settings.repair_deferral if replacing else 0
        return Outlook(given_up, deferral, tuple(remarks))


def _remarks_of(report: AutoscalerReport) -> dict[str, list[Remark]]:
    remarks = defaultdict(list)
    for option in report.options:
        remark = Remark(
            report.name, option.option_index, option.status, option.detail, option.intended
        )
        for group_id in option.placement_group_ids:
            remarks[group_id].append(remark)
    return dict(remarks)
