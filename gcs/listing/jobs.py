"""Puts where a job stands into words, and says which jobs a search finds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gcs.listing.search import has_all, shown_as, words_of
from gcs_common.model.text import count, short, some
from gcs_common.work import exits
from gcs_common.work.nodes import host_of
from gcs_protos.v1.job_pb2 import JobAttempt, JobRecord, RankStatus


class Rank(NamedTuple):
    """Where one process of an attempt is, and how it fares."""

    number: int
    host: str
    node_id: str
    state: str


def title(job: JobRecord) -> str:
    """What to call a job."""
    return job.name or short(job.job_id)


def hosts(attempt: JobAttempt) -> str:
    """Where an attempt ran."""
    return some(list(dict.fromkeys(host_of(node.endpoint) for node in attempt.nodes)))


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
    return f"on {hosts(job.attempts[-1])}"


def ranks(attempt: JobAttempt) -> Iterator[Rank]:
    """The ranks of an attempt, in order."""
    for node in attempt.nodes:
        for number in range(node.first_rank, node.first_rank + node.rank_count):
            rank = attempt.ranks[number]
            state = RankStatus.State.Name(rank.state)
            state += f": {exits.describe_exit(rank.exit_code)}" if rank.exit_code else ""
            yield Rank(number, host_of(node.endpoint), node.endpoint.node_id, state)


def search(jobs: Iterable[JobRecord], typed: str) -> list[JobRecord]:
    """The jobs that have all of some words in their namespace and name."""
    words = words_of(typed)
    return [j for j in jobs if has_all(words, shown_as(j.namespace, j.name, j.job_id), j.job_id)]
