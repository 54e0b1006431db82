"""Nameless files, through which the agent tells its processes things."""

import io
import math
import os
import sys
import tempfile

from gcs_protos.v1.work_pb2 import Roster


def roster_file(roster: Roster) -> io.FileIO:
    """A roster as a file. In a variable, its secret would show in logs of `env`."""
    file = nameless_file("gcs-roster")
    file.write(roster.SerializeToString())
    return file


class DeadlineFile:
    """Holds the time at which each shim freezes its work, even if the agent hangs."""

    def __init__(self) -> None:
        self._file = nameless_file("gcs-deadline")
        self.descriptor = self._file.fileno()
        self.close = self._file.close
        self.set(math.inf)

    def set(self, deadline: float) -> None:
        """Move it to a time on the monotonic clock."""
        milliseconds = int(min(max(deadline * 1000, 0), 1 << 62))
        os.pwrite(self._file.fileno(), milliseconds.to_bytes(8, sys.byteorder), 0)


def nameless_file(label: str) -> io.FileIO:
    """A file that goes when it is closed, and that processes open through /proc."""
    if hasattr(os, "memfd_create"):  # It works on a full disk, but conda-forge's 3.11 lacks it.
        return io.FileIO(os.memfd_create(label), "w")
    return tempfile.TemporaryFile(buffering=0)
