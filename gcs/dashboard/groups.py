"""Groups as the page shows them: the ladder of options, the bundles and the history."""

from collections import Counter
from dataclasses import replace

from gcs.dashboard.query import Json
from gcs.listing.groups import stalled, standing_of, trouble
from gcs_client import Explanation, history_of
from gcs_common.model.text import short
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.spec_pb2 import SchedulingOption, Strategy

_OPTIONS_SHOWN = 4
_KINDS_SHOWN = 3


def mention(record: Record) -> Json:
    """Enough to name a group and link to it."""
    group_id = record.placement_group_id
    return {"id": group_id, "name": record.name or short(group_id), "namespace": record.namespace}


def condition(record: Record) -> Json:
    """Enough to name a group and say how it fares."""
    return {
        **mention(record),
        "state": Record.State.Name(record.state),
        "standing": "removed" if record.state == Record.REMOVED else standing_of(record),
        "trouble": trouble(record),
        "infeasible": record.infeasible,
    }


def describe(record: Record, explanation: Explanation | None, *, brief: bool) -> Json:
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
                    **_shape(option, _KINDS_SHOWN if brief else len(option.bundles)),
                    "index": index,
                    "verdict": reasons.verdict if reasons else None,
                    "reasons": reasons.details if reasons else [],
                }
            )
    waits = record.state in (Record.PENDING, Record.RESCHEDULING)
    return {
        **condition(record),
        "owner": record.owner,
        "priority": record.policy.priority,
        "preemptible": record.policy.preemptible,
        "upgrade": record.policy.upgrade,
        "timeLimit": record.policy.time_limit,
        "stalled": stalled(record) if waits else "",
        "detached": not record.lease_id,
        "epoch": record.epoch,
        "createTime": record.create_time,
        "waitingSince": record.waiting_since if waits else None,
        "noticeEnds": record.notice.deadline,
        "nodeCount": len(record.endpoints),
        "active": active,
        "optionCount": len(record.scheduling_strategy),
        "options": options,
        "summary": explanation.summary if explanation else record.removal_cause,
        "queue": " ".join(explanation.details) if explanation else "",
    }


def events(record: Record) -> list[Json]:
    """A group's history, newest first."""
    return [
        {"time": event.time, "kind": event.kind, "text": event.description}
        for event in reversed(history_of(record))
    ]


def _shape(option: SchedulingOption, most_kinds: int) -> Json:
    kinds = Counter(
        (tuple(sorted(spec.resources.items())), tuple(sorted(spec.label_selector.items())))
        for spec in option.bundles
    )
    levels = (f"{Strategy.Name(level.strategy)} by {level.label}" for level in option.topology)
    return {
        "name": option.name,
        "layout": [Strategy.Name(option.strategy), *levels],
        "kinds": [
            {"count": count, "resources": dict(resources), "selector": dict(selector)}
            for (resources, selector), count in list(kinds.items())[:most_kinds]
        ],
        "moreBundles": sum(list(kinds.values())[most_kinds:]),
    }
