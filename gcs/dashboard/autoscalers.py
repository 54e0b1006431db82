"""Autoscalers' reports as the page shows them."""

from gcs.dashboard import groups
from gcs.dashboard.mirror import Mirror
from gcs.dashboard.query import Json
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerStatus, OptionReport

_NAMED = 5


def describe(status: AutoscalerStatus) -> Json:
    """An autoscaler, with its node types."""
    return {
        "name": status.report.name,
        "reportTime": status.report_time,
        "nodeTypes": [
            {field.name: getattr(kind, field.name) for field in kind.DESCRIPTOR.fields}
            for kind in status.report.node_types
        ],
    }


def activity(autoscaler: str, option: OptionReport, mirror: Mirror) -> Json:
    """What an autoscaler is doing about one option of some groups."""
    return {
        "autoscaler": autoscaler,
        "status": OptionReport.Status.Name(option.status),
        "option": option.option_index,
        "detail": option.detail,
        "groupCount": len(option.placement_group_ids),
        "groups": list(map(groups.mention, mirror.records(option.placement_group_ids[:_NAMED]))),
    }
