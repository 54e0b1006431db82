"""The folders in which work starts: the submitter's, a copy of a snapshot, or an empty one."""

import asyncio
import fcntl
import os
import secrets
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import structlog

from gcs.agent.execution import leftovers
from gcs.agent.execution.chunks import ChunkCache
from gcs_common.model.errors import FailedPrecondition, GcsError, quote
from gcs_common.transport.target import Target
from gcs_common.work.runs import check_folder
from gcs_protos.v1.work_pb2 import Folder

log = structlog.get_logger()

_PREFIX = "gcs-node-"
_TRIM_INTERVAL = 60.0


class Scratch:
    """An agent's private folder, under the one for temporary files."""

    def __init__(self, daemon: Target) -> None:
        self.disk = ThreadPoolExecutor(1, "gcs-files")
        self.disk.submit(_remove_abandoned)
        try:
            self.root = Path(tempfile.mkdtemp(prefix=_PREFIX))
        except OSError as error:
            raise FailedPrecondition(
                f"work needs a folder to write in; set TMPDIR: {error}"
            ) from None
        # The lock tells other agents, and systemd-tmpfiles, that the folder is in use.
        self._lock = os.open(self.root, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.chunks = ChunkCache(self.root / "chunks", daemon, self.disk)
        self.chunks.folder.mkdir()
        self.leftovers = leftovers.Leftovers(self.root)
        self._trim()

    def _trim(self) -> None:
        self.disk.submit(self.leftovers.trim)
        self._timer = asyncio.get_running_loop().call_later(_TRIM_INTERVAL, self._trim)

    def close(self) -> None:
        """Remove it."""
        self._timer.cancel()
        self.disk.shutdown(cancel_futures=True)
        leftovers.remove(self.root)
        os.close(self._lock)


class WorkFolder:
    """Where some work starts. If it is not `ready` at once, a callback says when it is."""

    def __init__(
        self, scratch: Scratch, wanted: Folder, token: str, on_ready: Callable[[], object]
    ) -> None:
        check_folder(wanted)
        self.ready = True
        self.note = ""
        """What may explain a failure of the work."""
        self.users = 0
        """The queues and workers that have it, if it is for tasks."""
        self._scratch, self._wanted = scratch, wanted
        self._own = scratch.root / f"work-{secrets.token_hex(8)}"
        self._used = self._entered = False
        self._unpacked_ns = 0
        self._error: Exception | None = None
        self._unpacking: asyncio.Task[None] | None = None
        if wanted.snapshot_id:
            self.ready, self._used = False, True
            self._unpacking = asyncio.create_task(self._unpack(token, on_ready))

    @property
    def failed(self) -> bool:
        """Whether its snapshot could not be had."""
        return self._error is not None

    def path(self) -> str:
        """The folder, or an error that says why there is none."""
        wanted = self._wanted
        if self._error is not None:
            raise FailedPrecondition(f"its workdir could not be unpacked: {self._error}")
        path = str(self._own / wanted.path) if wanted.snapshot_id else wanted.path
        if path and os.access(path, os.X_OK) and Path(path).is_dir():
            self._entered = True
            return path
        if wanted.snapshot_id:
            raise FailedPrecondition(f"its workdir has no folder {quote(wanted.path)}")
        if wanted.required:
            raise FailedPrecondition(
                f"the node has no folder {quote(path)} that it may enter; --workdir sends one"
            )
        # Any folder with files in it might hold an old script of the same name.
        self._own.mkdir(exist_ok=True)
        self._used = self._entered = True
        if path:
            self.note = (
                f"the node has no folder {quote(path)}, so it started in an empty one; "
                "--workdir sends your files"
            )
        return str(self._own)

    def use(self) -> Callable[..., None]:
        """Count a user, until the result is called."""

        def leave(*_: object) -> None:
            self.users -= 1

        self.users += 1
        return leave

    def close(self) -> asyncio.Future[str] | None:
        """Remove whatever was made for the work. If it wrote there, the result says so."""
        if self._unpacking is not None:
            self._unpacking.cancel()
        used, self._used = self._used, False
        with suppress(RuntimeError):  # The agent is stopping, and removes everything.
            if used and self._entered:
                # Not on the disk's thread, where it might wait for another job's files.
                return asyncio.get_running_loop().run_in_executor(None, self._keep_written)
            if used:
                self._scratch.disk.submit(leftovers.remove, self._own)
        return None

    def _keep_written(self) -> str:
        written = leftovers.written_since(self._own, self._unpacked_ns)
        with suppress(RuntimeError):
            self._scratch.disk.submit(self._scratch.leftovers.keep, self._own, written)
        if not written:
            return ""
        log.info("keeping files that work wrote", folder=str(self._own), files=len(written))
        largest = os.path.relpath(max(written, key=written.__getitem__), self._own)
        return (
            f"it wrote {quote(largest)}{f' and {len(written) - 1:,} more' * (len(written) > 1)} "
            f"in its temporary folder, {socket.gethostname()}:{self._own}. What it wrote stays "
            f"there for up to {leftovers.KEPT_DAYS} days, while the agent runs and has room"
        )

    async def _unpack(self, token: str, on_ready: Callable[[], object]) -> None:
        try:
            await self._scratch.chunks.unpack(self._wanted.snapshot_id, token, self._own)
            os.utime(self._own)  # The file system's own clock, which may not be this machine's.
            self._unpacked_ns = self._own.stat().st_ctime_ns
        except (GcsError, OSError) as error:
            self._error = error
        self.ready = True
        on_ready()


def _remove_abandoned() -> None:
    """Remove what this user's killed agents have left."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/chunks"):
        with suppress(OSError):
            descriptor = os.open(marker.parent, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_uid == os.geteuid():
                    leftovers.remove(marker.parent)
            finally:
                os.close(descriptor)
