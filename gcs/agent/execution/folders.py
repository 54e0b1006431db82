"""The folders in which work starts: the submitter's, a copy of a snapshot, or an empty one."""

import asyncio
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gcs.agent.execution.chunks import ChunkCache
from gcs_common.model.errors import FailedPrecondition, GcsError, quote
from gcs_common.transport.target import Target
from gcs_common.work.runs import check_folder
from gcs_protos.v1.work_pb2 import Folder

_PREFIX = "gcs-node-"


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

    def close(self) -> None:
        """Remove it."""
        self.disk.shutdown(cancel_futures=True)
        _remove(self.root)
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
        self._used = False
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
            return path
        if wanted.snapshot_id:
            raise FailedPrecondition(f"its workdir has no folder {quote(wanted.path)}")
        if wanted.required:
            raise FailedPrecondition(
                f"the node has no folder {quote(path)} that it may enter; --workdir sends one"
            )
        # Any folder with files in it might hold an old script of the same name.
        self._own.mkdir(exist_ok=True)
        self._used = True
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

    def close(self) -> None:
        """Remove whatever was made for the work, and all that it wrote there."""
        if self._unpacking is not None:
            self._unpacking.cancel()
        if self._used:
            self._used = False
            with suppress(RuntimeError):  # The agent is stopping, and removes everything.
                self._scratch.disk.submit(_remove, self._own)

    async def _unpack(self, token: str, on_ready: Callable[[], object]) -> None:
        try:
            await self._scratch.chunks.unpack(self._wanted.snapshot_id, token, self._own)
        except (GcsError, OSError) as error:
            self._error = error
        self.ready = True
        on_ready()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Some tools, such as Go's, leave folders that are read-only.
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Remove what this user's killed agents have left."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/chunks"):
        with suppress(OSError):
            descriptor = os.open(marker.parent, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_uid == os.geteuid():
                    _remove(marker.parent)
            finally:
                os.close(descriptor)
