"""Serves one call of `ReadRunLog`."""

import asyncio
from collections.abc import Callable

from gcs.server.auth.access import Call
from gcs.server.jobs.controller import JobController
from gcs.server.jobs.logs import Excerpt
from gcs.server.jobs.spool import Spool
from gcs_protos.v1.run_service_pb2 import (
    ReadRunLogRequest,
    ReadRunLogResponse,
    RunLogEntry,
    RunResult,
)
from gcs_protos.v1.storage_pb2 import StoredJob


async def send_log(
    call: Call,
    request: ReadRunLogRequest,
    load: Callable[[], StoredJob],
    controller: JobController,
    spool: Spool,
) -> None:
    """Send pages until the log has ended or, without `follow`, until there are no more."""
    job_id, grown = load().record.job_id, asyncio.Event()
    controller.listen(call, job_id, grown.set)
    own, _, offset = request.position.partition("/")
    after = int(offset) if own == spool.id and offset.isdecimal() and len(offset) < 19 else None
    while True:
        grown.clear()
        # Looked up first, since a job that has ended has written all that it will.
        stored = load()
        job = stored.record
        if request.pace and job.attached and (runner := controller.runners.get(job_id)):
            runner.pace(after or 0)
        excerpt = await spool.run(spool.logs.read, job_id, after, request)
        page = ReadRunLogResponse(job_id=job_id)
        if after is None:
            remarks = _gaps(stored, spool.id, excerpt, moved=bool(request.position))
            page.entries.extend(RunLogEntry(remark=remark, gap=True) for remark in remarks)
        entries, after, more = excerpt or Excerpt([], after or 0, more=False)
        page.entries.extend(entries)
        page.position = f"{spool.id}/{after}"
        page.last = not more and bool(job.end_time or not request.follow)
        if page.last and job.end_time:
            result = RunResult(exit_code=job.exit_code, failure=job.reason, end_time=job.end_time)
            page.result.CopyFrom(result)
        if page.last or (page.entries and request.one_page):
            call.finish(page)
            return
        if page.entries:
            call.send(page)
            await call.drained()
        elif not more:
            await grown.wait()


def _gaps(stored: StoredJob, spool_id: str, excerpt: Excerpt | None, moved: bool) -> list[str]:
    """What a reader should know before the start of this daemon's log."""
    others = sorted(host for id_, host in stored.spools.items() if id_ != spool_id)
    remarks = ["another daemon leads now; it begins with what the nodes still had"] * moved
    if others and not moved:
        remarks.append(
            f"output is missing here: it went to the daemon on {', '.join(others)}, which led then"
        )
    if (
        excerpt is None
        and stored.record.attempt_count
        and (spool_id in stored.spools or not others)
    ):
        remarks.append("its output is no longer kept")
    return remarks
