"""A copy of every group's record, kept current by one watch, so that searches spare the daemon."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from gcs_client import Api
from gcs_common.model.errors import GcsError, Unavailable
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record

_PAGE_SIZE = 2000
_REMOVED_KEPT = 1000
_RETRY_SECONDS = 1.0
_LOAD_SECONDS = 3.0
_STANDINGS = {
    Record.PENDING: "waiting",
    Record.RESCHEDULING: "waiting",
    Record.PAUSED: "paused",
    Record.REMOVED: "removed",
}


class Row(NamedTuple):
    """What groups are searched and sorted by. The rest stays encoded until it is on screen."""

    id: str
    standing: str
    """One of primary, fallback, waiting, paused and removed."""
    words: str
    queue_order: tuple[int, int]
    last_event: float
    encoded: bytes

    @property
    def record(self) -> Record:
        """The whole record."""
        return Record.FromString(self.encoded)


def row_of(record: Record) -> Row:
    """Sum up a record."""
    group_id, history = record.placement_group_id, record.history
    return Row(
        group_id,
        _STANDINGS.get(record.state) or ("fallback" if record.active_option_index else "primary"),
        f"{record.namespace}/{record.name} {group_id}".casefold(),
        (-record.policy.priority, record.sequence),
        history[-1].time if history else record.create_time,
        record.SerializeToString(),
    )


class Mirror:
    """The live groups, and the latest of those that were removed while it watched."""

    def __init__(self, api: Api) -> None:
        self.live: dict[str, Row] = {}
        """In order of creation."""
        self.removed: deque[Row] = deque(maxlen=_REMOVED_KEPT)
        self.standings: Counter[str] = Counter()
        self._api = api
        self._error: GcsError | None = None
        self._settled = asyncio.Event()
        self._task = asyncio.create_task(self._follow())

    async def check(self) -> None:
        """Raise unless the copy is current."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), _LOAD_SECONDS)
        if self._error:
            raise self._error.with_traceback(None)
        if not self._settled.is_set():
            raise Unavailable("still reading the cluster's groups")

    async def _follow(self) -> None:
        while True:
            try:
                await self._watch(await self._list())
            except GcsError as error:
                self._error = error
                self._settled.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _list(self) -> int:
        """Read in small pages, between which the daemon serves others."""
        self.live, self.standings = {}, Counter()
        request = pb.ListPlacementGroupsRequest(all_namespaces=True, page_size=_PAGE_SIZE)
        while True:
            call = self._api.call(request, pb.ListPlacementGroupsResponse)
            page = await asyncio.wrap_future(call)
            self._take(page.groups)
            if not page.next_page_token:
                return page.revision
            request.page_token = page.next_page_token

    async def _watch(self, revision: int) -> None:
        async for news in self._api.watch_groups(all_namespaces=True, after_revision=revision):
            self._take(news.groups)
            if news.caught_up:
                self._error = None
                self._settled.set()
        raise Unavailable("the daemon ended the watch")

    def _take(self, records: Iterable[Record]) -> None:
        for row in map(row_of, records):
            if old := self.live.get(row.id):
                self.standings[old.standing] -= 1
            if row.standing == "removed":
                self.live.pop(row.id, None)
                self.removed.append(row)
            else:
                self.live[row.id] = row
                self.standings[row.standing] += 1
