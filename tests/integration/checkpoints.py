"""Work that appends to a shared file for ever, from a child that has left its session."""

import sys
from itertools import groupby

from tests.integration.marks import is_frozen

_WRITER = """
import os, sys, time
if os.fork():
    os.wait()
    sys.exit(1)
os.setsid()
file = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
while True:
    os.write(file, f"{os.getpid()} {time.monotonic()}\\n".encode())
    time.sleep(0.02)
"""


class Checkpoint:
    def __init__(self, path):
        path.touch()
        self._path = path
        self.command = [sys.executable, "-I", "-S", "-c", _WRITER, str(path)]

    def writers(self):
        """The id of each process that has written, and again if it wrote after another had."""
        return [int(pid) for pid, _ in groupby(pid for pid, _ in self._lines())]

    def written_at(self):
        return float(self._lines()[-1][1])

    def is_frozen(self):
        return is_frozen(self.writers()[-1])

    def _lines(self):
        return [line.split() for line in self._path.read_text().split("\n")[:-1]]
