"""Serves versioned views of demand and nodes, at once or when they next change."""

import asyncio
from collections.abc import Iterator

from gcs.server.auth.access import Call
from gcs.server.engine import clock, pages
from gcs.server.engine.loop import Observer
from gcs.server.engine.state import Commit, DaemonState
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.records_pb2 import EncodedRecords


class Polls(Observer):
    """Keeps the long polls that wait for a change. With none, a commit costs nothing here."""

    def __init__(self, state: DaemonState, cluster_id: str) -> None:
        self._state = state
        self._cluster_id = cluster_id
        self._waiting: dict[Call, asyncio.TimerHandle] = {}
        self._awaited = 0
        """The version that all of the waiting calls have."""
        self._sending: set[asyncio.Task[None]] = set()

    @property
    def version(self) -> int:
        """Both terms only grow, and the first leaps ahead at each restart."""
        return self._state.revision + self._state.scheduler.unstored_changes

    def poll(self, call: Call, known_version: int, wait_seconds: float) -> None:
        """Answer with a view that is newer than the caller's, or say that there is none."""
        if known_version != self.version:
            self._send([call])
        elif not wait_seconds:
            self._send_unchanged(call)
        else:
            timer = asyncio.get_running_loop().call_later(wait_seconds, self._send_unchanged, call)
            self._waiting[call], self._awaited = timer, known_version
            call.on_close(lambda: self._waiting.pop(call, timer).cancel())

    def committed(self, commit: Commit) -> None:
        if self._waiting and self._awaited != self.version:
            calls, self._waiting = self._waiting, {}
            for timer in calls.values():
                timer.cancel()
            self._send(list(calls))

    def _header(self) -> PollClusterResponse:
        return PollClusterResponse(
            version=self.version, time=clock.now(), cluster_id=self._cluster_id
        )

    def _send_unchanged(self, call: Call) -> None:
        call.finish(self._header())

    def _send(self, calls: list[Call]) -> None:
        header, scheduler = self._header(), self._state.scheduler
        requests, nodes = scheduler.demand(header.time), self._state.node_records()
        rest = [part.SerializeToString() for part in scheduler.nodes.conditions()]
        for call in calls:
            task = asyncio.create_task(_stream(call, _parts(header, requests, nodes, rest)))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)


def _parts(
    header: PollClusterResponse, requests: list[bytes], nodes: list[bytes], rest: list[bytes]
) -> Iterator[bytes]:
    for chunk, _ in pages.chunks(requests):
        yield pages.respond(chunk, header)
    fields = [
        EncodedRecords(other_records=run).SerializeToString() for run, _ in pages.chunks(nodes)
    ]
    for chunk, _ in pages.chunks(fields + rest):
        yield b"".join([*chunk, header.SerializeToString()])


async def _stream(call: Call, parts: Iterator[bytes]) -> None:
    """Encode no faster than the caller reads, so that a large view is never queued whole."""
    for part in parts:
        if call.closed:
            return
        call.send(part)
        await call.drained()
    call.finish()
