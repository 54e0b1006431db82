"""Jobs' output, as pages of entries. A place in a log is the number of bytes before it."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from gcs.server.jobs.spool_file import SpoolFile
from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1.run_service_pb2 import ReadRunLogRequest, ReadRunLogResponse, RunLogEntry

_LOG_BYTES = 256 << 20
_SMALL_BYTES = 1 << 20
_PAGE_BYTES = 1 << 19
_LARGE = f"FROM logs INDEXED BY logs_large WHERE size > {_SMALL_BYTES}"
_DROPPED_AT_ONCE = 1000


class Excerpt(NamedTuple):
    """Part of a log."""

    entries: list[RunLogEntry]
    end: int
    more: bool


class Logs:
    """Runs on the spool's thread. Output that there is no room for is counted, and dropped."""

    def __init__(self, file: SpoolFile, is_live: Callable[[str], bool]) -> None:
        self._file, self._is_live = file, is_live
        self._unwritten: Counter[str] = Counter()

    def append(self, job: str, page: bytes, now: float, source: str = "", cursor: int = 0) -> int:
        """Add an encoded page, and with it how far its source has been read. Returns its end."""
        with suppress(FailedPrecondition), self._file.transaction() as db:
            budget = self._file.budget()
            end = self._insert(db, job, page, now) if self.make_room(db, len(page), budget) else 0
            db.execute("REPLACE INTO cursors VALUES (?, ?, ?)", [job, source, cursor])
            # No one job may push out the output of all others.
            self._trim(db, job, min(_LOG_BYTES, budget // 4))
            db.commit()
            if end:
                del self._unwritten[job]
                return end
        self._unwritten[job] += len(page)
        return 0

    def cursors(self, jobs: Iterable[str]) -> dict[tuple[str, str], int]:
        """How far each source of some jobs has been read."""
        query = "SELECT source, cursor FROM cursors WHERE job = ?"
        with suppress(FailedPrecondition), self._file.transaction() as db:
            return {(job, s): cursor for job in jobs for s, cursor in db.execute(query, [job])}
        return {}

    def read(self, job: str, after: int | None, wanted: ReadRunLogRequest) -> Excerpt | None:
        """The wanted entries after a place, or from the start. None if there is no such log."""
        try:
            return self._read(job, after, wanted)
        except FailedPrecondition as error:  # An attached job would end with its reader.
            remark = RunLogEntry(remark=f"output is missing here: {error}", gap=True)
            return Excerpt([remark] * (after is None), after or 0, more=False)

    def _read(self, job: str, after: int | None, wanted: ReadRunLogRequest) -> Excerpt | None:
        with self._file.transaction() as db:
            end = self._file.value("SELECT end FROM logs WHERE job = ?", job)
            if end is None and not self._unwritten[job]:
                return None
            skip, end = 0, end or 0
            if after is None and wanted.HasField("tail"):
                after, skip = self._find_tail(db, job, end, wanted)
            entries, after, size = [], after or 0, 0
            query = "SELECT end, page FROM pages WHERE job = ? AND end > ? ORDER BY end"
            with closing(db.execute(query, [job, after])) as rows:
                for page_end, page in rows:
                    entries += _gap(page_end - len(page) - after)
                    entries += _without_lines(skip, _select(page, wanted))
                    after, size, skip = page_end, size + len(page), 0
                    if size > _PAGE_BYTES:
                        return Excerpt(entries, after, more=True)
            end += self._unwritten[job]
            return Excerpt([*entries, *_gap(end - after)], max(end, after), more=False)

    def make_room(self, db: sqlite3.Connection, size: int, budget: int) -> bool:
        """Drop old output until there is room for so many more bytes, and say whether there is."""
        file = self._file
        if file.used() + size <= budget:
            return True
        target = budget - budget // 32 - size  # A little more, so that this is seldom needed.
        large = db.execute(f"SELECT job, size {_LARGE} ORDER BY written").fetchall()
        # Long logs lose their beginnings before short ones go altogether.
        spare = sum(held for _, held in large) - budget // 4
        for job, held in large:
            if (cut := min(file.used() - target + _PAGE_BYTES, held - _SMALL_BYTES, spare)) > 0:
                self._trim(db, job, held - cut)
                spare -= cut
        oldest = "SELECT job FROM logs WHERE size ORDER BY written LIMIT 1"
        while file.used() + size > budget and (job := file.value(oldest)):
            self._trim(db, job, 0)
            if not self._is_live(job):
                self._delete(db, job)
        return file.used() + size <= budget

    def expire(self, before: float) -> bool:
        """Drop some logs that were last written before a time, and say whether there are more."""
        with self._file.transaction() as db:
            rows = db.execute("SELECT job FROM logs WHERE written < ?", [before])
            due = (job for (job,) in rows if not self._is_live(job))
            jobs = [job for job, _ in zip(due, range(_DROPPED_AT_ONCE), strict=False)]
            rows.close()
            for job in jobs:
                self._delete(db, job)
        return len(jobs) == _DROPPED_AT_ONCE

    def adopt(self, path: Path) -> None:
        """Move in the file that format version 1 kept a run's output in."""
        job, written = path.stem, path.stat().st_mtime
        with self._file.transaction() as db:
            self._delete(db, job)
        cursors, last = [], 0
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as old:
            cursors = old.execute("SELECT ?, source, cursor FROM cursors", [job]).fetchall()
            for end, page in old.execute("SELECT end, chunk FROM chunks ORDER BY end"):
                self._unwritten[job] += end - len(page) - last
                self.append(job, page, written)
                last = end
        with self._file.transaction(sync=True) as db:
            db.executemany("REPLACE INTO cursors VALUES (?, ?, ?)", cursors)
        for each in path.parent.glob(f"{path.name}*"):
            each.unlink()

    def _insert(self, db: sqlite3.Connection, job: str, page: bytes, now: float) -> int:
        db.execute(
            "INSERT INTO logs VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT (job) DO UPDATE SET end = end + ?2, size = size + ?3, written = ?4",
            [job, self._unwritten[job] + len(page), len(page), now],
        )
        end = int(self._file.value("SELECT end FROM logs WHERE job = ?", job))
        db.execute("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", [job, end, page])
        return end

    def _trim(self, db: sqlite3.Connection, job: str, keep: int) -> None:
        """Drop the pages of a log that end more than so many bytes before it does."""
        row = db.execute("SELECT end FROM logs WHERE job = ? AND size > ?", [job, keep]).fetchone()
        if row:
            due, values = "FROM pages WHERE job = ?1 AND end <= ?2", [job, row[0] - keep]
            freed = f"SELECT coalesce(sum(length(page)), 0) {due}"
            db.execute(f"UPDATE logs SET size = size - ({freed}) WHERE job = ?1", values)
            db.execute(f"DELETE {due}", values)

    def _delete(self, db: sqlite3.Connection, job: str) -> None:
        for table in ("logs", "pages", "cursors"):
            db.execute(f"DELETE FROM {table} WHERE job = ?", [job])
        del self._unwritten[job]

    def _find_tail(
        self, db: sqlite3.Connection, job: str, end: int, wanted: ReadRunLogRequest
    ) -> tuple[int, int]:
        """The start of the page where the last lines begin, and the lines to skip in it."""
        if not wanted.tail:
            return end, 0
        lacking = None
        query = "SELECT end, page FROM pages WHERE job = ? ORDER BY end DESC"
        with closing(db.execute(query, [job])) as rows:
            for page_end, page in rows:
                if not (text := b"".join(entry.output.lines for entry in _select(page, wanted))):
                    continue
                # They begin after a line feed. A progress bar's redraws are all one line.
                lacking = (lacking or wanted.tail + text.endswith(b"\n")) - text.count(b"\n")
                if lacking <= 0:
                    return page_end - len(page), 1 - lacking
        return 0, 0


def _select(page: bytes, wanted: ReadRunLogRequest) -> Iterator[RunLogEntry]:
    for entry in ReadRunLogResponse.FromString(page).entries:
        other_attempt = wanted.HasField("attempt") and entry.attempt != wanted.attempt
        other_rank = wanted.HasField("rank") and entry.output.rank != wanted.rank
        if not (other_attempt or (other_rank and entry.HasField("output"))):
            yield entry


def _without_lines(count: int, entries: Iterable[RunLogEntry]) -> Iterator[RunLogEntry]:
    for entry in entries:
        if count:
            *skipped, rest = entry.output.lines.split(b"\n", count)
            if (count := count - len(skipped)) or not rest:
                continue
            entry.output.lines = rest
        yield entry


def _gap(size: int) -> list[RunLogEntry]:
    remark = f"{size:,} bytes of output were dropped here, for lack of room"
    return [RunLogEntry(remark=remark, gap=True)] if size > 0 else []
