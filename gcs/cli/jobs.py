"""`gcs jobs`, `gcs cancel` and `gcs rerun`."""

import shlex
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import typer

from gcs.cli import job_words, options, output, text
from gcs.cli.connection import connected
from gcs.cli.job_words import find_job, job_argument
from gcs.cli.wait import await_jobs
from gcs.listing import jobs as listing
from gcs_client import Client, JobRecord
from gcs_protos.v1.job_pb2 import JobAttempt

_FILTERS = "Filters"
_ROWS = 100
_COMMAND_WIDTH = 40


class JobState(StrEnum):
    """The states of a job."""

    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


@connected
def jobs(
    client: Client,
    job: Annotated[str | None, job_argument()] = None,
    all_namespaces: options.AllNamespaces = False,
    state: Annotated[
        list[JobState] | None,
        options.option(_FILTERS, "In this state; repeatable.", case_sensitive=False),
    ] = None,
    since: Annotated[
        float | None, options.seconds_option("Leave out jobs that ended longer ago.", _FILTERS)
    ] = None,
    limit: Annotated[
        int | None,
        options.option(
            _FILTERS, f"The most to list; 0 is all. Default: {_ROWS} in a table.", min=0
        ),
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")] = False,
    as_json: options.Json = False,
) -> None:
    """List jobs, the latest last, or describe one. An array is listed with its members."""
    found = None if job is None else find_job(client, job)
    if found is not None and not (found.HasField("array") and (quiet or state)):
        if quiet:
            output.say(found.job_id)
            return
        if as_json:
            output.print_json(found)
            return
        _describe(client, found)
        if not found.array.submitted:
            return
        output.say()
    most = (0 if quiet or as_json else _ROWS) if limit is None else limit
    records = client.api.list_jobs(
        states=state or (),
        since=since,
        array_id=found.job_id if found else "",
        all_namespaces=all_namespaces or found is not None,
        limit=most + 1 if most else None,
    ).result()
    if most and len(records) > most:
        del records[most:]
        typer.echo(f"These are the latest {most:,}. --limit 0 lists all.", err=True)
    if as_json:
        output.print_json(records[::-1])
    elif quiet:
        output.table((), ([record.job_id] for record in reversed(records)))
    elif records:
        _print_jobs(records[::-1], all_namespaces)
    else:
        scope = "" if all_namespaces else f" in the namespace {client.api.namespace!r}"
        typer.echo(f"No jobs found{scope}.", err=True)


@connected
def cancel(
    client: Client,
    jobs: Annotated[list[str], job_argument("JOB...")],
    kill: Annotated[bool, typer.Option("--kill", help="Give no notice or grace period.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until its ranks have ended.")] = False,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Stop jobs. Their ranks get notice and the grace period first."""
    found = [find_job(client, job) for job in jobs]
    calls = [client.api.cancel_job(job.job_id, kill=kill) for job in found]
    records = [call.result() for call in calls]
    if wait or timeout is not None:
        records = await_jobs(client, records, timeout)
    if as_json:
        output.print_each(records)
        return
    for before, record in zip(found, records, strict=True):
        title, state = job_words.title(record), job_words.state(record).text.lower()
        if before.end_time:
            output.say(f"{title} had already ended: {state}")
        else:
            output.say(f"{state if record.end_time else 'stopping'} {title}")


@connected
def rerun(client: Client, job: job_words.OneJob, as_json: options.Json = False) -> None:
    """Submit a job again, detached, with the same group, files and variables."""
    job_words.announce(client, client.api.rerun_job(find_job(client, job).job_id).result(), as_json)


def _print_jobs(records: Sequence[JobRecord], namespaces: bool) -> None:
    columns = ("NAMESPACE", "ID", "NAME", "OWNER", "STATE", "AGE", "TIME", "COMMAND", "DETAIL")
    rows = (
        (
            record.namespace,
            text.short(record.job_id),
            record.name or "-",
            record.owner or "-",
            job_words.state(record),
            text.age(record.submit_time),
            _lasted(listing.run_seconds(record)),
            _shortened(" ".join(shlex.join(record.spec.command).split())) or "-",
            listing.standing(record),
        )
        for record in records
    )
    first = 0 if namespaces else 1
    output.table(columns[first:], (row[first:] for row in rows))


def _describe(client: Client, job: JobRecord) -> None:
    spec, times = job.spec, (job.submit_time, job.start_time, job.end_time)
    why = job_words.why_queued(client, job) or listing.standing(job)
    submitted, started, ended = (text.moment(time) if time else "" for time in times)
    snapshot = (
        spec.cwd.snapshot_id and f"snapshot {text.short(spec.cwd.snapshot_id)} {spec.cwd.path}"
    )
    facts = {
        "Id": job.job_id,
        "Name": job.name,
        "Namespace": job.namespace,
        "Owner": job.owner,
        "State": job_words.state(job).text + (f": {why}" if why else ""),
        "Exit code": str(job.exit_code) if job.end_time else "",
        "Command": shlex.join(spec.command),
        "Folder": snapshot or spec.cwd.path,
        "Variables": ", ".join(sorted(spec.env)),
        "Group": job.placement_group_id,
        "Array": job.array.indexes + f"%{job.array.limit}" * bool(job.array.limit),
        "After": ", ".join(map(text.short, job.after)),
        "Restarts": f"{job.restarts} of {spec.max_restarts}" if spec.max_restarts else "",
        "Submitted": submitted,
        "Started": started,
        "Ended": ended,
    }
    output.table((), ([f"{label}:", fact] for label, fact in facts.items() if fact))
    if job.attempts:
        output.say()
        output.table(
            ("ATTEMPT", "OPTION", "BEGAN", "TIME", "NODES", "OUTCOME"),
            map(_attempt_row, job.attempts),
        )
        output.say()
        output.table(("RANK", "NODE", "ID", "STATE"), _rank_rows(job.attempts[-1]))


def _attempt_row(attempt: JobAttempt) -> output.Row:
    outcome = JobAttempt.Outcome.Name(attempt.outcome) if attempt.outcome else "-"
    return (
        str(attempt.number),
        str(attempt.option_index),
        text.moment(attempt.launch_time),
        _lasted(listing.attempt_seconds(attempt)),
        listing.node_names(attempt),
        outcome + (f": {attempt.cause}" if attempt.cause else ""),
    )


def _rank_rows(attempt: JobAttempt) -> list[output.Row]:
    return [
        (str(r.number), r.node_name, text.short(r.node_id), r.state) for r in listing.ranks(attempt)
    ]


def _lasted(seconds: float | None) -> str:
    return "-" if seconds is None else text.duration(round(seconds, 2))


def _shortened(line: str) -> str:
    return line if len(line) <= _COMMAND_WIDTH else f"{line[: _COMMAND_WIDTH - 3]}..."
