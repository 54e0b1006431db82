"""Decides every launch, stop and restart of a job. It has no I/O, clock or thread of its own.

The driver reports events, calls `step`, stores the record if that has changed, and only then
carries out the instructions. So no rank starts before its attempt is on record, and no node
forgets an ending before that is. A driver that takes over a stored record finds its ranks again.
"""

import logging
import math
from typing import NamedTuple

from gcs_common.model.errors import (
    FailedPrecondition,
    GcsError,
    GroupRemoved,
    InfeasibleOnActiveOption,
)
from gcs_common.model.requirements import DEFAULT_GRACE_PERIOD, option_name, parse_requirements
from gcs_common.transport.retries import Backoff
from gcs_common.work import frameworks
from gcs_common.work.attempt import AttemptTracker, Instruction, Stop, plan_attempt
from gcs_common.work.manifest import MISSING
from gcs_common.work.nodes import NO_AGENTS
from gcs_common.work.runs import ranks_of
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.job_pb2 import Cancellation, JobAttempt, JobRecord
from gcs_protos.v1.work_pb2 import Ending

_COSTLY = (JobAttempt.FAILED, JobAttempt.INTERRUPTED, JobAttempt.UNKNOWN)
_KEPT_ATTEMPTS = 100
_KEPT_BYTES = 256 << 10
_REPORT_AFTER = 5.0
_CRASH_LOOP_SECONDS = 10.0
_CRASH_LOOP_BACKOFF = Backoff(0.1, 2, 60.0)


class Remark(NamedTuple):
    """A sentence for the job's log."""

    attempt: int
    level: int
    text: str


class JobStep(NamedTuple):
    """All that has changed since the last step."""

    changed: bool
    """Whether the record has."""
    sync: bool
    """False if a node would repeat the news, or nothing rests on it."""
    remarks: list[Remark]
    instructions: list[Instruction]
    """For the nodes of the latest attempt."""
    forget: bool
    """Whether that attempt is over, and its nodes may drop all that they keep of it."""


def add_cancellation(record: JobRecord, cancellation: Cancellation) -> None:
    """Note that a job is to stop. Once that has been asked for, only a kill changes anything."""
    if not record.cancellation.cause:
        record.cancellation.cause, record.cancellation.by = cancellation.cause, cancellation.by
    record.cancellation.kill |= cancellation.kill


class JobMachine:
    """One job in one group. It changes `record`, and reads `group`.

    `patience` is how long a node may take to account for ranks whose bundles are gone, and the
    group's record to show a loss that a node has reported.
    """

    def __init__(self, record: JobRecord, group: Record, patience: float, now: float) -> None:
        self.record = record
        self.attempt: AttemptTracker | None = None
        """The one under way. It takes the events about nodes."""
        self.fault: Ending | GcsError | None = None
        """What is behind the record's `reason` once the job has ended, if this driver saw it."""
        self.results: dict[int, bytes] = {}
        self._patience, self._now = patience, now
        self._changed = self._sync = False
        self._remarks: list[Remark] = []
        self._advice: list[str] = []
        self._cancelled_at, self._told_restart_by = now, 0.0
        self._quick_failures, self._not_before = 0, now
        if record.attempts and not record.attempts[-1].end_time:
            self._track(resumed=True)
        self.group_changed(group, now)

    @property
    def wake_at(self) -> float:
        """When to call `step` even if there is no event."""
        if (attempt := self.attempt) is None:
            times = [self._not_before]
        else:
            obstacle = attempt.obstacle
            times = [attempt.wake_at, self._stalls_at(attempt), self._abandons_at()]
            times.append(obstacle[1] + _REPORT_AFTER if obstacle else math.inf)
        return min((time for time in times if time > self._now), default=math.inf)

    def group_changed(self, group: Record, now: float) -> None:
        """Take the group's latest record."""
        self.group = group
        if self.attempt:
            self.attempt.group_changed(group, now)

    def cancel(self, cancellation: Cancellation, now: float) -> None:
        """Stop the job for good."""
        if not self.record.HasField("cancellation"):
            self._cancelled_at = now
        add_cancellation(self.record, cancellation)
        self._save()

    def step(self, now: float) -> JobStep:
        """Draw the conclusions from all events so far. After `forget`, step again."""
        self._now, forget = now, False
        instructions: list[Instruction] = []
        if self.attempt is None and not self.record.end_time:
            self._begin_or_end()
        if attempt := self.attempt:
            instructions = self._supervise(attempt)
            if forget := attempt.over:
                self._conclude(attempt)
        step = JobStep(self._changed, self._sync, self._remarks, instructions, forget)
        self._changed, self._sync, self._remarks = False, False, []
        return step

    def _begin_or_end(self) -> None:
        record, group = self.record, self.group
        if self._end_if_unwanted():
            return
        self._tell_of_wait()
        if (
            group.state != Record.CREATED
            or group.HasField("notice")
            or group.restart_by
            or self._now < self._not_before
        ):
            return
        index = group.active_option_index
        option = parse_requirements(group).options[index]
        if not (ranks := ranks_of(record.spec, option)):
            cause = f"the run needs GPUs, and the active option {index} has none"
            self._end(JobRecord.FAILED, InfeasibleOnActiveOption(cause))
        elif not all(endpoint.address for endpoint in group.endpoints):
            self._end(JobRecord.FAILED, FailedPrecondition(NO_AGENTS))
        else:
            while record.attempts and (
                len(record.attempts) >= _KEPT_ATTEMPTS
                or sum(attempt.ByteSize() for attempt in record.attempts) > _KEPT_BYTES
            ):
                del record.attempts[0]
            planned = plan_attempt(record.attempt_count, ranks, group, self._now)
            record.attempts.append(planned)
            record.attempt_count += 1
            self._save()
            self._track(resumed=False)
            sizes = f"world size {len(planned.ranks)}, nodes {len(planned.nodes)}"
            self._say(logging.INFO, f"running on {option_name(group, index)} ({sizes})")
            advice = frameworks.advice(record.spec, option, planned, group)
            for sentence in advice if advice != self._advice else ():
                self._say(logging.WARNING, sentence)
            self._advice = advice

    def _tell_of_wait(self) -> None:
        group, left = self.group, self.group.restart_by - self._now
        if left >= 1 and group.restart_by != self._told_restart_by and not group.HasField("notice"):
            self._told_restart_by = group.restart_by
            self._say(logging.INFO, f"waiting up to {left:.0f} s for other nodes, which are busy")

    def _end_if_unwanted(self) -> bool:
        record, group = self.record, self.group
        if record.HasField("cancellation"):
            self._end(JobRecord.CANCELLED, GcsError(record.cancellation.cause))
        elif group.state == Record.REMOVED:
            limit = group.policy.time_limit
            used_up = limit and round(group.held_seconds, 3) >= round(limit, 3)
            state = JobRecord.FAILED if used_up else JobRecord.CANCELLED
            self._end(state, GroupRemoved(record.placement_group_id, group.removal_cause))
        elif record.owns_group and group.notice.reason == Notice.TIME_LIMIT:
            ahead, limit = group.notice.deadline - group.notice.start_time, group.policy.time_limit
            cause = f"it got notice {ahead:,.0f} s before its time limit of {limit:,.10g} s"
            self._end(JobRecord.FAILED, GcsError(cause))
        return bool(record.end_time)

    def _supervise(self, attempt: AttemptTracker) -> list[Instruction]:
        record, now = self.record, self._now
        instructions = attempt.settle(now, abandon=now >= self._abandons_at())
        if record.HasField("cancellation") and not attempt.over:
            attempt.end_with(JobAttempt.CANCELLED, record.cancellation.cause, None)
        elif now >= self._stalls_at(attempt) and not attempt.over:
            cause = f"no rank wrote anything for {record.spec.stall_timeout:g} s"
            attempt.end_with(JobAttempt.FAILED, cause, GcsError(cause))
        instructions += attempt.settle(now, abandon=False)  # Nodes that need never be called.
        instructions += attempt.instruct(self._how_to_stop(attempt), self._grace_period)
        if attempt.changed:
            attempt.changed = False
            self._save()
        obstacle = attempt.obstacle
        reason = obstacle[0] if obstacle and now >= obstacle[1] + _REPORT_AFTER else ""
        if reason and not record.reason:
            self._say(logging.WARNING, reason)
        started = attempt.record.start_time
        state = JobRecord.RUNNING if started else JobRecord.PENDING
        if attempt.ranks_started or (state, bool(reason)) != (record.state, bool(record.reason)):
            attempt.ranks_started = False
            record.state, record.reason, self._changed = state, reason, True
            record.start_time = record.start_time or started
        return instructions

    def _how_to_stop(self, attempt: AttemptTracker) -> Stop:
        record = self.record
        if record.cancellation.kill:
            return Stop.KILL
        if record.HasField("cancellation"):
            return Stop.WITH_NOTICE if record.spec.command else Stop.NOW
        # After a last failure the others get a moment to fail too, and to say what they saw.
        restarts = attempt.record.outcome in _COSTLY and record.restarts < record.spec.max_restarts
        return Stop.NOW if restarts and not self.group.HasField("notice") else Stop.SOON

    def _conclude(self, tracker: AttemptTracker) -> None:
        record, attempt = self.record, tracker.record
        tracker.conclude(self._now)
        record.state, record.reason, self.attempt = JobRecord.PENDING, "", None
        self._save()
        spent, allowed = record.restarts, record.spec.max_restarts
        if attempt.outcome == JobAttempt.SUCCEEDED:
            record.state, record.end_time = JobRecord.SUCCEEDED, self._now
            self.results = tracker.results
            return
        # A last failure that came before a cancellation is the truer ending. A lost node is not,
        # since stopping a job may be what cut it off.
        if attempt.outcome == JobAttempt.FAILED and (spent >= allowed or MISSING in attempt.cause):
            self._fail(tracker)
            return
        if self._end_if_unwanted():
            return
        if attempt.outcome not in _COSTLY:
            out_of_time = self.group.notice.reason == Notice.TIME_LIMIT
            then = "" if out_of_time else "; it will be started again"
            self._say(logging.INFO, attempt.cause + then)
        elif spent >= allowed:
            self._fail(tracker)
        else:
            record.restarts += 1
            delay = self._restart_delay(attempt)
            self._not_before = self._now + delay
            when = f"in {delay:.0f} s" if delay >= 1 else "will follow"
            self._say(logging.WARNING, f"{attempt.cause}; restart {spent + 1} of {allowed} {when}")

    def _restart_delay(self, attempt: JobAttempt) -> float:
        """Nothing, unless the job keeps failing as soon as it starts."""
        brief = self._now - attempt.launch_time < _CRASH_LOOP_SECONDS
        in_a_row = self._quick_failures + 1 if brief and attempt.outcome == JobAttempt.FAILED else 0
        self._quick_failures = in_a_row
        return _CRASH_LOOP_BACKOFF.delay(in_a_row - 2) if in_a_row > 1 else 0

    def _fail(self, tracker: AttemptTracker) -> None:
        attempt, allowed = tracker.record, self.record.spec.max_restarts
        reason = attempt.cause
        if self.record.restarts >= allowed and (allowed or attempt.outcome != JobAttempt.FAILED):
            reason += f"; no restart is left (max_restarts is {allowed})"
        self._end(JobRecord.FAILED, GcsError(reason))
        self.record.exit_code, self.fault = attempt.exit_code or 1, tracker.fault

    def _end(self, state: JobRecord.State.ValueType, error: GcsError) -> None:
        record = self.record
        record.state, record.reason, record.exit_code = state, str(error), 1
        record.end_time, self.fault = self._now, error
        self._save()

    def _track(self, resumed: bool) -> None:
        attempt, is_command = self.record.attempts[-1], bool(self.record.spec.command)
        self.attempt = AttemptTracker(attempt, is_command, self._patience, self._now, resumed)

    def _stalls_at(self, attempt: AttemptTracker) -> float:
        """Silence counts only while every node would pass on output, and no notice is in force."""
        seconds = self.record.spec.stall_timeout
        if not seconds or attempt.record.outcome or self.group.HasField("notice"):
            return math.inf
        return math.inf if attempt.obstacle else attempt.last_output + seconds

    def _abandons_at(self) -> float:
        """Removing a cancelled job's group ends its ranks, even on a node out of reach."""
        record = self.record
        if not (record.owns_group and record.HasField("cancellation")):
            return math.inf
        return self._cancelled_at + (0 if record.cancellation.kill else self._grace_period)

    @property
    def _grace_period(self) -> float:
        policy = self.group.policy
        return policy.grace_period if policy.HasField("grace_period") else DEFAULT_GRACE_PERIOD

    def _save(self) -> None:
        self._changed = self._sync = True

    def _say(self, level: int, text: str) -> None:
        self._remarks.append(Remark(self.record.attempt_count - 1, level, text))
