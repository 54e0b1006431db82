"""Passes the records that a commit changed to those who watch them, now or a little later."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeAlias

from gcs.core.state.events import Created
from gcs.server.auth.access import Call
from gcs.server.engine import pages
from gcs.server.engine.loop import Observer
from gcs.server.engine.state import Commit, DaemonState
from gcs_common.model.errors import Expired

Topic: TypeAlias = tuple[Literal["group", "namespace", "lease", "all"], str]
Sink: TypeAlias = Callable[[Sequence[bytes]], None]

EVERYTHING: Topic = ("all", "")

# Roughly what a remembered change costs, apart from its record.
_CHANGE_BYTES = 300


class _Past(NamedTuple):
    revision: int
    size: int
    changes: list[tuple[str, str, bytes]]
    """The id, namespace and record of each group."""


class Watches(Observer):
    """Who watches what, and the latest commits of this term."""

    def __init__(self, state: DaemonState, window_bytes: int) -> None:
        self._state = state
        self._sinks: dict[Topic, set[Sink]] = {}
        self._window: deque[_Past] = deque()
        self._room = window_bytes
        self._oldest = state.revision
        """Every change after this revision is in the window."""

    def add(self, call: Call, topic: Topic, sink: Sink) -> None:
        """Pass a topic's changes to a sink, a commit at a time, while the call lasts."""

        def remove() -> None:
            self._sinks[topic].discard(sink)
            if not self._sinks[topic]:
                del self._sinks[topic]

        self._sinks.setdefault(topic, set()).add(sink)
        call.on_close(remove)

    def since(self, revision: int, topic: Topic) -> list[tuple[int, list[bytes]]]:
        """Each later revision that changed a topic other than a lease, and its records."""
        if not self._oldest <= revision <= self._state.revision:
            raise Expired(
                f"after_revision: the daemon does not have the changes since {revision}; "
                "list again, or watch without it"
            )
        missed = []
        for past in takewhile(lambda past: past.revision > revision, reversed(self._window)):
            records = [
                record
                for group_id, namespace, record in past.changes
                if topic in (EVERYTHING, ("group", group_id), ("namespace", namespace))
            ]
            if records:
                missed.append((past.revision, records))
        return missed[::-1]

    def committed(self, commit: Commit) -> None:
        if not commit.groups:
            return
        batches: defaultdict[Sink, list[bytes]] = defaultdict(list)
        changes, size = [], 0
        for group, _, record, events in commit.groups:
            changes.append((group.id, group.namespace, record))
            size += len(record) + _CHANGE_BYTES
            topics: list[Topic] = [("group", group.id), ("namespace", group.namespace), EVERYTHING]
            if not (events and isinstance(events[0], Created)):  # Its creator has the reply.
                topics.append(("lease", group.lease_id))
            for topic in topics:
                for sink in self._sinks.get(topic, ()):
                    batches[sink].append(record)
        self._window.append(_Past(self._state.revision, size, changes))
        self._room -= size
        while self._room < 0:
            self._oldest, size, _ = self._window.popleft()
            self._room += size
        for sink, records in batches.items():
            sink(records)


def send_records(
    call: Call, response_type: Callable[..., Any], records: Sequence[bytes], revision: int
) -> None:
    """Stream the records of one revision."""
    for chunk, last in pages.chunks(records):
        call.send(pages.respond(chunk, response_type(revision=revision, caught_up=last)))
