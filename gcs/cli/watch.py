"""`gcs watch`."""

import time
from contextlib import suppress
from typing import Annotated, TypeVar

from gcs.cli import options, output, shapes, text
from gcs.cli.connection import Record, connected, find_group, group_argument
from gcs_client import Client, GcsError, NotFound, history_of
from gcs_common.transport.feed import Feed

T = TypeVar("T")

_QUIET_SECONDS = 1.0
_REOPEN_SECONDS = 0.25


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
    group_id = find_group(client, group).placement_group_id if group else ""
    printer = _Printer(as_json, all_namespaces)
    while True:
        feed = client.api.watch_groups(group_id, all_namespaces=all_namespaces)
        unheard = set(printer.known)
        try:
            while news := _next(feed):
                for record in news.groups:
                    unheard.discard(record.placement_group_id)
                    printer.show(record)
                # Groups that the opening list leaves out were removed while the stream was down.
                while news.caught_up and unheard:
                    with suppress(NotFound):
                        printer.show(find_group(client, unheard.pop()))
            return
        except GcsError as error:
            feed.close()
            if not error.retryable:
                raise
            with output.LiveLine() as line:
                line.show(f"reconnecting: {error}")
                time.sleep(_REOPEN_SECONDS)
                while (outage := client.api.outage) and outage.retryable:
                    time.sleep(_REOPEN_SECONDS)


def _next(feed: Feed[T]) -> T | None:
    """The next message, or None at the end."""
    with output.LiveLine() as line:
        while True:
            with suppress(TimeoutError):
                return feed.get(_QUIET_SECONDS)
            line.show("watching; Ctrl-C ends it")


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
