"""What the dashboard has to ask the daemon for, at a pace that leaves the daemon to its work."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gcs.dashboard.nodes import Fleet
from gcs_client import Api, Explanation
from gcs_common.model.errors import FailedPrecondition, NotFound, PermissionDenied
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerStatus
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record

# An answer is kept for so many times as long as it took to get.
_LISTING_REST = 20
_EXPLANATION_REST = 200
_SHORTEST_REST = 0.5
_LONGEST_REST = 15.0
_EXPLAINING_SECONDS = 0.1
_EXPLANATIONS_KEPT = 1000


class _Explained(NamedTuple):
    revision: int
    expires_at: float
    explanation: Explanation


class Demand(NamedTuple):
    """What the daemon's queue knows of groups, by their ids, and no record says."""

    places: dict[str, int]
    moving: set[str]
    """Those that hold bundles and want others."""


class Reads:
    """Answers are shared by all viewers, and the daemon is asked one thing at a time."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = asyncio.Lock()
        self._fleet = Fleet([])
        self._fleet_expires_at = 0.0
        self._demand = Demand({}, set())
        self._demand_expires_at = 0.0
        self._explained: dict[str, _Explained] = {}

    async def fleet(self) -> Fleet:
        """The nodes, as they were lately."""
        async with self._lock:
            if (began := time.monotonic()) >= self._fleet_expires_at:
                nodes = await asyncio.wrap_future(self._api.list_nodes())
                self._fleet_expires_at = _expiry(began, _LISTING_REST)
                self._fleet = Fleet(nodes)
        return self._fleet

    async def demand(self) -> Demand:
        """The queue, as it was lately."""
        async with self._lock:
            if (began := time.monotonic()) >= self._demand_expires_at:
                gangs = await asyncio.wrap_future(self._api.list_demand())
                self._demand_expires_at = _expiry(began, _LISTING_REST)
                self._demand = Demand(
                    {gang.placement_group_id: place for place, gang in enumerate(gangs)},
                    {gang.placement_group_id for gang in gangs if gang.held},
                )
        return self._demand

    async def autoscalers(self) -> list[AutoscalerStatus]:
        """The standing reports, if the token may see them."""
        with suppress(PermissionDenied):
            return await asyncio.wrap_future(self._api.list_autoscalers())
        return []

    async def explanations(self, records: Sequence[Record]) -> dict[str, Explanation]:
        """Explain as many of some groups as a moment allows. The next call goes on from there."""
        async with self._lock:
            until = time.monotonic() + _EXPLAINING_SECONDS
            for record in sorted(records, key=self._due):
                if not self._due(record) <= time.monotonic() < until:
                    break
                with suppress(NotFound, FailedPrecondition):  # It has just been removed.
                    await self._explain(record)
        return {
            record.placement_group_id: self._explained[record.placement_group_id].explanation
            for record in records
            if self._due(record)
        }

    def _due(self, record: Record) -> float:
        """When a group is to be explained again; 0 if its present record has not been."""
        known = self._explained.get(record.placement_group_id)
        return known.expires_at if known and known.revision == record.revision else 0

    async def _explain(self, record: Record) -> None:
        began, group_id = time.monotonic(), record.placement_group_id
        explanation = await asyncio.wrap_future(self._api.explain_group(group_id))
        expires_at = _expiry(began, _EXPLANATION_REST)
        self._explained.pop(group_id, None)
        self._explained[group_id] = _Explained(record.revision, expires_at, explanation)
        if len(self._explained) > _EXPLANATIONS_KEPT:
            del self._explained[next(iter(self._explained))]


def _expiry(began: float, rest: float) -> float:
    now = time.monotonic()
    return now + min(max(_SHORTEST_REST, rest * (now - began)), _LONGEST_REST)
