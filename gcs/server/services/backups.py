"""The handlers of `BackupService`."""

import asyncio
from collections.abc import Iterator
from functools import partial
from itertools import chain

from gcs.server.auth.access import Call
from gcs.server.engine import clock, pages
from gcs.server.engine.loop import Loop
from gcs.server.recovery.quarantine import Quarantine
from gcs.server.telemetry import audit
from gcs.store import FORMAT_VERSION, JobQuery, Store, StoreError, Table
from gcs_common.model import limits
from gcs_common.model.errors import Overloaded
from gcs_protos.v1 import backup_service_pb2 as pb

_BACKUPS_AT_ONCE = 2
_JOBS_AT_ONCE = 1000


class BackupService:
    """Copies the store, and lists and releases the nodes in quarantine."""

    def __init__(
        self, loop: Loop, store: Store, quarantine: Quarantine, listings: pages.Listings
    ) -> None:
        self._loop = loop
        self._store = store
        self._quarantine = quarantine
        self._listings = listings
        self._senders: dict[Call, asyncio.Task[None]] = {}

    def take_backup(self, call: Call, request: pb.TakeBackupRequest) -> None:
        if len(self._senders) >= _BACKUPS_AT_ONCE:
            raise Overloaded(f"{_BACKUPS_AT_ONCE} backups are being taken")
        # Commits run on this thread too, so none comes between these reads.
        rows = [
            row
            for table in Table
            if table not in (Table.TOKENS, Table.ENDED_JOBS, Table.EVENTS)
            for row in _encode(table, self._store.read(table))
        ]
        ended = self._store.find_jobs(JobQuery(_JOBS_AT_ONCE))
        facts = pb.TakeBackupResponse(
            format_version=FORMAT_VERSION, term=self._loop.state.term, time=clock.now()
        )
        audit.record([(call, request, ())])
        parts = chain([rows], self._settled(ended, self._loop.state.events.end))
        self._senders[call] = asyncio.create_task(self._send(call, parts, facts))
        call.on_close(lambda: self._senders.pop(call).cancel())

    def list_quarantined_nodes(self, call: Call, request: pb.ListQuarantinedNodesRequest) -> None:
        def snapshot() -> list[bytes]:
            return [node.SerializeToString() for node in self._quarantine.nodes()]

        response_type, revision = pb.ListQuarantinedNodesResponse, self._loop.state.revision
        call.finish(self._listings.page(request, response_type, None, snapshot, revision))

    def release_nodes(self, call: Call, request: pb.ReleaseNodesRequest) -> None:
        limits.check_count(len(request.node_ids), limits.NODES, "nodes", "node_ids")
        release = partial(self._quarantine.release, request.node_ids)
        self._loop.write(
            call, request, request.request_id, release, lambda _: pb.ReleaseNodesResponse()
        )

    async def _send(
        self, call: Call, parts: Iterator[list[bytes]], facts: pb.TakeBackupResponse
    ) -> None:
        try:
            for rows in parts:
                for chunk, _ in pages.chunks(rows):
                    call.send(pages.respond(chunk, facts))
                    await call.drained()
                await asyncio.sleep(0)
        except StoreError as error:
            call.fail(error)
        else:
            call.finish()

    def _settled(self, ended: list[tuple[int, bytes]], events_end: int) -> Iterator[list[bytes]]:
        """Ended jobs and events never change, so the older ones are read as the daemon goes on."""
        while ended:
            yield _encode(Table.ENDED_JOBS, ended)
            ended = self._store.find_jobs(JobQuery(_JOBS_AT_ONCE, before=ended[-1][0]))
        log = self._loop.state.events
        while events_end > log.start:
            rows, events_end = log.before(events_end)
            yield _encode(Table.EVENTS, rows)


def _encode(table: Table, rows: list[tuple[int, bytes]]) -> list[bytes]:
    return [pb.BackupRecord(table=table, key=k, record=r).SerializeToString() for k, r in rows]
