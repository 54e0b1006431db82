"""Takes each job from its submission to its end. Only one that has been placed has a runner."""

import itertools
import secrets
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial

import structlog

from gcs.core import GroupSpec, Phase
from gcs.server.auth.access import Call
from gcs.server.auth.identity import Identity
from gcs.server.engine import clock
from gcs.server.engine.loop import Loop, Observer
from gcs.server.engine.state import Commit
from gcs.server.jobs.dialer import Dialer
from gcs.server.jobs.ending import ending_of
from gcs.server.jobs.runner import JobRunner, RunnerServices
from gcs.server.jobs.spool import Spool
from gcs.server.jobs.submission import lowered
from gcs.server.jobs.table import JobTable, LiveJob
from gcs.server.liveness.agents import Agents
from gcs.server.liveness.leases import Leases
from gcs_common.model.errors import GcsError
from gcs_common.model.requirements import parse_requirements
from gcs_common.work.arrays import indexes_of
from gcs_common.work.attempt import failed_node
from gcs_common.work.machine import JobStep, add_cancellation
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.job_pb2 import Cancellation, JobRecord
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.storage_pb2 import StoredJob

log = structlog.get_logger()

_JOBS_PER_TURN = 250
_LONGEST_COLLECTION_INTERVAL = 60.0
_BEHIND = "waiting for the earlier jobs of its group"


def new_job_id() -> str:
    """An id that no job or group has had."""
    return secrets.token_hex(12)


class JobController(Observer):
    """Each job's next move follows from the stored records, so a new term only has to look."""

    def __init__(
        self,
        loop: Loop,
        table: JobTable,
        identity: Identity,
        agents: Agents,
        leases: Leases,
        spool: Spool,
        retention: float,
    ) -> None:
        self.runners: dict[str, JobRunner] = {}
        self._listeners: dict[str, dict[Callable[[], object], None]] = {}
        self._loop, self._state, self._scheduler = loop, loop.state, loop.state.scheduler
        self._table, self._leases, self._retention = table, leases, retention
        self._agents = agents
        self._cursors: dict[tuple[str, str], int] = {}
        self._services = RunnerServices(
            identity, Dialer(), spool, self._cursors, self.wake, self._notify
        )
        self._due: OrderedDict[str, None] = OrderedDict()
        self._backlog: OrderedDict[str, None] = OrderedDict()
        self._dependants: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._cancelled_arrays: dict[str, Cancellation] = {}
        self._occupants: dict[str, str] = {}
        """The job that has begun its turn in each group. It keeps that until it ends."""
        self._stepped: list[tuple[JobRunner, JobStep]] = []
        self._next_collection = 0.0
        # No job is stepped before it is known how much of its output the spool has.
        self._scheduled = self._loaded = False
        if resumed := [job.id for job in table.live.values() if self._restore(job)]:
            read = spool.run(spool.logs.cursors, resumed)
            read.add_done_callback(lambda _: self._begin(read.result()))
        else:
            self._begin({})

    def listen(self, call: Call, job_id: str, listener: Callable[[], object]) -> None:
        """Call a listener whenever a job or its log changes, for as long as a call lasts."""

        def remove() -> None:
            del self._listeners[job_id][listener]
            if not self._listeners[job_id]:
                del self._listeners[job_id]

        self._listeners.setdefault(job_id, {})[listener] = None
        call.on_close(remove)

    # Events

    def submit(self, stored: StoredJob) -> None:
        """Add a job, with its group unless it must wait. If that is refused, nothing changes."""
        job = stored.record
        self._table.check_room(stored)
        self._progress(stored, submitting=True)
        if stored.lease_id and not job.end_time:
            self._leases.attach(stored.lease_id, job.job_id, partial(self._abandoned, job.job_id))

    def cancel(self, job_id: str, cancellation: Cancellation) -> None:
        """Stop a job, if it is live."""
        if runner := self.runners.get(job_id):
            runner.machine.cancel(cancellation, clock.now())
            self._table.save(runner.stored)
            self.wake(job_id)
        elif job := self._table.live.get(job_id):
            stored = job.load()
            add_cancellation(stored.record, cancellation)
            self._table.save(stored)
            if stored.record.HasField("array"):
                self._cancel_members(stored.record)
            if stored.record.attempts:
                self.wake(job_id)
            else:
                self._progress(stored)

    # The loop

    def wake(self, job_id: str, *, urgent: bool = True) -> None:
        """Have a job looked at. The many that wait must not hold up one that runs."""
        (self._due if urgent else self._backlog)[job_id] = None
        self._schedule()

    def committed(self, commit: Commit) -> None:
        stepped, self._stepped = self._stepped, []
        self._scheduled = False
        for runner, step in stepped:
            runner.apply(step)
        for group, phase, record, _ in commit.groups if self._table.live else ():
            self._group_changed(group.id, phase, record)
        if not all(node.alive for node in commit.nodes):
            for job_id in self.runners:
                self.wake(job_id)
        for job_id in self._table.changed if self._listeners else ():
            self._notify(job_id)
        self._table.committed()
        self._schedule()

    def tick(self, now: float) -> None:
        if now >= self._next_collection and not self._table.collect(now - self._retention):
            self._next_collection = now + min(self._retention / 10, _LONGEST_COLLECTION_INTERVAL)
            self._services.dialer.close_idle(now)

    def excuse_stall(self, now: float) -> None:
        for job_id, runner in self.runners.items():
            if runner.machine.attempt:
                runner.machine.attempt.excuse_stall(now)
                self.wake(job_id)

    def close(self) -> None:
        """Stop driving. The ranks go on."""
        for runner in self.runners.values():
            runner.close()
        self._services.dialer.close()

    def _restore(self, job: LiveJob) -> bool:
        """Take up a stored job, and say whether it has been launched."""
        stored = job.load()
        record = stored.record
        if stored.lease_id:
            self._leases.attach(
                stored.lease_id, job.id, partial(self._abandoned, job.id), restored=True
            )
        if record.HasField("array") and record.HasField("cancellation"):
            self._cancel_members(record)
        if record.attempts:
            self._occupants[record.placement_group_id] = job.id
        phase = self._scheduler.phase(record.placement_group_id)
        if record.attempts or phase in (Phase.CREATED, Phase.REMOVED):
            self.wake(job.id, urgent=bool(record.attempts))
        return bool(record.attempts)

    def _begin(self, cursors: dict[tuple[str, str], int]) -> None:
        self._cursors.update(cursors)
        self._loaded = True
        self._schedule()

    def _schedule(self) -> None:
        """At most once for each commit, since a step must be stored and applied before the next."""
        if self._loaded and (self._due or self._backlog) and not self._scheduled:
            self._scheduled = True
            self._loop.submit(self._work)

    def _work(self) -> None:
        waiting = itertools.chain(self._due, self._backlog)
        for job_id in dict.fromkeys(itertools.islice(waiting, _JOBS_PER_TURN)):
            self._due.pop(job_id, None)
            self._backlog.pop(job_id, None)
            if job := self._table.live.get(job_id):
                self._look_at(job)

    def _group_changed(self, group_id: str, phase: Phase, encoded: bytes) -> None:
        if job_id := self._whose_turn(group_id):
            if runner := self.runners.get(job_id):
                runner.machine.group_changed(Record.FromString(encoded), clock.now())
            if runner or phase in (Phase.CREATED, Phase.REMOVED):
                self.wake(job_id, urgent=bool(runner) or phase is Phase.CREATED)

    def _whose_turn(self, group_id: str) -> str:
        """Only this job of a group is sent to its nodes, so the others lose nothing with those."""
        ready = (job.id for job in self._table.in_group(group_id) if not job.awaits)
        return self._occupants.get(group_id) or next(ready, "")

    def _look_at(self, job: LiveJob) -> None:
        cancellation = self._cancelled_arrays.get(job.array_id)
        if (runner := self.runners.get(job.id)) is None:
            stored = job.load()
            if cancellation:
                add_cancellation(stored.record, cancellation)
            group_id = stored.record.placement_group_id
            if stored.awaited or not group_id:
                self._progress(stored)
                return
            behind = not stored.record.attempts and self._whose_turn(group_id) != job.id
            if behind != (stored.record.reason == _BEHIND):
                stored.record.reason = _BEHIND * behind
                self._table.save(stored, sync=False)
            if behind:
                return
            self._occupants[group_id] = job.id
            group = Record.FromString(self._state.record_or_stand_in(group_id))
            runner = self.runners[job.id] = JobRunner(stored, group, self._services)
        if cancellation and cancellation != runner.stored.record.cancellation:
            runner.machine.cancel(cancellation, clock.now())
        self._step(runner)

    def _step(self, runner: JobRunner) -> None:
        stored, spool = runner.stored, self._services.spool
        if attempt := runner.machine.attempt:
            for node in attempt.record.nodes:
                if (node_id := node.endpoint.node_id) not in self._scheduler.node_ids:
                    dead = Node.FromString(self._state.dead_nodes.get(node_id) or b"")
                    attempt.node_died(node_id, dead.death_cause)
            attempt.await_uninformed(self._agents.informed_until, clock.now())
        step = runner.driver.step(clock.now())
        self._stepped.append((runner, step))
        if step.forget:
            self._tell_outcome(stored.record)
        if new_spool := (attempt or runner.machine.attempt) and spool.id not in stored.spools:
            stored.spools[spool.id] = spool.host
        array = self._table.live.get(stored.record.array_id)
        if array and array.state == JobRecord.PENDING and stored.record.start_time:
            parent = array.load()
            parent.record.state = JobRecord.RUNNING
            parent.record.start_time = stored.record.start_time
            self._table.save(parent, sync=False)
        if stored.record.end_time:
            self._end(stored)
        elif step.changed or new_spool:
            self._table.save(stored, sync=step.sync or bool(new_spool))
        if step.forget:
            self.wake(stored.record.job_id)

    def _tell_outcome(self, job: JobRecord) -> None:
        """Let the scheduler learn from an attempt. A group that others chose is never moved."""
        attempt, group_id = job.attempts[-1], job.placement_group_id
        if job.state == JobRecord.SUCCEEDED:
            self._scheduler.work_succeeded(group_id, (n.endpoint.node_id for n in attempt.nodes))
        elif job.owns_group and (node_id := failed_node(attempt)):
            if not job.end_time:
                self._scheduler.work_failed(group_id, node_id)
            elif job.state == JobRecord.FAILED:
                self._scheduler.work_failed_for_good(group_id, node_id)

    # Jobs that have no group yet, and arrays

    def _progress(self, stored: StoredJob, submitting: bool = False) -> None:
        """Move on a job that has no runner."""
        job = stored.record
        self._check_dependencies(stored)
        cancelled = job.HasField("cancellation")
        try:
            if not (cancelled or stored.awaited):
                (self._add_members if job.HasField("array") else self._start)(stored)
        except GcsError as error:
            if submitting:
                raise
            job.state, job.reason = JobRecord.FAILED, f"its group was refused: {error}"
        array = job.array
        ended = array.succeeded + array.failed + array.cancelled
        if cancelled and ended == array.submitted:
            job.state, job.reason = JobRecord.CANCELLED, job.cancellation.cause
        elif array.size and ended == array.size:
            job.state = JobRecord.SUCCEEDED if array.succeeded == ended else JobRecord.FAILED
            job.reason = f"{ended - array.succeeded:,} of its {ended:,} members did not succeed"
        if job.state in (JobRecord.PENDING, JobRecord.RUNNING):
            self._table.save(stored)
            return
        job.end_time, job.exit_code = clock.now(), int(job.state != JobRecord.SUCCEEDED)
        job.reason = job.reason if job.exit_code else ""
        self._end(stored)

    def _check_dependencies(self, stored: StoredJob) -> None:
        job, names = stored.record, []
        for other_id in list(stored.awaited) if not job.HasField("cancellation") else ():
            other = (self._table.get(other_id) or StoredJob()).record
            name = other.name or other_id[:8]
            if other_id in self._table.live:
                self._dependants[other_id][job.job_id] = None
                names.append(name)
            elif other.state == JobRecord.SUCCEEDED:
                stored.awaited.remove(other_id)
            else:
                job.cancellation.cause = f"the job {name}, which it waited for, did not succeed"
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        job.reason = f"waiting for {', '.join(names[:3])}{more} to succeed" if names else ""

    def _start(self, stored: StoredJob) -> None:
        """Have a job ask for its group, or take its turn in the one that it was given."""
        job = stored.record
        if job.placement_group_id:
            job.reason = _BEHIND if self._whose_turn(job.placement_group_id) else ""
            self.wake(job.job_id)
            return
        taken = self._scheduler.named(job.namespace, job.name)
        team = self._state.quotas.get(job.namespace)
        group = lowered(stored.group, team.quota) if team else stored.group
        spec = GroupSpec(
            id=job.job_id,
            sequence=next(self._state.sequence),
            name="" if taken else job.name,
            namespace=job.namespace,
            lease_id="",
            requirements=parse_requirements(group),
            owner=job.owner,
            array_id=job.array_id,
            by_user=stored.by_user,
        )
        self._scheduler.create([spec])
        job.placement_group_id = job.job_id  # A job and its own group have one id.

    def _add_members(self, stored: StoredJob) -> None:
        job, array, now = stored.record, stored.record.array, clock.now()
        live = array.submitted - array.succeeded - array.failed - array.cancelled
        room = min(array.size - array.submitted, (array.limit or array.size) - live)
        if room > _JOBS_PER_TURN:
            self.wake(job.job_id, urgent=False)
        for made in range(min(room, _JOBS_PER_TURN)):
            index = indexes_of(array.indexes)[array.submitted]
            member = StoredJob(
                record=job, env=stored.env, group=stored.group, by_user=stored.by_user
            )
            record = member.record
            for field in ("array", "after", "start_time"):
                record.ClearField(field)
            record.job_id, record.name = new_job_id(), f"{job.name or job.job_id[:8]}_{index}"
            record.state, record.submit_time = JobRecord.PENDING, now
            record.array_id, record.array_index = job.job_id, index
            try:
                self._start(member)
            except GcsError:
                if not live + made:
                    raise
                self._backlog.pop(job.job_id, None)  # The end of a member will wake it.
                return
            self._table.save(member)
            array.submitted += 1

    def _cancel_members(self, array: JobRecord) -> None:
        self._cancelled_arrays[array.job_id] = array.cancellation
        for member in self._table.within(array.job_id):
            self.wake(member.id, urgent=member.id in self.runners)

    def _end(self, stored: StoredJob) -> None:
        job = stored.record
        self._table.save(stored)
        self._state.events.add(ending_of(job, self._state.node_name))
        self.runners.pop(job.job_id, None)
        self._cancelled_arrays.pop(job.job_id, None)
        self._leases.detach(stored.lease_id, job.job_id)
        if job.state == JobRecord.FAILED:
            log.info("a job failed", job=job.job_id, name=job.name, exit_code=job.exit_code)
        if job.owns_group:
            cancelled = job.state == JobRecord.CANCELLED
            how = "was cancelled" if cancelled else f"ended with exit code {job.exit_code}"
            self._scheduler.remove(job.placement_group_id, f"its job {how}")
        for other_id in stored.awaited:
            self._dependants.get(other_id, {}).pop(job.job_id, None)
        for dependant in self._dependants.pop(job.job_id, ()):
            self.wake(dependant, urgent=False)
        if self._occupants.get(job.placement_group_id) == job.job_id:
            del self._occupants[job.placement_group_id]
        if successor := self._whose_turn(job.placement_group_id):
            self.wake(successor, urgent=False)
        if array := self._table.live.get(job.array_id):
            parent = array.load()
            parent.record.array.succeeded += job.state == JobRecord.SUCCEEDED
            parent.record.array.failed += job.state == JobRecord.FAILED
            parent.record.array.cancelled += job.state == JobRecord.CANCELLED
            self._table.save(parent)
            self.wake(array.id, urgent=False)

    def _abandoned(self, job_id: str, cause: str) -> None:
        self.cancel(job_id, Cancellation(cause=cause))

    def _notify(self, job_id: str) -> None:
        for listener in list(self._listeners.get(job_id, ())):
            listener()
