"""Puts where a job stands into words, and says which jobs a search finds."""

import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gcs.listing.search import has_all, shown_as, words_of
from gcs_common.model.text import count, short, some
from gcs_common.work import exits
from gcs_common.work.nodes import host_of
from gcs_protos.v1.job_pb2 import JobAttempt, JobRecord, RankStatus

_MEMBER_INDEX = re.compile(r"(?<=.)_\d+$")


class Rank(NamedTuple):
    """Where one process of an attempt is, and how it fares."""

    number: int
    node_name: str
    node_id: str
    state: str


def title(job: JobRecord) -> str:
    """What to call a job."""
    return job.name or short(job.job_id)


def node_names(attempt: JobAttempt) -> str:
    """Where an attempt ran."""
    return some(list(dict.fromkeys(host_of(node.endpoint) for node in attempt.nodes)))


def attempt_seconds(attempt: JobAttempt) -> float | None:
    """How long an attempt's ranks have run, if they have started."""
    return (attempt.end_time or time.time()) - attempt.start_time if attempt.start_time else None


def run_seconds(job: JobRecord) -> float | None:
    """How long a job has run, if it has started, less its waits between attempts.

    An array has no attempts, and a record keeps only the latest. The rest of the time counts whole.
    """
    if not job.start_time:
        return None
    if not job.attempts:
        return (job.end_time or time.time()) - job.start_time
    earlier = max(0, job.attempts[0].launch_time - job.start_time)
    return earlier + sum(attempt_seconds(attempt) or 0 for attempt in job.attempts)


def progress(job: JobRecord) -> str:
    """How far an array has got."""
    array = job.array
    counts = {"succeeded": array.succeeded, "failed": array.failed, "cancelled": array.cancelled}
    counts["queued or running"] = array.submitted - sum(counts.values())
    counts["never started" if job.end_time else "to come"] = array.size - array.submitted
    listed = ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)
    return f"{count(array.size, 'member')}: {listed}"


def standing(job: JobRecord) -> str:
    """What there is to say of a job beyond its state, from its record alone."""
    if job.HasField("array"):
        return progress(job) + (f"; {job.reason}" if job.reason and not job.array.submitted else "")
    if job.HasField("cancellation") and not job.end_time:
        return f"stopping: {job.cancellation.cause}"
    if job.reason or not job.attempts:
        return job.reason or ("" if job.end_time else "waiting for a placement")
    if job.state == JobRecord.PENDING:
        return (
            f"waiting to start again: {job.attempts[-1].cause}"
            if job.attempts[-1].end_time
            else "starting"
        )
    return f"on {node_names(job.attempts[-1])}"


def ranks(attempt: JobAttempt) -> Iterator[Rank]:
    """The ranks of an attempt, in order."""
    for node in attempt.nodes:
        for number in range(node.first_rank, node.first_rank + node.rank_count):
            rank = attempt.ranks[number]
            state = RankStatus.State.Name(rank.state)
            state += f": {exits.describe_exit(rank.exit_code)}" if rank.exit_code else ""
            yield Rank(number, host_of(node.endpoint), node.endpoint.node_id, state)


def search(jobs: Iterable[JobRecord], typed: str) -> list[JobRecord]:
    """The jobs that have all of some words in their namespace and name.

    An array stands for its members in a list, so the name of a member finds it.
    """
    words = words_of(typed)
    stems = [_MEMBER_INDEX.sub("", word) for word in words]
    return [
        job
        for job in jobs
        if has_all(
            stems if job.HasField("array") else words,
            shown_as(job.namespace, job.name, job.job_id),
            job.job_id,
        )
    ]
