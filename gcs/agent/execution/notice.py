"""The flag behind `context().notice`."""

import io
import os


class NoticeFlag:
    """A pipe that holds a byte while a notice is in force. Processes open it through /proc."""

    def __init__(self) -> None:
        self._reader, self._writer = map(io.FileIO, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC), "rw")
        self._is_set = False

    def set(self, is_set: bool) -> None:
        """Raise or lower the flag."""
        if is_set != self._is_set and not self._reader.closed:
            self._is_set = is_set
            if is_set:
                self._writer.write(b"!")
            else:
                self._reader.read(1)

    def variables(self, roster: io.FileIO) -> dict[str, str]:
        """The variables through which a process finds this flag, and its barrier."""
        return {
            "GCS_AGENT_FILES": f"/proc/{os.getpid()}/fd",
            "GCS_NOTICE_FILE": str(self._reader.fileno()),
            "GCS_ROSTER_FILE": str(roster.fileno()),
        }

    def close(self) -> None:
        """Free the pipe, once no process is left."""
        self._reader.close()
        self._writer.close()
