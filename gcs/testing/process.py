"""A `gcs` command running as a child process."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gcs_common.model.errors import FailedPrecondition

_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 10.0


class Process:
    """It says on standard output when it is ready, and appends its log to a file."""

    def __init__(self, arguments: Sequence[str], log: Path, env: Mapping[str, str]) -> None:
        self.log = log
        # The user's own settings must not steer a process of the test cluster.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GCS_")}
        with log.open("ab") as errors:
            self._log_start = errors.tell()
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "gcs", *arguments],
                env={**inherited, **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.pid = self._popen.pid

    def ready(self) -> list[str]:
        """Wait for the process's first line, and return its words."""
        assert self._popen.stdout is not None
        output = select.poll()
        output.register(self._popen.stdout)
        if output.poll(_START_TIMEOUT * 1000) and (line := self._popen.stdout.readline()):
            return line.split()
        self.kill()
        written = self.log.read_bytes()[self._log_start :].decode(errors="replace")
        raise FailedPrecondition(f"the process did not start:\n{written}")

    @property
    def running(self) -> bool:
        """Whether the process has yet to end."""
        return self._popen.poll() is None

    def stop(self) -> None:
        """Ask the process to stop, even if it has been frozen, and see to it that it does."""
        self._popen.send_signal(signal.SIGINT)
        self._popen.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(_STOP_TIMEOUT)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL, and wait until the process has gone."""
        with self._popen:
            self._popen.kill()
