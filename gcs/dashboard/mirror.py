"""A copy of every live group's record, kept by one watch, so that searches spare the daemon."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gcs.listing.groups import GroupSummary, summarize
from gcs_client import Api
from gcs_common.model.errors import GcsError, Unavailable
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record

_PAGE_SIZE = 2000
_RETRY_SECONDS = 1.0
_LOAD_SECONDS = 3.0


class Mirror:
    """A record stays encoded until it is on screen."""

    def __init__(self, api: Api) -> None:
        self.live: dict[str, GroupSummary] = {}
        """In order of creation."""
        self.standings: Counter[str] = Counter()
        self.namespaces: Counter[str] = Counter()
        self._encoded: dict[str, bytes] = {}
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

    def records(self, ids: Iterable[str]) -> list[Record]:
        """Those of some groups that are live."""
        return [Record.FromString(self._encoded[each]) for each in ids if each in self._encoded]

    def naming(self, node_id: str) -> Iterator[Record]:
        """The records in which a node's id occurs."""
        needle = node_id.encode()
        return (Record.FromString(each) for each in self._encoded.values() if needle in each)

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
        self.live, self._encoded, self.standings, self.namespaces = {}, {}, Counter(), Counter()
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
        for record in records:
            if old := self.live.get(group_id := record.placement_group_id):
                self._count(old, -1)
            if record.state != Record.REMOVED:
                self.live[group_id] = summarize(record)
                self._encoded[group_id] = record.SerializeToString()
                self._count(self.live[group_id], 1)
            elif old:
                del self.live[group_id], self._encoded[group_id]

    def _count(self, group: GroupSummary, sign: int) -> None:
        self.standings[group.standing] += sign
        self.namespaces[group.namespace] += sign
