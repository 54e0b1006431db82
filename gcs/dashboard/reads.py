"""What the dashboard has to ask the daemon for, at a pace that leaves the daemon to its work."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gcs.dashboard.nodes import Fleet
from gcs.listing.groups import places_of
from gcs_client import Api, Explanation
from gcs_common.model.errors import FailedPrecondition, NotFound, PermissionDenied
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerStatus
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.quota_service_pb2 import UsageRecord
from gcs_protos.v1.run_service_pb2 import RunLogEntry

T = TypeVar("T")

# An answer is kept for so many times as long as it took to get.
_LISTING_REST = 20
_EXPLANATION_REST = 200
_SHORTEST_REST = 0.5
_LONGEST_REST = 15.0
_EXPLAINING_SECONDS = 0.1
_EXPLANATIONS_KEPT = 1000
_PERIODS_KEPT = 500
_SETTLED_SECONDS = 60
"""Usage that is so old no longer changes, even if the daemon's clock is a little behind."""
_LOG_PAGES = 2


class _Answer(NamedTuple):
    expires_at: float
    value: Any


class _Explained(NamedTuple):
    revision: int
    expires_at: float
    explanation: Explanation


class Reads:
    """Answers are shared by all viewers, and the daemon is asked one thing at a time."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._lock = asyncio.Lock()
        self._answers: dict[Hashable, _Answer] = {}
        self._explained: dict[str, _Explained] = {}
        self._past_usage: dict[tuple[float, float], list[UsageRecord]] = {}
        self._confined: bool | None = None

    async def ask(self, method: Callable[..., Future[T]], *arguments: Any, **keywords: Any) -> T:
        """What a method of the API has answered lately."""
        key = method, arguments, *keywords.items()
        return await self._lately(key, lambda: asyncio.wrap_future(method(*arguments, **keywords)))

    async def fleet(self) -> Fleet:
        """The nodes."""

        async def fetch() -> Fleet:
            return Fleet(await asyncio.wrap_future(self.api.list_nodes()))

        return await self._lately("fleet", fetch)

    async def places(self) -> dict[str, int]:
        """The place of each group in the queue."""

        async def fetch() -> dict[str, int]:
            return places_of(await asyncio.wrap_future(self.api.list_demand()))

        return await self._lately("places", fetch)

    async def autoscalers(self) -> list[AutoscalerStatus] | None:
        """The standing reports. None means a user's token, which sees only its namespace."""
        with suppress(PermissionDenied):
            return await self.ask(self.api.list_autoscalers)
        return None

    async def is_confined(self) -> bool:
        """Whether the token sees only one namespace. That never changes."""
        if self._confined is None:
            self._confined = await self.autoscalers() is None
        return self._confined

    async def usage(self, since: float, until: float) -> list[UsageRecord]:
        """What each team used of each model in a period."""
        if (records := self._past_usage.get((since, until))) is None:
            records = await self.ask(self.api.list_usage, since, until, by="namespace,model")
            if until < time.time() - _SETTLED_SECONDS:
                _remember(self._past_usage, (since, until), records, _PERIODS_KEPT)
        return records

    async def log(self, job_id: str, **filters: Any) -> list[RunLogEntry]:
        """The end of a job's output."""
        return await self._lately((job_id, *filters.items()), partial(self._log, job_id, filters))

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

    async def _lately(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            began = time.monotonic()
            self._answers = {k: a for k, a in self._answers.items() if a.expires_at > began}
            if key not in self._answers:
                value = await fetch()
                self._answers[key] = _Answer(_expiry(began, _LISTING_REST), value)
            answer: T = self._answers[key].value
        return answer

    async def _log(self, job_id: str, filters: dict[str, Any]) -> list[RunLogEntry]:
        pages: deque[Sequence[RunLogEntry]] = deque(maxlen=_LOG_PAGES)
        async for page in self.api.read_run_log(job_id, **filters):
            pages.append(page.entries)
        return [entry for entries in pages for entry in entries]

    def _due(self, record: Record) -> float:
        """When a group is to be explained again; 0 if its present record has not been."""
        known = self._explained.get(record.placement_group_id)
        return known.expires_at if known and known.revision == record.revision else 0

    async def _explain(self, record: Record) -> None:
        began, group_id = time.monotonic(), record.placement_group_id
        explanation = await asyncio.wrap_future(self.api.explain_group(group_id))
        explained = _Explained(record.revision, _expiry(began, _EXPLANATION_REST), explanation)
        _remember(self._explained, group_id, explained, _EXPLANATIONS_KEPT)


def _remember(kept: dict[Any, T], key: Hashable, value: T, most: int) -> None:
    kept.pop(key, None)
    kept[key] = value
    if len(kept) > most:
        del kept[next(iter(kept))]


def _expiry(began: float, rest: float) -> float:
    now = time.monotonic()
    return now + min(max(_SHORTEST_REST, rest * (now - began)), _LONGEST_REST)
