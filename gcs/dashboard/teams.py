"""Teams as the page shows them: where each stands now, and what they have held over time."""

import time
from collections import Counter
from collections.abc import Sequence, Set

from gcs.dashboard.nodes import Fleet
from gcs.dashboard.query import Json
from gcs.dashboard.reads import Reads
from gcs.listing import teams
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.quantities import CPU, GPU, MEMORY
from gcs_common.model.quotas import MODEL_PREFIX, is_model
from gcs_protos.v1.quota_pb2 import TeamStatus
from gcs_protos.v1.quota_service_pb2 import UsageRecord

PERIODS = {"hour": (30, 120), "day": (48, 1800), "week": (42, 4 * 3600), "month": (30, 86400)}
"""How many bars each has, and the seconds of one."""
_TEAMS_PLOTTED = 7


def describe(team: TeamStatus, guaranteed: Set[str]) -> Json:
    """A team, with a row for each resource and GPU model. GPUs come first."""
    rows = sorted(teams.allotments(team, guaranteed), key=lambda row: not _is_gpu(row.key))
    return {
        "name": team.namespace,
        "policy": teams.policy(team),
        "rows": [row._asdict() for row in rows],
    }


def plottable(listed: Sequence[TeamStatus], fleet: Fleet) -> list[str]:
    """The resources and models of the nodes and of the teams, with GPUs first."""
    models = (MODEL_PREFIX + entry["model"] for entry in fleet.models if entry["model"])
    keys = {GPU, CPU, MEMORY, *models, *(key for team in listed for key in teams.keys_of(team))}
    return sorted(keys, key=lambda key: (not _is_gpu(key), key))


async def plot(reads: Reads, period: str, key: str) -> Json:
    """What each team held of a resource or a model, on average, in each part of a period."""
    if period not in PERIODS:
        raise InvalidArgument(f"period: {quote(period)} is not one of {', '.join(PERIODS)}")
    (count, width), now = PERIODS[period], int(time.time())
    last = (now - 1) // width * width
    starts = range(last - (count - 1) * width, last + 1, width)
    bars, totals = [], Counter[str]()
    for start in starts:
        end = min(start + width, now)
        bars.append(_held(await reads.usage(start, end), key, end - start))
        totals.update(bars[-1])
    named = sorted(team for team, _ in totals.most_common(_TEAMS_PLOTTED))
    series: list[Json] = [
        {"team": team, "held": [bar.pop(team, 0) for bar in bars]} for team in named
    ]
    if any(bars):
        series.append({"team": None, "held": [sum(bar.values()) for bar in bars]})
    return {"key": key, "start": starts[0], "width": width, "series": series}


def _held(records: Sequence[UsageRecord], key: str, seconds: float) -> dict[str, float]:
    held: dict[str, float] = {}
    for record in records:
        resource = GPU if key == MODEL_PREFIX + record.model else key
        if hours := record.hours.get(resource):
            held[record.namespace] = held.get(record.namespace, 0) + hours * 3600 / seconds
    return held


def _is_gpu(key: str) -> bool:
    return key == GPU or is_model(key)
