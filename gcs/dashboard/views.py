"""The data of each screen, filtered and paged so that it stays small in any cluster."""

import asyncio
import heapq
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import NamedTuple, Self, TypeVar

from gcs.dashboard import groups, nodes
from gcs.dashboard.mirror import Mirror, Row, row_of
from gcs.dashboard.nodes import Fleet, Json
from gcs.dashboard.reads import Reads
from gcs_client import Api
from gcs_common.model.errors import InvalidArgument, NotFound, quote
from gcs_common.model.quantities import CPU, GPU, MEMORY
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerStatus, OptionReport

T = TypeVar("T")

_PAGE = 25
_GLANCE_GROUPS = 10
_GLANCE_EVENTS = 6
_GLANCE_NODES = 24
_HISTORY_EVENTS = 1000
_NAMED = 5
_ATTENTION = {"waiting": 0, "fallback": 1, "primary": 2, "paused": 3}


class Query(NamedTuple):
    """What a screen asks for."""

    id: str
    words: list[str]
    standing: str
    page: int

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Self:
        """Read a URL's query."""
        page = given.get("page", "1")
        if not (page.isdecimal() and len(page) < 10 and int(page)):
            raise InvalidArgument(f"page: {quote(page)} is not the number of a page")
        words = given.get("q", "").casefold().split()
        return cls(given.get("id", ""), words, given.get("standing", ""), int(page))

    def cut(self, items: Sequence[T]) -> tuple[Sequence[T], Json]:
        """The page that is asked for, or else the last, and where it lies among all."""
        pages = max(1, -(-len(items) // _PAGE))
        page = min(self.page, pages)
        start = (page - 1) * _PAGE
        place = {"page": page, "pages": pages, "start": start, "total": len(items)}
        return items[start : start + _PAGE], place


class Views:
    """One method for each screen."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._mirror = Mirror(api)
        self._reads = Reads(api)
        self._screens = {
            "overview": self._overview,
            "groups": self._groups,
            "group": self._group,
            "demand": self._demand,
            "nodes": self._nodes,
            "node": self._node,
            "autoscalers": self._autoscalers,
            "history": self._history,
        }

    async def show(self, name: str, query: Query) -> Json:
        """A screen's data, with the counts that every screen has."""
        if (screen := self._screens.get(name)) is None:
            raise NotFound(f"there is no page called {quote(name)}")
        await self._mirror.check()
        fleet = await self._reads.fleet()
        return {
            **await screen(query, fleet),
            "now": time.time(),
            "groupCounts": self._mirror.standings,
            "nodeCounts": fleet.standings,
        }

    async def _overview(self, query: Query, fleet: Fleet) -> Json:
        rows = self._mirror.live.values()
        shown = heapq.nsmallest(
            _GLANCE_GROUPS, rows, lambda r: (_ATTENTION[r.standing], r.queue_order)
        )
        few = len(fleet.nodes) <= _GLANCE_NODES
        return {
            "resources": {name: fleet.resources.get(name) for name in (GPU, CPU, MEMORY)},
            "nodes": [nodes.describe(node) for node in fleet.nodes] if few else None,
            "map": None if few else fleet.map,
            "events": self._events(self._search([], with_removed=True), _GLANCE_EVENTS),
            "groups": await self._ladders(shown),
        }

    async def _groups(self, query: Query, fleet: Fleet) -> Json:
        rows = self._search(query.words, with_removed=query.standing == "removed")
        if query.standing:
            rows = [row for row in rows if row.standing == query.standing]
        shown, place = query.cut(rows[::-1])
        return {"groups": await self._ladders(shown), "place": place}

    async def _demand(self, query: Query, fleet: Fleet) -> Json:
        places, moving = await self._reads.demand()
        rows = [r for r in self._search(query.words) if r.standing == "waiting" or r.id in moving]
        rows.sort(key=lambda row: (places.get(row.id, len(places)), row.queue_order))
        shown, place = query.cut(rows)
        ladders = await self._ladders(shown)
        for ladder in ladders:
            ladder["waitsToMove"] = ladder["standing"] != "waiting"
        return {"groups": ladders, "place": place}

    async def _group(self, query: Query, fleet: Fleet) -> Json:
        if (row := self._mirror.live.get(query.id)) is None:
            row = row_of(await asyncio.wrap_future(self._api.get_group(query.id)))
        record = row.record
        explanation = (await self._reads.explanations([record])).get(row.id)
        indexes, place = query.cut(range(len(record.bundles)))
        return {
            "group": groups.describe(row, record, explanation, brief=False),
            "bundles": [groups.bundle(record, index, fleet) for index in indexes],
            "place": place,
            "events": groups.events(record),
        }

    async def _nodes(self, query: Query, fleet: Fleet) -> Json:
        shown, place = query.cut(fleet.search(query.words, query.standing))
        return {"nodes": [nodes.describe(node) for node in shown], "place": place}

    async def _node(self, query: Query, fleet: Fleet) -> Json:
        # The map names nodes by their sequence, which is far shorter than an id.
        by_sequence = (node for node in fleet.nodes if str(node.sequence) == query.id)
        if (node := fleet.by_id.get(query.id) or next(by_sequence, None)) is None:
            raise NotFound(f"no node has the id {quote(query.id)}")
        node_id = node.node_id.encode()
        records = [row.record for row in self._mirror.live.values() if node_id in row.encoded]
        held, place = query.cut(
            [
                (record, index)
                for record in records
                for index, bundle in enumerate(record.bundles)
                if bundle.node_id == node.node_id
            ]
        )
        return {
            "node": nodes.describe(node),
            "bundles": [groups.bundle(record, index, fleet) for record, index in held],
            "place": place,
        }

    async def _autoscalers(self, query: Query, fleet: Fleet) -> Json:
        return {"autoscalers": [self._autoscaler(s) for s in await self._reads.autoscalers()]}

    async def _history(self, query: Query, fleet: Fleet) -> Json:
        rows = self._search(query.words, with_removed=True)
        shown, place = query.cut(self._events(rows, _HISTORY_EVENTS))
        return {"events": shown, "place": place}

    def _search(self, words: Sequence[str], with_removed: bool = False) -> list[Row]:
        rows = [*self._mirror.live.values(), *(self._mirror.removed if with_removed else ())]
        for word in words:
            rows = [row for row in rows if word in row.words]
        return rows

    async def _ladders(self, rows: Sequence[Row]) -> list[Json]:
        """A group that has its first choice needs no reasons, so the daemon is asked for none."""
        pairs = [(row, row.record) for row in rows]
        wanting = [record for row, record in pairs if row.standing in ("waiting", "fallback")]
        told = await self._reads.explanations(wanting)
        return [groups.describe(row, record, told.get(row.id), brief=True) for row, record in pairs]

    def _events(self, rows: Sequence[Row], most: int) -> list[Json]:
        latest = heapq.nlargest(most, reversed(rows), attrgetter("last_event"))
        events = chain.from_iterable(groups.events(row.record) for row in latest)
        return heapq.nlargest(most, events, itemgetter("time"))

    def _autoscaler(self, status: AutoscalerStatus) -> Json:
        report, live = status.report, self._mirror.live
        return {
            "name": report.name,
            "reportTime": status.report_time,
            "nodeTypes": [
                {field.name: getattr(kind, field.name) for field in kind.DESCRIPTOR.fields}
                for kind in report.node_types
            ],
            "activityCount": len(report.options),
            "activity": [
                {
                    "status": OptionReport.Status.Name(option.status),
                    "option": option.option_index,
                    "detail": option.detail,
                    "groupCount": len(option.placement_group_ids),
                    "groups": [
                        groups.mention(live[group_id].record)
                        for group_id in option.placement_group_ids[:_NAMED]
                        if group_id in live
                    ],
                }
                for option in report.options[:_PAGE]
            ],
        }
