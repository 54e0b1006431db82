"""`gcs slurm-notice`."""

import os
from typing import Annotated

from gcs.cli import options
from gcs_common.model.errors import FailedPrecondition


def slurm_notice(
    before: Annotated[
        float, options.seconds_option("How long before the time limit to return.")
    ] = 600,
) -> None:
    """Wait until this Slurm job is near its time limit or is preempted, and print when it ends.

    It is for `gcs node --notice-command`, and the autoscaler's Slurm provider uses it so.
    """
    from gcs.autoscaler.providers.slurm.notice import await_end

    if not (job_id := os.environ.get("SLURM_JOB_ID")):
        raise FailedPrecondition("this is no Slurm job: SLURM_JOB_ID is not set")
    if end := await_end(job_id, before):
        print(end)
