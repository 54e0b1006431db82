"""Finds the job that an argument names, and puts where it stands into words."""

import shlex
import sys
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from gcs.cli import output, text
from gcs.cli.connection import complete, find_group
from gcs.listing.jobs import standing
from gcs.listing.jobs import title as title
from gcs_client import Client, GcsError, JobRecord, NotFound
from gcs_common.transport.retries import Reminder
from gcs_common.work import timers
from gcs_common.work.arrays import indexes_of
from gcs_common.work.output import UNREAD

_COLORS = {JobRecord.PENDING: "yellow", JobRecord.RUNNING: "green", JobRecord.FAILED: "red"}
_FIRST_REPORT = 1.0
_RECENT_JOBS = 200


def _complete_jobs(ctx: typer.Context) -> list[str]:
    return complete(
        ctx, lambda client: map(title, client.api.list_jobs(limit=_RECENT_JOBS).result())
    )


def job_argument(metavar: str = "JOB") -> Any:
    """An argument that `find_job` resolves."""
    meaning = "A name, an id or the start of one, or the job's group."
    return typer.Argument(metavar=metavar, help=meaning, autocompletion=_complete_jobs)


OneJob = Annotated[str, job_argument()]


def find_job(client: Client, typed: str) -> JobRecord:
    """The latest job with a name, an id or the start of one, or else in such a group."""
    try:
        return client.api.get_job(typed).result()
    except NotFound as error:
        with suppress(NotFound):
            return client.api.get_job(find_group(client, typed).placement_group_id).result()
        raise NotFound(f"{error}. {_where_to_look(client, typed)}") from None


def _where_to_look(client: Client, name: str) -> str:
    """An admin who saw a job in `gcs status` may have left out its namespace."""
    with suppress(GcsError):
        for job in client.api.list_jobs(all_namespaces=True, limit=_RECENT_JOBS).result():
            if job.name == name:
                return f"There is one in another: add --namespace {shlex.quote(job.namespace)}"
    return "`gcs jobs` lists them"


def typed(job: JobRecord) -> str:
    """A job as the argument of a command. Those that share a group may share its name too."""
    return shlex.quote(title(job)) if job.owns_group else text.short(job.job_id)


def state(job: JobRecord) -> output.Colored:
    """A job's state, as a cell."""
    return output.Colored(JobRecord.State.Name(job.state), _COLORS.get(job.state))


def headline(job: JobRecord) -> str:
    """A job's name, its state, and what more there is to say."""
    more = standing(job)
    return f"{title(job)}: {state(job).text}" + (f", {more}" if more else "")


def why_queued(client: Client, job: JobRecord) -> str | None:
    """Why a job does not start, or None if it is about to, or has."""
    if job.state != JobRecord.PENDING or job.reason:
        return job.reason if job.state == JobRecord.PENDING else None
    with suppress(GcsError):
        if job.HasField("array"):
            first = f"{title(job)}_{indexes_of(job.array.indexes)[0]}"
            return why_queued(client, client.api.get_job(first).result())
        group = client.api.get_group(job.placement_group_id).result()
        if group.state not in (group.PREPARED, group.CREATED):
            told = client.api.explain_group(job.placement_group_id).result()
            details = told.options[0].details[:2]
            return " ".join(
                [told.summary, *(["Option 0:"] if details and told.options[1:] else []), *details]
            )
    return None


def announce(client: Client, job: JobRecord, as_json: bool) -> None:
    """Say what has become of a job that was just submitted. If it can never run, exit so."""
    name = f"{job.name} ({text.short(job.job_id)})" if job.name else title(job)
    if as_json:
        output.print_json(job)
    elif job.end_time:
        output.say(f"{state(job).text.lower()} {name}: {job.reason}")
    elif job.array.submitted:
        name += f", an array of {text.count(job.array.size, 'job')}"
        why = why_queued(client, job)
        output.say(f"queued {name}: {why}" if why else f"submitted {name}")
        output.say(f"`gcs jobs {typed(job)}` lists them, and `gcs cancel {typed(job)}` ends them")
    else:
        why = why_queued(client, job)
        output.say(f"queued {name}: {why}" if why else f"started {name}")
        show = "jobs" if job.HasField("array") else "logs --follow"
        output.say(f"`gcs {show} {typed(job)}` follows it, and `gcs cancel {typed(job)}` ends it")
    if job.exit_code and not job.attempts:
        raise typer.Exit(job.exit_code)


def remark(sentence: str, stamp: str = "") -> None:
    """Say something beside a job's own output."""
    with suppress(*UNREAD):
        print(f"{stamp}gcs: {text.plain(sentence)}", file=sys.stderr, flush=True)


def remark_while_queued(client: Client, job: JobRecord) -> None:
    """Say now and then why a job has yet to start, for as long as that lasts."""
    reminder = Reminder(_FIRST_REPORT)

    def check() -> None:
        with suppress(GcsError):
            latest = client.api.get_job(job.job_id).result()
            if why := why_queued(client, latest):
                remark(f"queued: {why}")
            if latest.state == JobRecord.PENDING:
                reminder.take()
                timers.call_later(
                    max(reminder.due - time.monotonic(), _FIRST_REPORT), check, "gcs-queued"
                )

    if job.state == JobRecord.PENDING:
        timers.call_later(_FIRST_REPORT, check, "gcs-queued")
