"""What autoscalers' reports mean for one group."""

from collections.abc import Sequence
from typing import NamedTuple

from gcs_protos.v1.autoscaler_report_pb2 import IntendedBundle, OptionReport

_PHRASES = {
    OptionReport.LAUNCHING: "is launching nodes for it",
    OptionReport.REPLACING: "is launching nodes for the missing bundles",
    OptionReport.BLOCKED: "cannot launch nodes for it now",
    OptionReport.UNOBTAINABLE: "cannot get it",
}


class OptionStatus(NamedTuple):
    """What one autoscaler says about one option."""

    autoscaler: str
    option_index: int
    status: OptionReport.Status.ValueType
    detail: str
    hint: Sequence[IntendedBundle]
    """The placement that it is buying nodes for."""


class ProvisioningStatus(NamedTuple):
    """The sum of all standing reports."""

    unobtainable: int = 0
    """How many of the first options no autoscaler can get."""
    repair_deferral: float = 0.0
    """Seconds added to the group's `repair_timeout`."""
    options: tuple[OptionStatus, ...] = ()

    def notes(self, option_index: int) -> list[str]:
        """What was said about an option, as sentences."""
        return [
            f"The autoscaler {name!r} {_PHRASES[status]}{f': {detail}' if detail else ''}."
            for name, index, status, detail, _ in self.options
            if index == option_index
        ]


UNREPORTED = ProvisioningStatus()
