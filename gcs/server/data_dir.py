"""The folder that one daemon owns: its lock, and the files that it leaves for its owner."""

import fcntl
from pathlib import Path
from typing import IO

from gcs.store.files import write_private
from gcs_common.model.errors import FailedPrecondition
from gcs_common.transport import local

_LOCK_FILE = "daemon.lock"


class DataDir:
    """A data folder, locked for as long as this is open."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        try:
            if not self.path.exists():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                # So that the cluster's keys go into no commit, and no job's workdir.
                self.write(".gitignore", b"*\n")
            lock = _try_lock(self.path)
        except OSError as error:
            raise FailedPrecondition(f"cannot use {self.path} for data: {error.strerror}") from None
        if lock is None:
            raise FailedPrecondition(
                f"another daemon is using {self.path}. Stop it, or choose another --data-dir"
            )
        self._lock = lock

    @property
    def database(self) -> Path:
        """The SQLite file."""
        return self.path / "gcs.db"

    def write(self, name: str, content: bytes) -> None:
        """Replace a file in one step, readable by its owner alone."""
        write_private(self.path / name, content)

    def become_local(self) -> None:
        """Point this user's programs here, unless they already have a running daemon."""
        link = local.local_link()
        current = link.resolve()
        if current == self.path:
            return
        if (current / _LOCK_FILE).exists():
            if (lock := _try_lock(current)) is None:
                raise FileExistsError(f"the daemon in {current} is running")
            lock.close()
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(self.path)

    def close(self) -> None:
        """Let another daemon have the folder."""
        self._lock.close()


def _try_lock(folder: Path) -> IO[str] | None:
    file = (folder / _LOCK_FILE).open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
