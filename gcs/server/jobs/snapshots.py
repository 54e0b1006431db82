"""Snapshots of folders, by content. Those of one namespace share their chunks."""

import sqlite3
from collections.abc import Callable, Sequence

from gcs.server.jobs.logs import Logs
from gcs.server.jobs.spool_file import SpoolFile
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from gcs_common.work.manifest import BATCH_BYTES, CHUNK_BYTES, MISSING, digest_of, parse_manifest
from gcs_protos.v1.run_service_pb2 import PutSnapshotResponse, ReadSnapshotResponse
from gcs_protos.v1.work_pb2 import Manifest

_FRESH_SECONDS = 600.0
"""How long a snapshot is safe without a user, so that its upload can end and its job begin."""
_THIS = "WHERE namespace = ? AND id = ?"
_CHUNK = "WHERE namespace = ? AND digest = ?"


class Snapshots:
    """Runs on the spool's thread. They take at most half of its budget, and logs have the rest."""

    def __init__(
        self,
        file: SpoolFile,
        logs: Logs,
        has_job: Callable[[str], bool],
        is_live_group: Callable[[str], bool],
    ) -> None:
        """A snapshot stays while a live job has it, or a group that it was sent for is live."""
        self._file, self._logs = file, logs
        self._has_job, self._is_live_group = has_job, is_live_group

    def put(self, namespace: str, encoded: bytes, group_id: str, now: float) -> PutSnapshotResponse:
        """Set room aside for a snapshot, and say what it lacks. Once whole, it is durable."""
        key, value = (namespace, digest_of(encoded).hex()), self._file.value
        sizes = _chunk_sizes(parse_manifest(encoded))
        with self._file.transaction(sync=True) as db:
            if value(f"SELECT 1 FROM snapshots {_THIS}", *key) is None:
                self._add(db, key, encoded, sizes, now)
            absent = f"SELECT content IS NULL FROM chunks {_CHUNK}"
            missing = [digest for digest in sizes if value(absent, namespace, digest)]
            db.execute(
                f"UPDATE snapshots SET used = ?, whole = ? {_THIS}", [now, not missing, *key]
            )
            if group_id:
                groups = {group_id, *filter(self._is_live_group, self._groups(db, *key))}
                db.execute(f"DELETE FROM snapshot_groups {_THIS}", key)
                rows = [(*key, group) for group in groups]
                db.executemany("INSERT INTO snapshot_groups VALUES (?, ?, ?)", rows)
        return PutSnapshotResponse(snapshot_id=key[1], missing=missing, namespace=namespace)

    def put_chunks(self, namespace: str, contents: Sequence[bytes]) -> None:
        """Keep those of some chunks that a snapshot lacks."""
        with self._file.transaction() as db:
            if not self._logs.make_room(db, sum(map(len, contents)), self._file.budget()):
                raise FailedPrecondition("workdir: the daemon's disk has no room for it")
            for content in contents:
                key = (namespace, digest_of(content))
                size = self._file.value(
                    f"SELECT size FROM chunks {_CHUNK} AND content IS NULL", *key
                )
                if size not in (None, len(content)):
                    raise InvalidArgument("chunks: one is not as long as its manifest says")
                if size is not None:
                    db.execute(
                        f"UPDATE chunks SET content = ? {_CHUNK}", [_keep(db, content), *key]
                    )

    def touch(self, namespace: str, snapshot_id: str, now: float) -> bool:
        """Note that a snapshot is about to be used, and say whether it is there."""
        with self._file.transaction() as db:
            update = f"UPDATE snapshots SET used = ? {_THIS} AND whole"
            return bool(db.execute(update, [now, namespace, snapshot_id]).rowcount)

    def read(
        self,
        namespace: str,
        snapshot_id: str,
        digests: Sequence[bytes],
        group_id: str | None = None,
    ) -> ReadSnapshotResponse:
        """The manifest, or else a message's worth of chunks. A group gets what was sent for it."""
        with self._file.transaction() as db:
            row = self._file.value(
                f"SELECT manifest FROM snapshots {_THIS} AND whole", namespace, snapshot_id
            )
            if row is None:
                raise NotFound(MISSING)
            if group_id is not None and group_id not in self._groups(db, namespace, snapshot_id):
                raise PermissionDenied("a group's secret is good for that group's files alone")
            if not digests:
                return ReadSnapshotResponse(manifest=self._content(row))
            response, size = ReadSnapshotResponse(), 0
            for digest in digests:
                row = self._file.value(f"SELECT content FROM chunks {_CHUNK}", namespace, digest)
                response.chunks.append(content := self._content(row))
                if (size := size + len(content) + 100) > BATCH_BYTES:
                    break
            return response

    def expire(self, before: float, now: float) -> None:
        """Drop those that were last used before a time, and any for which there is no room now."""
        with self._file.transaction() as db:
            self._drop_unneeded(db, now, before)

    def _add(
        self,
        db: sqlite3.Connection,
        key: tuple[str, str],
        encoded: bytes,
        sizes: dict[bytes, int],
        now: float,
    ) -> None:
        row = [*key, now, _keep(db, encoded), len(encoded)]
        db.execute("INSERT INTO snapshots VALUES (?, ?, ?, 0, ?, ?)", row)
        db.executemany(
            "INSERT INTO chunks VALUES (?, ?, ?, 1, NULL) "
            "ON CONFLICT (namespace, digest) DO UPDATE SET users = users + 1",
            [(key[0], *chunk) for chunk in sizes.items()],
        )
        if not self._drop_unneeded(db, now):
            raise FailedPrecondition(
                f"workdir: its {sum(sizes.values()):,} bytes do not fit. The daemon has "
                f"{self._file.budget() // 2:,} for all snapshots that are in use, or were in the "
                f"last {_FRESH_SECONDS / 60:g} minutes: half of its spool_limit, or a quarter of "
                "its disk's room"
            )

    def _drop_unneeded(self, db: sqlite3.Connection, now: float, before: float = 0) -> bool:
        """Say whether the rest are within their half of the budget."""
        sums = "SELECT (SELECT total(size) FROM chunks) + (SELECT total(size) FROM snapshots)"
        excess = self._file.value(sums) - self._file.budget() // 2
        query = "SELECT namespace, id, used, manifest FROM snapshots WHERE used < ?"
        latest = now - _FRESH_SECONDS if excess > 0 else before
        for namespace, id_, used, row in db.execute(f"{query} ORDER BY used", [latest]).fetchall():
            unwanted = (excess > 0 or used < before) and not self._has_job(id_)
            if unwanted and not any(map(self._is_live_group, self._groups(db, namespace, id_))):
                excess -= self._drop(db, namespace, id_, row)
        return bool(excess <= 0)

    def _groups(self, db: sqlite3.Connection, namespace: str, snapshot_id: str) -> list[str]:
        query = f"SELECT group_id FROM snapshot_groups {_THIS}"
        return [group for (group,) in db.execute(query, [namespace, snapshot_id])]

    def _drop(self, db: sqlite3.Connection, namespace: str, snapshot_id: str, row: int) -> int:
        """Returns the bytes that this frees."""
        encoded = self._content(row)
        freed, rows = len(encoded), [row]
        for digest in _chunk_sizes(Manifest.FromString(encoded)):
            db.execute(f"UPDATE chunks SET users = users - 1 {_CHUNK}", key := (namespace, digest))
            unused = f"FROM chunks {_CHUNK} AND NOT users"
            for size, content in db.execute(f"SELECT size, content {unused}", key).fetchall():
                db.execute(f"DELETE {unused}", key)
                freed += size
                rows.append(content)
        db.executemany("DELETE FROM contents WHERE id = ?", zip(rows))
        for table in ("snapshots", "snapshot_groups"):
            db.execute(f"DELETE FROM {table} {_THIS}", [namespace, snapshot_id])
        return freed

    def _content(self, row: int | None) -> bytes:
        if (content := self._file.value("SELECT content FROM contents WHERE id = ?", row)) is None:
            raise NotFound(MISSING)
        return bytes(content)


def _keep(db: sqlite3.Connection, content: bytes) -> int | None:
    return db.execute("INSERT INTO contents VALUES (NULL, ?)", [content]).lastrowid


def _chunk_sizes(manifest: Manifest) -> dict[bytes, int]:
    return {
        digest: min(CHUNK_BYTES, entry.size - index * CHUNK_BYTES)
        for entry in manifest.entries
        for index, digest in enumerate(entry.chunks)
    }
