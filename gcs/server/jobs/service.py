"""The handlers of `RunService`."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from google.protobuf.message import Message

from gcs.server.auth.access import Call
from gcs.server.engine import clock
from gcs.server.engine.loop import Loop
from gcs.server.jobs.controller import JobController, new_job_id
from gcs.server.jobs.log_reads import send_log
from gcs.server.jobs.spool import Spool
from gcs.server.jobs.submission import parse_job, same_job
from gcs.server.jobs.table import JobFilter, JobTable
from gcs_common.model import limits
from gcs_common.model.errors import (
    AlreadyExists,
    FailedPrecondition,
    GcsError,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    quote,
)
from gcs_common.model.requirements import parse_requirements
from gcs_common.work.arrays import indexes_of
from gcs_common.work.manifest import MISSING
from gcs_common.work.runs import check_fits, parse_signal
from gcs_protos.v1 import run_service_pb2 as pb
from gcs_protos.v1.job_pb2 import Cancellation, JobRecord
from gcs_protos.v1.storage_pb2 import StoredJob

_PAGE_JOBS = 1000


class RunService:
    """Validates each request, then reads committed state or queues a write."""

    def __init__(
        self, loop: Loop, table: JobTable, controller: JobController, spool: Spool
    ) -> None:
        self._loop, self._scheduler = loop, loop.state.scheduler
        self._table, self._controller, self._spool = table, controller, spool
        self._tasks: set[asyncio.Task[None]] = set()

    def submit_job(self, call: Call, request: pb.SubmitJobRequest) -> None:
        self._submit(call, request, parse_job(call.principal, request), pb.SubmitJobResponse)

    def rerun_job(self, call: Call, request: pb.RerunJobRequest) -> None:
        earlier = self._find(call, request.name_or_id, request.namespace)
        stored = same_job(call.principal, earlier)
        # What it waited for in vain may have been run again too, under the same name.
        for other in filter(None, map(self._table.get, earlier.awaited)):
            stored.record.after.append(other.record.name or other.record.job_id)
        self._submit(call, request, stored, pb.RerunJobResponse)

    def start_run(self, call: Call, request: pb.StartRunRequest) -> None:
        submission = pb.SubmitJobRequest(
            spec=request.spec, placement_group_id=request.placement_group_id
        )
        stored = parse_job(call.principal, submission)
        self._submit(call, request, stored, lambda job: pb.StartRunResponse())

    def get_job(self, call: Call, request: pb.GetJobRequest) -> None:
        call.finish(
            pb.GetJobResponse(job=self._find(call, request.name_or_id, request.namespace).record)
        )

    def list_jobs(self, call: Call, request: pb.ListJobsRequest) -> None:
        since = limits.check_seconds(request.since_seconds, "since_seconds")
        states = set(JobRecord.State.values()) - {JobRecord.STATE_UNSPECIFIED}
        if unknown := set(request.states) - states:
            raise InvalidArgument(f"states: {min(unknown)} is not the state of a job")
        wanted = JobFilter(
            call.principal.resolve_scope(request.namespace, request.all_namespaces),
            set(request.states) or states,
            clock.now() - since if request.HasField("since_seconds") else 0,
            limits.check_name(request.array_id, "array_id"),
        )
        token = request.page_token or "0"
        if not (token.isascii() and token.removeprefix("-").isdecimal() and len(token) < 19):
            raise InvalidArgument(f"page_token: {quote(token)} did not come from this listing")
        most = min(request.page_size or _PAGE_JOBS, _PAGE_JOBS)
        response, size, last = pb.ListJobsResponse(), 0, 0
        for place, encoded in self._table.listing(wanted, int(token), most + 1):
            if len(response.jobs) == most or size > limits.PAGE_BYTES:
                response.next_page_token = str(last)
                break
            response.jobs.append(StoredJob.FromString(encoded).record)
            size, last = size + len(encoded), place
        call.finish(response)

    def wait_job(self, call: Call, request: pb.WaitJobRequest) -> None:
        job_id = self._find(call, request.name_or_id, request.namespace).record.job_id

        def check() -> None:
            job = self._table.live.get(job_id)
            if job is None or (request.until_started and job.state != JobRecord.PENDING):
                call.finish(pb.WaitJobResponse(job=self._record(job_id)))

        self._controller.listen(call, job_id, check)
        check()

    def cancel_job(self, call: Call, request: pb.CancelJobRequest) -> None:
        job_id = self._check_id(call, request.job_id)
        by = str(call.principal)
        cancellation = Cancellation(cause=f"{by} cancelled it", kill=request.kill, by=by)
        cancel = partial(self._controller.cancel, job_id, cancellation)
        self._loop.write(
            call,
            request,
            request.request_id,
            cancel,
            lambda _: pb.CancelJobResponse(job=self._record(job_id)),
        )

    def signal_job(self, call: Call, request: pb.SignalJobRequest) -> None:
        job_id, name = (
            self._check_id(call, request.job_id),
            parse_signal(request.signal, "signal").name,
        )

        def send() -> None:
            for id_ in (job_id, *(member.id for member in self._table.within(job_id))):
                if runner := self._controller.runners.get(id_):
                    runner.send_signal(name)

        self._loop.write(call, request, request.request_id, send, lambda _: pb.SignalJobResponse())

    def read_run_log(self, call: Call, request: pb.ReadRunLogRequest) -> None:
        stored = self._find(call, request.name_or_id, request.namespace)
        job = stored.record
        if job.HasField("array"):
            member = f"{job.name or job.job_id[:8]}_{indexes_of(job.array.indexes)[0]}"
            raise FailedPrecondition(
                f"that is an array; name one of its members, such as {quote(member)}"
            )

        if job.attempts and not request.position and (job.end_time or not request.follow):
            ranks = max(len(attempt.ranks) for attempt in job.attempts)
            for field, count in (("rank", ranks), ("attempt", job.attempt_count)):
                if (asked := getattr(request, field)) >= count:
                    raise InvalidArgument(f"{field}: is {asked}, and the job's last is {count - 1}")

        def load() -> StoredJob:
            return stored if job.end_time else self._table.get(job.job_id) or stored

        self._serve(call, send_log(call, request, load, self._controller, self._spool))

    def put_snapshot(self, call: Call, request: pb.PutSnapshotRequest) -> None:
        group_id = limits.check_name(request.placement_group_id, "placement_group_id")
        namespace = self._namespace(call, request.namespace)
        if group := self._scheduler.spec(group_id):
            call.principal.check_group(group_id)
            call.principal.check_namespace(namespace := group.namespace)
        put = partial(self._spool.snapshots.put, namespace, request.manifest, group_id, clock.now())
        self._reply(call, self._spool.run(put))

    def put_chunks(self, call: Call, request: pb.PutChunksRequest) -> None:
        limits.check_count(len(request.chunks), limits.SNAPSHOT_FILES, "chunks", "chunks")
        namespace = self._namespace(call, request.namespace)
        self._reply(
            call, self._spool.run(self._spool.snapshots.put_chunks, namespace, request.chunks)
        )

    def read_snapshot(self, call: Call, request: pb.ReadSnapshotRequest) -> None:
        namespace, read = self._namespace(call, request.namespace), self._spool.snapshots.read
        group_id, snapshot_id = call.principal.group_id, request.snapshot_id
        if group_id and any(j.snapshot_id == snapshot_id for j in self._table.in_group(group_id)):
            group_id = None
        self._reply(call, self._spool.run(read, namespace, snapshot_id, request.chunks, group_id))

    def _submit(
        self,
        call: Call,
        request: pb.SubmitJobRequest | pb.RerunJobRequest | pb.StartRunRequest,
        stored: StoredJob,
        response_type: Callable[..., Message],
    ) -> None:
        job, has_files = stored.record, True
        if group := self._scheduler.spec(job.placement_group_id):
            call.principal.check_namespace(group.namespace)
            job.namespace = group.namespace

        def submit() -> list[str]:
            if not has_files:
                raise NotFound(MISSING)
            self._admit(call, stored)
            if isinstance(request, pb.StartRunRequest):
                if any(self._table.in_group(job.placement_group_id)):
                    raise FailedPrecondition(
                        f"group {job.placement_group_id} has a job that has not ended"
                    )
                job.owns_group = request.remove_group
            job.job_id, job.submit_time = new_job_id(), clock.now()
            self._controller.submit(stored)
            return [job.job_id]

        def respond(ids: Sequence[str]) -> Message | None:
            return (
                response_type(job=self._record(ids[0]))
                if self._scheduler.is_answered(ids[0])
                else None
            )

        async def write_with_files() -> None:
            nonlocal has_files
            touch = self._spool.snapshots.touch
            has_files = await self._spool.run(
                touch, job.namespace, job.spec.cwd.snapshot_id, clock.now()
            )
            self._loop.write(call, request, request.request_id, submit, respond)

        if job.spec.cwd.snapshot_id:
            self._serve(call, write_with_files())
        else:
            self._loop.write(call, request, request.request_id, submit, respond)

    def _admit(self, call: Call, stored: StoredJob) -> None:
        """Check a job against things as they are, and fill in what follows from those."""
        job = stored.record
        group = None
        if stored.HasField("group"):  # It may be created only later.
            self._scheduler.check_policy(parse_requirements(stored.group), job.namespace)
        else:
            if (group := self._scheduler.spec(job.placement_group_id)) is None:
                raise NotFound(f"no live group has the id {quote(job.placement_group_id)}")
            call.principal.check_namespace(group.namespace)
            if stored.by_user and self._scheduler.is_closed_to_users(group.id):
                raise PermissionDenied(
                    "that group is an admin's, and may get a node that is for admins only"
                )
            if self._table.is_live(job.placement_group_id):
                raise FailedPrecondition(
                    "that group is a job's own, and ends with it; `gcs exec` runs a command in it"
                )
            check_fits(job.spec, group.requirements.options)
            job.namespace, job.name = group.namespace, job.name or group.name
        # The jobs that take turns in a group may all go by its name.
        if job.name and not (group and group.name == job.name):
            self._check_name(job, owns_group=not group)
        awaited = (self._find(call, name, job.namespace).record.job_id for name in job.after)
        job.after[:] = stored.awaited[:] = list(dict.fromkeys(awaited))

    def _check_name(self, job: JobRecord, owns_group: bool) -> None:
        namespace, indexes = job.namespace, indexes_of(job.array.indexes) if job.array.size else ()
        names = (job.name, *(f"{job.name}_{index}" for index in indexes))
        taken = next((name for name in names if self._table.named(namespace, name)), None)
        array = self._table.array_that_lacks(namespace, job.name)
        if (array and not array.end_time) or (
            owns_group and self._scheduler.named(namespace, job.name)
        ):
            taken = job.name
        if taken:
            raise AlreadyExists(
                f"name: {quote(taken)} is taken in the namespace {quote(namespace)}, "
                "by a job or group that has not ended"
            )

    def _find(self, call: Call, name_or_id: str, namespace: str) -> StoredJob:
        caller, typed = call.principal, limits.check_name(name_or_id, "name_or_id")
        try:
            stored = self._table.find(typed, caller.resolve_namespace(namespace), caller.namespace)
        except GcsError:
            caller.check_group(typed)  # A group's secret learns nothing of other groups' jobs.
            raise
        caller.check_group(stored.record.placement_group_id)
        caller.check_namespace(stored.record.namespace)
        return stored

    def _check_id(self, call: Call, job_id: str) -> str:
        if (stored := self._table.get(limits.check_name(job_id, "job_id"))) is None:
            raise NotFound(f"no job has the id {quote(job_id)}")
        call.principal.check_namespace(stored.record.namespace)
        return job_id

    def _record(self, job_id: str) -> JobRecord:
        stored = self._table.get(job_id)
        return stored.record if stored else JobRecord(job_id=job_id)

    def _namespace(self, call: Call, given: str) -> str:
        """The namespace whose snapshots a caller means. For a group's secret, it is the group's."""
        if (group_id := call.principal.group_id) is None:
            return call.principal.resolve_namespace(given)
        if (group := self._scheduler.spec(group_id)) is None:
            raise PermissionDenied("the group whose secret this is has been removed")
        return group.namespace

    def _reply(self, call: Call, response: Awaitable[Message | None]) -> None:
        async def reply() -> None:
            call.finish(await response or b"")

        self._serve(call, reply())

    def _serve(self, call: Call, work: Coroutine[Any, Any, None]) -> None:
        """Answer a call from a task, which ends with the call."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                call.fail(
                    error
                    if isinstance(error, GcsError)
                    else GcsError("the daemon failed; see its log")
                )
                if not isinstance(error, GcsError):
                    raise error

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        call.on_close(task.cancel)
