"""The handler of `EventService`."""

import math
import re
import sys
from collections.abc import Iterator

from gcs.server.auth.access import Call
from gcs.server.auth.principal import Principal, is_called
from gcs.server.engine.event_log import EventLog
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, quote
from gcs_protos.v1 import event_service_pb2 as pb
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.storage_pb2 import EventRun, StoredEvents

_PAGE_EVENTS = 1000
_SHORTEST_PREFIX = 4
_TOKEN = re.compile("([0-9]{1,18})(?:-([0-9]{1,9}))?")
"""The key below which to go on; and of the row just below it, how many events to pass over."""


class EventService:
    """Each call searches one stretch of the log, so that none holds up the daemon."""

    def __init__(self, log: EventLog) -> None:
        self._log = log

    def list_events(self, call: Call, request: pb.ListEventsRequest) -> None:
        wanted, (end, done) = _Filter(request, call.principal), _parse_token(request.page_token)
        most = min(request.page_size or _PAGE_EVENTS, _PAGE_EVENTS)
        rows, start = self._log.before(end)
        page, size = pb.ListEventsResponse(), 0
        is_early = rows and StoredEvents.FromString(rows[-1][1]).latest_time < wanted.since
        if start > self._log.start and not is_early:
            page.next_page_token = str(start)
        for key, row in rows:
            if not all(needle in row for needle in wanted.needles):
                continue
            stored = StoredEvents.FromString(row)
            for place, event in wanted.search(stored, done if key + 1 == end else 0):
                if len(page.events) == most or size > limits.PAGE_BYTES:
                    page.next_page_token = f"{key + 1}-{place}"
                    call.finish(page)
                    return
                page.events.append(event)
                size += event.ByteSize()
        call.finish(page)


class _Filter:
    def __init__(self, request: pb.ListEventsRequest, caller: Principal) -> None:
        self.since = request.since
        self._until = request.until if request.HasField("until") else math.inf
        limits.check_period(self.since, self._until)
        self._kinds = set(request.kinds)
        if unknown := self._kinds - set(ClusterEvent.Kind.values()[1:]):
            raise InvalidArgument(f"kinds: {min(unknown)} is not a kind of event")
        self._namespace = caller.resolve_scope(request.namespace, not request.namespace)
        self._group = limits.check_name(request.group, "group")
        self._node = limits.check_name(request.node, "node")
        self._person = limits.check_name(request.person, "person")
        names = (
            self._namespace,
            self._group.rpartition("/")[2].removesuffix("*"),
            self._node.removesuffix("*"),
            self._person in repr(self._person) and self._person,  # `by` may have it escaped.
        )
        self.needles = [name.encode() for name in names if name]
        """A row that lacks any of these bytes is not worth decoding."""

    def search(self, stored: StoredEvents, done: int) -> Iterator[tuple[int, ClusterEvent]]:
        """The wanted events of a row, latest first, each with how many of all come before it."""
        first = 0
        for run in reversed(stored.runs) if self.since <= stored.time < self._until else ():
            last = first + (len(run.names) or 1) - 1
            if last >= done and self._admits(run.event):
                for place in range(max(first, done), last + 1):
                    if event := self._member(run, last - place):
                        event.time = stored.time
                        yield place, event
            first = last + 1

    def _admits(self, event: ClusterEvent) -> bool:
        person, node = self._person, self._node
        return (
            self._namespace in (None, event.namespace)
            and (not self._kinds or event.kind in self._kinds)
            and (not person or person == event.owner or is_called(event.by, person))
            and (not node or any(_means(node, each.name, each.node_id) for each in event.nodes))
        )

    def _member(self, run: EventRun, index: int) -> ClusterEvent | None:
        event = run.event
        if run.names:
            event.placement_group_id, event.name = run.placement_group_ids[index], run.names[index]
        if not (typed := self._group):
            return event
        # Lists show a name after its namespace, and that is what people copy.
        spellings = {typed, typed.removeprefix(f"{event.namespace}/") or typed}
        ids = event.placement_group_id, event.job_id
        return event if any(_means(each, event.name, *ids) for each in spellings) else None


def _means(typed: str, name: str, *ids: str) -> bool:
    if typed == name or (typed.endswith("*") and name and name.startswith(typed[:-1])):
        return True
    return typed in ids or (
        len(typed) >= _SHORTEST_PREFIX and any(each.startswith(typed) for each in ids)
    )


def _parse_token(token: str) -> tuple[int, int]:
    if not token:
        return sys.maxsize, 0
    if not (parts := _TOKEN.fullmatch(token)):
        raise InvalidArgument(f"page_token: {quote(token)} did not come from this listing")
    return int(parts[1]), int(parts[2] or 0)
