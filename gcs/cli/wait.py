"""`gcs wait`, and the waiting that other commands do with `--wait`."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import closing, suppress
from typing import Annotated

import typer

from gcs.cli import job_words, options, output, shapes
from gcs.cli.connection import Groups, Record, connected, find_group
from gcs.cli.exits import TimedOut
from gcs_client import Client, FailedPrecondition, GcsError, JobRecord, NotFound, PermissionDenied

_FIRST_REPORT = 0.2
_REPORT_INTERVAL = 1.0


@connected
def wait(
    client: Client,
    groups: Groups,
    done: Annotated[
        bool, typer.Option("--done", help="Wait for the end of jobs, and exit as they did.")
    ] = False,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Wait until each group is placed, or each job has started.

    The exit code is 124 on a timeout, and 3 if a group is removed or its job has failed.
    """
    if done:
        jobs = await_jobs(client, [job_words.find_job(client, job) for job in groups], timeout)
        report(jobs, as_json)
        raise typer.Exit(next((job.exit_code for job in jobs if job.exit_code), 0))
    deadline = _deadline(timeout)
    found = [_find(client, typed) for typed in groups]
    with output.LiveLine() as line:
        reached = [_await_start(client, each, deadline, line) for each in found]
    report(reached, as_json)


def await_jobs(client: Client, jobs: Sequence[JobRecord], timeout: float | None) -> list[JobRecord]:
    """Wait for each job's end, and return their records."""
    deadline = _deadline(timeout)
    with output.LiveLine() as line:
        return [_await_job(client, job, False, deadline, line) for job in jobs]


def _find(client: Client, typed: str) -> Record | JobRecord:
    """A live group, or else a job, which may not have its group yet or any more."""
    try:
        if (group := find_group(client, typed)).state == Record.REMOVED:
            with suppress(NotFound, PermissionDenied):
                job = client.api.get_job(typed).result()
                if job.owns_group and (job.end_time or math.inf) >= group.create_time:
                    return job
        return group
    except (NotFound, FailedPrecondition):
        with suppress(NotFound, PermissionDenied):
            return client.api.get_job(typed).result()
        raise


def _await_start(
    client: Client, found: Record | JobRecord, deadline: float, line: output.LiveLine
) -> Record | JobRecord:
    if isinstance(found, Record):
        if found.state == Record.CREATED:
            return found
        try:
            return _await_one(client, found, Record.CREATED, deadline, line)
        except NotFound:  # Its job may have run and ended before the watch began.
            own = client.api.get_job(found.placement_group_id)
            if own.exception() or own.result().state != JobRecord.SUCCEEDED:
                raise
            return own.result()
    job = _await_job(client, found, True, deadline, line)
    if job.exit_code:
        raise NotFound(job_words.headline(job))
    return job


def _await_job(
    client: Client, job: JobRecord, until_started: bool, deadline: float, line: output.LiveLine
) -> JobRecord:
    answer = client.api.wait_job(job.job_id, until_started=until_started)

    def why() -> str:
        reason = str(client.api.outage or "")
        if not reason:
            with suppress(GcsError, TimeoutError):
                latest = client.api.get_job(job.job_id).result(_REPORT_INTERVAL)
                reason = job_words.why_queued(client, latest) or job_words.headline(latest)
        return f"waiting for {job_words.title(job)}. {reason}"

    if not job.end_time:
        wait_until(lambda seconds: bool(futures.wait([answer], seconds).done), why, deadline, line)
    return answer.result()


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + (math.inf if timeout is None else timeout)


def report(records: Sequence[Record | JobRecord], as_json: bool) -> None:
    """Print where groups or jobs stand after a command."""
    if as_json:
        output.print_each(records)
    else:
        lines = (
            shapes.headline(r) if isinstance(r, Record) else job_words.headline(r) for r in records
        )
        output.table((), [[line] for line in lines])


def settle(
    client: Client, records: list[Record], state: int, wait: bool, timeout: float | None
) -> list[Record]:
    """The records to report after a change, which is waited for if the flags say so."""
    if wait or timeout is not None:
        return _await_state(client, records, state, timeout)
    # Nodes answer within milliseconds unless work has to stop, so spare people the state between.
    if len(records) == 1 and records[0].bundles:
        with suppress(TimedOut, NotFound):
            return _await_state(client, records, state, _FIRST_REPORT)
    return records


def _await_state(
    client: Client, records: Sequence[Record], state: int, timeout: float | None
) -> list[Record]:
    """Wait for each group in turn to reach a state, and return the records in which they did."""
    deadline = _deadline(timeout)
    with output.LiveLine() as line:
        return [
            record if record.state == state else _await_one(client, record, state, deadline, line)
            for record in records
        ]


def wait_until(
    done: Callable[[float], bool], why: Callable[[], str], deadline: float, line: output.LiveLine
) -> None:
    """Ask `done`, which may block for the seconds that it is given, and say why it is not."""
    span = _FIRST_REPORT
    while not done(max(0, min(span, deadline - time.monotonic()))):
        if time.monotonic() >= deadline:
            raise TimedOut(f"timed out {why()}")
        if line.visible:
            line.show(why())
        span = _REPORT_INTERVAL


def _await_one(
    client: Client, record: Record, state: int, deadline: float, line: output.LiveLine
) -> Record:
    api, title = client.api, shapes.title(record)
    watch = api.watch_groups(record.placement_group_id, reopen=True)
    wanted = (state, Record.REMOVED)

    def done(seconds: float) -> bool:
        nonlocal record
        until = time.monotonic() + seconds
        with suppress(TimeoutError):
            while record.state not in wanted:
                if news := watch.get(max(0, until - time.monotonic())):
                    record = next(iter(news.groups), record)
        return record.state in wanted

    def why() -> str:
        reason = api.outage or shapes.standing(record)
        if not api.outage:
            with suppress(GcsError, TimeoutError):
                reason = (
                    api.explain_group(record.placement_group_id).result(_REPORT_INTERVAL).summary
                )
        return f"waiting for {title}. {reason}"

    with closing(watch):
        wait_until(done, why, deadline, line)
    if record.state == Record.REMOVED:
        raise NotFound(f"{title} was removed: {record.removal_cause}")
    return record
