"""Where a group stands, which groups need attention first, and which a search finds."""

import math
import time
from collections.abc import Iterable, Mapping
from enum import StrEnum
from heapq import nsmallest
from typing import NamedTuple

from gcs.listing.search import has_all, shown_as, words_of
from gcs_common.model.text import count, duration
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record

_SLOW_SECONDS = 4 * 3600
"""A reservation lapses only after a day by default, and people should hear of it sooner."""


class Standing(StrEnum):
    """How a live group fares. Those that most need attention come first."""

    TROUBLE = "trouble"
    WAITING = "waiting"
    FALLBACK = "fallback"
    PRIMARY = "primary"
    PAUSED = "paused"


_ATTENTION = {standing: rank for rank, standing in enumerate(Standing)}


class GroupSummary(NamedTuple):
    """What live groups are searched and sorted by."""

    id: str
    namespace: str
    shown: str
    standing: Standing
    holds_bundles: bool


def trouble(record: Record) -> str:
    """What is wrong with a group beyond an ordinary wait, or an empty string."""
    if record.state == Record.REMOVED:
        return ""
    if record.HasField("notice"):
        return f"stopping for {Notice.Reason.Name(record.notice.reason).lower().replace('_', ' ')}"
    if record.state == Record.RESCHEDULING:
        return "repairing" if record.bundles else "rescheduling"
    return "stuck" if record.state == Record.PENDING and record.lapsed_reservations else ""


def stalled(waiter: Record | GangResourceRequest) -> str:
    """Why a group's wait may need a person to end it, or an empty string."""
    if waiter.lapsed_reservations:
        return f"stuck: {count(waiter.lapsed_reservations, 'reservation')} lapsed"
    seconds = time.time() - waiter.reservation.progress_time
    if waiter.HasField("reservation") and seconds >= _SLOW_SECONDS:
        return f"no progress for {duration(int(seconds))}"
    return ""


def standing_of(record: Record) -> Standing:
    """Where a live group stands."""
    if trouble(record):
        return Standing.TROUBLE
    if record.bundles:
        return Standing.FALLBACK if record.active_option_index else Standing.PRIMARY
    return Standing.PAUSED if record.state == Record.PAUSED else Standing.WAITING


def summarize(record: Record) -> GroupSummary:
    """Sum up the record of a live group."""
    group_id, namespace = record.placement_group_id, record.namespace
    shown = shown_as(namespace, record.name, group_id)
    return GroupSummary(group_id, namespace, shown, standing_of(record), bool(record.bundles))


def search(groups: Iterable[GroupSummary], typed: str) -> list[GroupSummary]:
    """The groups that have all of some words in their namespace and name."""
    words = words_of(typed)
    return [g for g in groups if has_all(words, g.shown, g.id)] if words else list(groups)


def places_of(demand: Iterable[GangResourceRequest]) -> dict[str, int]:
    """The scheduler's place in the queue for each group that has one, by id and in that order."""
    return {request.placement_group_id: request.place for request in demand}


def needing_attention(
    groups: Iterable[GroupSummary], places: Mapping[str, int], most: int
) -> list[GroupSummary]:
    """The first few by standing. Running work in trouble leads; then the queue's order, and age."""

    def key(group: GroupSummary) -> tuple[int, bool, float]:
        return _ATTENTION[group.standing], not group.holds_bundles, places.get(group.id, math.inf)

    return nsmallest(most, groups, key)
