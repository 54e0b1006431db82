"""Waits, inside an allocation, until its time limit is near or it is being preempted."""

import math
import signal
import time
from contextlib import suppress

from gcs.autoscaler.providers.slurm import commands
from gcs_common.model.errors import NotFound, Unavailable

_LOOK_SECONDS = 300.0
"""A time limit may be changed, and every node of every allocation asks."""


def await_end(job_id: str, before: float) -> float | None:
    """When the job will end, in Unix seconds; or None after a SIGTERM that did not change that.

    Notice never takes more than half of an allocation.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    start, end = _times(job_id)
    while (left := end - min(before, (end - start) / 2) - time.time()) > 0:
        # Slurm preempts by bringing the end forward to the grace time, and sending SIGTERM.
        signalled = signal.sigtimedwait({signal.SIGTERM}, min(left, _LOOK_SECONDS))
        known = end
        with suppress(Unavailable):  # A busy controller still enforces the last known limit.
            start, end = _times(job_id)
        if signalled:
            return end if time.time() < end < known else None
    return end


def _times(job_id: str) -> tuple[float, float]:
    words = commands.run("squeue", "--noheader", f"--jobs={job_id}", "--format=%S %e").split()
    if len(words) != 2 or not words[0].isdigit():
        raise NotFound(f"Slurm has no running job {job_id}")
    return int(words[0]), int(words[1]) if words[1].isdigit() else math.inf
