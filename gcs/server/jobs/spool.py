"""What one daemon keeps on its own disk for jobs: their logs, and snapshots of their folders."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, Protocol, TypeVar

from gcs.server.engine import clock
from gcs.server.jobs.logs import Logs
from gcs.server.jobs.snapshots import Snapshots
from gcs.server.jobs.spool_file import SpoolFile
from gcs.server.settings import Settings
from gcs_common.model.errors import FailedPrecondition

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_INTERVAL = 10.0
_SHORTEST_INTERVAL = 0.1


class SpoolUsers(Protocol):
    """Says what must be kept. It is asked from the spool's thread."""

    def is_live(self, job_id: str) -> bool:
        """Whether a job has yet to end."""

    def needs_snapshot(self, snapshot_id: str) -> bool:
        """Whether a live job uses a snapshot."""

    def is_live_group(self, group_id: str) -> bool:
        """Whether a group has yet to be removed."""


class Spool:
    """One thread does all of its work, in order, so the daemon's loop never waits for output."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.users: SpoolUsers | None = None
        """The jobs of the latest term. A daemon that has never led has none."""
        self.host = socket.gethostname()
        self._settings = settings
        self._file = SpoolFile(folder / "spool.db", settings.spool_limit)
        self._thread = ThreadPoolExecutor(1, "gcs-spool")
        self.logs = Logs(self._file, lambda job: bool(self.users and self.users.is_live(job)))
        self.snapshots = Snapshots(
            self._file,
            self.logs,
            lambda snapshot: bool(self.users and self.users.needs_snapshot(snapshot)),
            lambda group: bool(self.users and self.users.is_live_group(group)),
        )

    @property
    def id(self) -> str:
        """Tells this spool from those of other daemons."""
        return self._file.id

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Have the thread do something, after all that it was given before."""
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._thread, lambda: work(*args, **kwargs))

    async def open(self) -> None:
        """Open the file if that is possible, and begin to move in the logs of format version 1."""
        for _ in range(2):  # The first try removes a damaged file.
            with suppress(FailedPrecondition):
                await self.run(self._file.shrink)
        for path in sorted(self._file.path.with_name("runs").glob("*.db")):
            self.run(self._adopt, path)

    async def maintain(self) -> None:
        """Apply retention and the budget until cancelled, on a standby as on a leader."""
        settings = self._settings
        shortest = min(settings.run_retention, settings.job_retention)
        while True:
            await asyncio.sleep(max(min(shortest / 10, _LONGEST_INTERVAL), _SHORTEST_INTERVAL))
            now = clock.now()
            with suppress(FailedPrecondition):
                while await self.run(self.logs.expire, now - shortest):
                    pass
                await self.run(self.snapshots.expire, now - settings.job_retention, now)
                await self.run(self._fit)
                while await self.run(self._file.shrink):
                    pass

    def close(self) -> None:
        """Finish what has been asked for, and close the file."""
        self._thread.submit(self._file.close)
        self._thread.shutdown()

    def _adopt(self, path: Path) -> None:
        with suppress(FailedPrecondition, OSError):
            self.logs.adopt(path)
            path.parent.rmdir()

    def _fit(self) -> None:
        with self._file.transaction() as db:
            self.logs.make_room(db, 0, self._file.budget())
