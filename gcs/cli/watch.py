"""`gcs watch`."""

import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Annotated

from gcs.cli import options, output, shapes, text
from gcs.cli.connection import Record, connected, find_group, group_argument
from gcs_client import Client, GcsError, NotFound
from gcs_client.history import history_of
from gcs_common.transport.calls import Call
from gcs_protos.v1 import group_service_pb2 as pb

_QUIET_SECONDS = 1.0


class _Stream(Call[pb.WatchPlacementGroupsResponse]):
    """Hands a watch's messages to the main thread, and opens it again after every break."""

    def __init__(self, request: pb.WatchPlacementGroupsRequest) -> None:
        super().__init__(request, pb.WatchPlacementGroupsResponse)
        self.news: SimpleQueue[pb.WatchPlacementGroupsResponse | GcsError | None] = SimpleQueue()
        self.error: GcsError | None = None

    def received(self, response: pb.WatchPlacementGroupsResponse) -> None:
        self.news.put(response)

    def interrupted(self, error: GcsError) -> bool:
        self.news.put(error)
        return error.retryable

    def ended(self, error: GcsError | None) -> None:
        self.error = error
        self.news.put(None)


@connected
def watch(
    client: Client,
    group: Annotated[str | None, group_argument("[GROUP]")] = None,
    all_namespaces: options.AllNamespaces = False,
    as_json: Annotated[
        bool, options.option(None, "Print each record as a line of JSON.", "--json")
    ] = False,
) -> None:
    """Print where groups stand, then each change, until Ctrl-C or until GROUP is removed."""
    stream = _Stream(
        pb.WatchPlacementGroupsRequest(
            placement_group_id=find_group(client, group).placement_group_id if group else "",
            namespace=client.session.namespace,
            all_namespaces=all_namespaces,
        )
    )
    client.session.connection.start(stream)
    printer = _Printer(as_json, all_namespaces)
    unheard: set[str] = set()
    while True:
        news, broke = _next(client, stream)
        if news is None:
            break
        if broke:
            unheard = set(printer.known)
        for record in news.groups:
            unheard.discard(record.placement_group_id)
            printer.show(record)
        # Groups that the opening list leaves out were removed while the stream was down.
        while news.caught_up and unheard:
            with suppress(NotFound):
                printer.show(find_group(client, unheard.pop()))
    if stream.error:
        raise stream.error


def _next(client: Client, stream: _Stream) -> tuple[pb.WatchPlacementGroupsResponse | None, bool]:
    """The next message, or None at the end, and whether the stream broke before it."""
    broke = False
    with output.LiveLine() as line:
        while True:
            try:
                news = stream.news.get(timeout=_QUIET_SECONDS)
            except Empty:
                if not client.session.connection.last_error:
                    line.show("watching; Ctrl-C ends it")
                continue
            if not isinstance(news, GcsError):
                return news, broke
            broke = True
            line.show(f"reconnecting: {news}")


class _Printer:
    """Prints what is new in each record."""

    def __init__(self, as_json: bool, namespaces: bool) -> None:
        self.known: dict[str, Record] = {}
        self._as_json, self._namespaces = as_json, namespaces

    def show(self, record: Record) -> None:
        before = self.known.pop(record.placement_group_id, None)
        if record.state != Record.REMOVED:
            self.known[record.placement_group_id] = record
        if before and before.revision == record.revision:
            return
        if self._as_json:
            output.print_json(record, indent=None)
            return
        title = f"{record.namespace}/" * self._namespaces + shapes.title(record)
        new = _event_count(record) - _event_count(before) if before else 0
        lines = [e.description for e in history_of(record)[-new:]] if new else []
        if not lines and (before is None or _standing(before) != _standing(record)):
            lines = [shapes.standing(record)]
        state = shapes.state(record)
        start = (text.moment(time.time()), title, state._replace(text=state.text.ljust(12)))
        output.table((), [(*start, line) for line in lines])


def _event_count(record: Record) -> int:
    return record.forgotten_events + len(record.history)


def _standing(record: Record) -> tuple[int, str]:
    return record.state, shapes.standing(record)
