"""Groups as the page shows them: the ladder of options, the bundles and the history."""

from dataclasses import replace
from itertools import groupby

from gcs.dashboard.mirror import Row
from gcs.dashboard.nodes import Fleet, Json, name_of
from gcs_client import Explanation, history_of
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.spec_pb2 import SchedulingOption, Strategy

_OPTIONS_SHOWN = 4
_RUNS_SHOWN = 3


def mention(record: Record) -> Json:
    """Enough to name a group and link to it."""
    group_id = record.placement_group_id
    return {"id": group_id, "name": record.name or group_id[:8], "namespace": record.namespace}


def describe(row: Row, record: Record, explanation: Explanation | None, *, brief: bool) -> Json:
    """A group. In brief, it has only its first options and the active one, and fewer reasons."""
    active = record.active_option_index if record.bundles else None
    options = []
    for index, option in enumerate(record.scheduling_strategy):
        if not brief or index < _OPTIONS_SHOWN or index == active:
            reasons = explanation.options[index] if explanation else None
            if reasons and brief and reasons.nearest_miss:
                reasons = replace(reasons, rejected_nodes={}, passed_over="")
            options.append(
                {
                    **_shape(option),
                    "index": index,
                    "verdict": reasons.verdict if reasons else None,
                    "reasons": reasons.details if reasons else [],
                }
            )
    return {
        **mention(record),
        "owner": record.owner,
        "standing": row.standing,
        "state": Record.State.Name(record.state),
        "infeasible": record.infeasible,
        "priority": record.policy.priority,
        "preemptible": record.policy.preemptible,
        "upgrade": record.policy.upgrade,
        "timeLimit": record.policy.time_limit,
        "stuck": record.lapsed_reservations > 0,
        "detached": not record.lease_id,
        "epoch": record.epoch,
        "createTime": record.create_time,
        "waitingSince": record.waiting_since,
        "nodeCount": len(record.endpoints),
        "active": active,
        "optionCount": len(record.scheduling_strategy),
        "options": options,
        "summary": explanation.summary if explanation else record.removal_cause,
        "queue": " ".join(explanation.details) if explanation else "",
    }


def bundle(record: Record, index: int, fleet: Fleet) -> Json:
    """Where one bundle of the active option is, and what it holds."""
    node_id = record.bundles[index].node_id
    node = fleet.by_id.get(node_id)
    spec = record.scheduling_strategy[record.active_option_index].bundles[index]
    return {
        "group": mention(record),
        "index": index,
        "node": {"id": node_id, "name": name_of(node) if node else node_id[:8]},
        "resources": dict(sorted(spec.resources.items())),
        "devices": list(record.grants[index].devices),
    }


def events(record: Record) -> list[Json]:
    """A group's history, newest first."""
    group = mention(record)
    return [
        {"time": event.time, "kind": event.kind, "text": event.description, "group": group}
        for event in reversed(history_of(record))
    ]


def _shape(option: SchedulingOption) -> Json:
    runs = [(spec, sum(1 for _ in alike)) for spec, alike in groupby(option.bundles)]
    levels = (f"{Strategy.Name(level.strategy)} by {level.label}" for level in option.topology)
    return {
        "name": option.name,
        "layout": [Strategy.Name(option.strategy), *levels],
        "runs": [
            {
                "count": count,
                "resources": dict(sorted(spec.resources.items())),
                "selector": dict(sorted(spec.label_selector.items())),
            }
            for spec, count in runs[:_RUNS_SHOWN]
        ],
        "moreBundles": sum(count for _, count in runs[_RUNS_SHOWN:]),
    }
