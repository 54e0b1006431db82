"""Stays with a job: shows its output, and passes on the signals that this process gets."""

import signal
from contextlib import suppress
from functools import partial

from gcs.cli import job_words
from gcs.cli.logs import show_log
from gcs.listing.jobs import progress
from gcs_client import Client, GcsError
from gcs_common.work import timers
from gcs_protos.v1.run_service_pb2 import SubmitJobRequest

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_attached(client: Client, request: SubmitJobRequest, workdir: str | None) -> int:
    """Submit a job that lasts no longer than this client, and return the code to exit with."""
    received: list[int] = []
    job_id = ""

    def stop(number: int, _: object) -> None:
        received.append(number)
        # With no job to wait for, or after a kill that the daemon has not answered.
        if not job_id or len(received) > 2:
            raise SystemExit(128 + received[0])
        # Not from here, since the interrupted code may hold the connection's lock.
        timers.call_later(
            0, partial(_cancel, client, job_id, kill=len(received) > 1), "gcs-signals"
        )

    def forward(number: int, _: object) -> None:
        if job_id:
            timers.call_later(0, partial(client.api.signal_job, job_id, number), "gcs-signals")

    notice = signal.Signals[request.spec.notice_signal]
    for number in {signal.SIGUSR1, signal.SIGUSR2, notice, *_STOPPING} - {
        signal.SIGKILL,
        signal.SIGSTOP,
    }:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, stop if number in _STOPPING else forward)
    job = client.api.submit_job(request, workdir=workdir, attached=True).result()
    job_id = job.job_id
    job_words.remark_while_queued(client, job)
    if job.HasField("array"):
        job_words.remark(
            f"`gcs jobs {job_words.typed(job)}` lists the members, which have logs of their own"
        )
        job = client.api.wait_job(job_id).result()
        job_words.remark(job.reason or progress(job))
        code = job.exit_code
    else:
        code = show_log(client.api.read_run_log(job_id, follow=True, pace=True), attached=True)
    return 128 + received[0] if received else code


def _cancel(client: Client, job_id: str, kill: bool) -> None:
    with suppress(GcsError):
        client.api.cancel_job(job_id, kill=kill)
        if outage := client.api.outage:
            job_words.remark(
                f"{outage}. The job runs on until the daemon is back. If you leave before that, "
                f"stop it with `gcs cancel {job_id[:8]}`"
            )
        elif not kill:
            job_words.remark("stopping the job, with notice. Ctrl-C again kills it")
