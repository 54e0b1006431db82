"""Runs Slurm's commands, unswayed by the variables of whoever started this process."""

import os
import re
import subprocess
from collections.abc import Sequence

from gcs_common.model.errors import FailedPrecondition, GcsError, Unavailable

_TIMEOUT = 120.0
_UNANSWERED = re.compile(
    r"Unable to contact|timed out|Zero Bytes|connection failure|temporarily|in standby", re.I
)
# Tokens must not reach a job's record, a filter would hide jobs from a listing, and the variables
# of an allocation that this process runs in would shape the steps of another. The options of
# sbatch that the config refuses must not come in this way either.
_WITHHELD = re.compile(
    r"GCS_|SQUEUE_|SCANCEL_|SRUN_|SLURM_(?!CONF|JWT)|SBATCH_(WAIT|ARRAY|CLUSTER|ERROR|SIGNAL)"
)


class Refused(GcsError):
    """Slurm's answer, when it is no."""


def run(*words: str, script: str = "", pass_fds: Sequence[int] = ()) -> str:
    """A command's output, in which times are Unix seconds. `Unavailable` leaves its effect open."""
    env = {name: value for name, value in os.environ.items() if not _WITHHELD.match(name)}
    try:
        done = subprocess.run(
            words,
            input=script,
            env=env | ({"SLURM_TIME_FORMAT": "%s"} if words[0] == "squeue" else {}),
            pass_fds=pass_fds,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except FileNotFoundError:
        raise FailedPrecondition(
            f"{words[0]} is not on PATH. Is this a Slurm login node?"
        ) from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{words[0]} did not answer in {_TIMEOUT:g} s") from None
    if done.returncode:
        lines = re.sub(rf"(?m)^{words[0]}: (error: )?", "", done.stderr).splitlines()
        cause = f"{words[0]}: {'; '.join(lines) or f'exit code {done.returncode}'}"
        raise Unavailable(cause) if _UNANSWERED.search(cause) else Refused(cause)
    return done.stdout
