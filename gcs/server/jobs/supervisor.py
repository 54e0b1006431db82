"""Supervises one detached run, on a thread of its own, with the code that a client would use."""

import sqlite3
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import structlog

from gcs.server.engine import clock
from gcs.server.jobs.log import RunLog
from gcs_common.model.errors import ClientClosed, GcsError
from gcs_common.transport.trust import Token
from gcs_common.work.exits import exit_code_of
from gcs_common.work.gang import GangSupervisor, RunObserver
from gcs_common.work.view import GroupView
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.run_service_pb2 import RunLogEntry, RunResult
from gcs_protos.v1.storage_pb2 import StoredRun
from gcs_protos.v1.task_service_pb2 import LaunchRanksResponse
from gcs_protos.v1.work_pb2 import RunProgress

log = structlog.get_logger()

Save = Callable[[StoredRun, Callable[[], object]], object]
"""Stores a run from any thread, and calls back once that is durable."""


class Supervisor(RunObserver):
    """The ranks outlast it, and the next term's supervisor takes them up where they are."""

    def __init__(self, run: StoredRun, record: bytes, token: Token, path: Path, save: Save) -> None:
        self._run = StoredRun()
        self._run.CopyFrom(run)
        self._view = GroupView(PlacementGroupTableData.FromString(record))
        self._path = path
        self._save = save
        self._log: RunLog | None = None
        self._log_failed = self._abandoned = False
        self._saved = threading.Event()
        self._view.freshen()
        self.follow(record)
        threading.Thread(target=self._supervise, args=[token], name="gcs-run", daemon=True).start()

    def follow(self, record: bytes) -> None:
        """Take a committed record of the group."""
        self._view.update(PlacementGroupTableData.FromString(record))

    def abandon(self) -> None:
        """Leave the ranks to themselves."""
        self._abandoned = True
        self._saved.set()
        self._view.end(ClientClosed("the daemon's term has ended"))

    def say(self, level: int, text: str) -> None:
        self._append([RunLogEntry(remark=text)])

    def waiting(self) -> None:
        state = PlacementGroupTableData.State.Name(self._view.record.state)
        self._append([RunLogEntry(remark=f"waiting for a placement; the group is {state}")])

    def progressed(self, progress: RunProgress) -> None:
        self._run.progress.CopyFrom(progress)
        self._store()

    def cursor(self, node_id: str) -> int:
        with suppress(sqlite3.Error):
            return self._log.cursor(self._source(node_id)) if self._log else 0
        return 0

    def news(self, node_id: str, news: LaunchRanksResponse) -> None:
        if news.output:
            entries = (RunLogEntry(output=output) for output in news.output)
            self._append(entries, self._source(node_id), news.cursor)

    def ended(self, error: Exception | None) -> None:
        failure = str(error or "")
        result = RunResult(exit_code=exit_code_of(error), failure=failure, end_time=clock.now())
        self._run.result.CopyFrom(result)
        self._run.ClearField("spec")  # Its variables may hold the user's secrets.
        self._store()

    def _supervise(self, token: Token) -> None:
        with ExitStack() as stack:
            try:
                self._log = stack.enter_context(closing(RunLog(self._path)))
            except (OSError, sqlite3.Error) as error:
                self._report(error)
            run = StoredRun()
            run.CopyFrom(self._run)
            try:
                GangSupervisor(self._view, token, run.spec, self, run.progress).run()
            except GcsError:
                pass  # `ended` has recorded it, unless the run goes on in the next term.
            except Exception:
                log.exception("a run's supervisor failed", group=self._view.id)

    def _source(self, node_id: str) -> str:
        return f"{self._run.progress.launch}/{node_id}"

    def _store(self) -> None:
        self._saved.clear()
        if not self._abandoned:
            self._save(StoredRun.FromString(self._run.SerializeToString()), self._saved.set)
            self._saved.wait()
        if self._abandoned:
            raise ClientClosed("the daemon's term has ended")

    def _append(self, entries: Iterable[RunLogEntry], source: str = "", cursor: int = 0) -> None:
        # A full disk costs output, and not the run.
        try:
            if self._log is not None and not self._abandoned:
                self._log.append(entries, source, cursor)
        except sqlite3.Error as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        if not self._log_failed:
            self._log_failed = True
            log.error("cannot keep a run's output", group=self._view.id, cause=str(error))
