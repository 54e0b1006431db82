"""One attempt at a job: which nodes to start, when to stop them, and what came of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from gcs_common.model.errors import (
    ConnectionRefused,
    FailedPrecondition,
    GcsError,
    GroupMoved,
    NodeLost,
    NotFound,
    Unauthenticated,
)
from gcs_common.work import exits
from gcs_common.work.nodes import (
    UNREACHABLE_SECONDS,
    bundles_by_node,
    holds,
    node_name,
    time_to_answer,
)
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.job_pb2 import AttemptNode, JobAttempt, RankStatus
from gcs_protos.v1.task_service_pb2 import (
    BreakBarrierRequest,
    LaunchRanksResponse,
    StopRanksRequest,
)
from gcs_protos.v1.work_pb2 import Ending

_CAUSE_CHARACTERS = 2000
_UNFINISHED = (RankStatus.PENDING, RankStatus.RUNNING)
# The first thing to go wrong is the cause, unless one of these follows: ranks often fail because a
# peer has vanished, and a gang that was giving way may not get to finish doing so.
_GRAVITY = {
    JobAttempt.OUTCOME_UNSPECIFIED: 0,
    JobAttempt.FAILED: 1,
    JobAttempt.GAVE_WAY: 1,
    JobAttempt.CANCELLED: 1,
    JobAttempt.INTERRUPTED: 2,
    JobAttempt.UNKNOWN: 3,
}
_NOTICES = {
    Notice.UPGRADE: "a move to a better option",
    Notice.DRAIN: "a drain",
    Notice.EVICTION: "an eviction",
    Notice.OVERDUE_REPAIR: "an overdue repair",
    Notice.PAUSE: "a pause",
    Notice.TIME_LIMIT: "its time limit",
}


class Follow(NamedTuple):
    """Call `LaunchRanks` on a node, and repeat the call whenever its connection breaks."""

    node: int
    master_port: int
    follow_only: bool


class Unfollow(NamedTuple):
    """End that call."""

    node: int


class Tell(NamedTuple):
    """Make a call to a node that is followed, until it gets through."""

    node: int
    request: StopRanksRequest | BreakBarrierRequest


Instruction: TypeAlias = Follow | Unfollow | Tell


class Stop(IntEnum):
    """An order to end ranks. A node is told again only of a higher one, which overrides it."""

    NONE = 0
    SOON = 1
    """SIGTERM, once they have had a moment to fail by themselves."""
    NOW = 2
    """SIGTERM at once."""
    WITH_NOTICE = 3
    """The job is cancelled: its notice signal, and a kill after the grace period."""
    KILL = 4


@dataclass(slots=True)
class _NodeProgress:
    """What is known of a node's ranks since this driver began."""

    node: AttemptNode
    reached: bool
    """Whether the node may have been told to start them."""
    in_doubt: bool
    """Whether it may have been told so by a call whose answer was lost."""
    followed: bool = False
    """Whether this driver has made its call to the node."""
    answered: bool = False
    """Whether that call has brought news, so that the node knows of the ranks."""
    closed: bool = False
    """Whether the call has ended, with `error` if it failed."""
    error: GcsError | None = None
    over: bool = False
    """Whether its ranks are accounted for, and nothing more is expected of it."""
    released: bool = False
    """Whether the node has said that the bundles are gone."""
    held: bool = True
    """Whether the group's record says that they are not."""
    taken_at: float = math.inf
    """Since when it has said that they are."""
    patience: float = 0.0
    """For how long it may then be silent."""
    dead: str = ""
    """Why the daemon has declared it dead, if it has."""
    trouble: GcsError | None = None
    """Why it cannot be reached just now."""
    since: float = 0.0
    """When any of that last changed, or the node last sent anything."""
    stop: Stop = Stop.NONE

    @property
    def may_have_started(self) -> bool:
        """Whether ranks may have run although the node has not said so."""
        # A node that still holds the bundles would remember any ranks that it had started.
        would_know = not self.in_doubt or (self.held and not self.released)
        return self.reached and not (self.error and would_know)


def plan_attempt(number: int, ranks: Mapping[int, int], group: Record, now: float) -> JobAttempt:
    """An attempt on a placement. `ranks` has the count for each bundle that has any."""
    attempt = JobAttempt(
        number=number, option_index=group.active_option_index, epoch=group.epoch, launch_time=now
    )
    for node in bundles_by_node(group, ranks).values():
        count = sum(ranks[claim.bundle_index] for claim in node.claims)
        attempt.nodes.add(
            endpoint=node.endpoint,
            bundles=node.claims,
            first_rank=len(attempt.ranks),
            rank_count=count,
        )
        attempt.ranks.extend([RankStatus(state=RankStatus.PENDING)] * count)
    return attempt


def node_of(attempt: JobAttempt, rank: int) -> AttemptNode:
    """The node on which a rank runs."""
    return next(node for node in attempt.nodes if rank < node.first_rank + node.rank_count)


def failed_node(attempt: JobAttempt) -> str:
    """The id of the node on which an attempt failed, if that can be told."""
    if attempt.outcome != JobAttempt.FAILED:
        return ""
    failed = (
        rank for rank, status in enumerate(attempt.ranks) if status.state == RankStatus.FAILED
    )
    rank = next(failed, 0 if len(attempt.nodes) == 1 else None)
    return "" if rank is None else node_of(attempt, rank).endpoint.node_id


def rank_name(attempt: JobAttempt, rank: int) -> str:
    """A rank, for people to read."""
    return f"rank {rank} on {node_name(node_of(attempt, rank).endpoint)}"


class AttemptTracker:
    """Keeps an attempt's record true. Nodes are named by their positions in it.

    The first node is started alone: it picks rank 0's port, and keeps rival gangs out.
    """

    def __init__(
        self, record: JobAttempt, is_command: bool, patience: float, now: float, resumed: bool
    ) -> None:
        """`patience` is how long a node and the daemon may disagree. See `JobMachine`."""
        self.record = record
        self.changed = False
        """Whether the record has news, other than that ranks have started."""
        self.ranks_started = False
        self.last_output = now
        self.fault: Ending | GcsError | None = None
        """What is behind the record's `cause`, if this driver saw it."""
        self.results: dict[int, bytes] = {}
        """What each rank's function has returned."""
        self._is_command, self._patience = is_command, patience
        self._parts = [_NodeProgress(node, resumed, resumed, since=now) for node in record.nodes]
        self._master_port = 0
        self._first_death: BreakBarrierRequest | None = None
        self._barrier_told = False
        self._notice = "a notice"

    @property
    def over(self) -> bool:
        """Whether nothing more will be heard from any node."""
        return all(part.over for part in self._parts)

    @property
    def obstacle(self) -> tuple[str, float] | None:
        """What a node that is waited for is stuck on, and since when."""
        for part in self._parts:
            if part.followed and not part.over and (part.trouble or not self._started(part)):
                busy = "other work is using its bundles, or it is fetching the job's files"
                return (
                    f"waiting for {node_name(part.node.endpoint)}: {part.trouble or busy}",
                    part.since,
                )
        return None

    @property
    def wake_at(self) -> float:
        """When a node may have to be given up."""
        return min(
            (self._deadline(part) for part in self._parts if not part.over), default=math.inf
        )

    # Events

    def group_changed(self, group: Record, now: float) -> None:
        """Take the group's latest record."""
        if why := _NOTICES.get(group.notice.reason):
            self._notice = f"a notice of {why}"
        for part in self._parts:
            if part.held and not holds(group, part.node.endpoint.node_id, part.node.bundles):
                part.held, part.since, part.taken_at = False, now, now
                part.patience = max(self._patience, time_to_answer(group))

    def node_died(self, node_id: str, cause: str) -> None:
        """Learn that the daemon has declared a node dead."""
        for part in self._parts:
            if part.node.endpoint.node_id == node_id:
                part.dead = cause or "it died"

    def await_uninformed(self, informed_until: Callable[[str], float], now: float) -> None:
        """Go on waiting for a node that is alive, and has yet to hear that its bundles are gone."""
        for part in self._parts:
            silent = not (part.held or part.closed)
            if silent and informed_until(part.node.endpoint.node_id) < part.taken_at:
                part.since = now

    def sent(self, node: int) -> None:
        """Learn that a `Follow` may have reached its node."""
        self._parts[node].reached = True

    def answered(self, node: int, news: LaunchRanksResponse, now: float) -> None:
        """Take a node's news."""
        if (part := self._parts[node]).over:
            return
        if news.output or part.trouble or not self._started(part):
            self.last_output = now
        part.reached = part.answered = True
        part.trouble, part.since = None, now
        if news.master_port:
            self._master_port = news.master_port
            self.record.start_time = self.record.start_time or now
            for rank in () if self._started(part) else self._ranks(part):
                rank.state, self.ranks_started = RankStatus.RUNNING, True
        for ending in news.endings:
            if 0 <= ending.rank - part.node.first_rank < part.node.rank_count:
                self._take_ending(part, ending)

    def interrupted(self, node: int, error: GcsError, now: float) -> None:
        """Learn that a node cannot be reached just now."""
        part = self._parts[node]
        if part.trouble is None:
            part.since = now
        part.trouble, part.in_doubt = error, True

    def closed(self, node: int, error: GcsError | None, now: float) -> None:
        """Learn that a node has said all that it will."""
        part = self._parts[node]
        part.closed, part.error, part.trouble, part.since = True, error, None, now
        part.released |= isinstance(error, FailedPrecondition | Unauthenticated)

    def excuse_silence(self, now: float) -> None:
        """Learn that the ranks could not have written anything until now."""
        self.last_output = now

    def excuse_stall(self, now: float) -> None:
        """Give every node its full time again."""
        self.last_output = now
        for part in self._parts:
            part.since = now

    def end_with(
        self, outcome: JobAttempt.Outcome.ValueType, cause: str, fault: Ending | GcsError | None
    ) -> None:
        """Have the ranks stopped, and take this for the reason unless there is a better one."""
        record = self.record
        if _GRAVITY[outcome] > _GRAVITY[record.outcome]:
            record.outcome, record.cause = outcome, cause[:_CAUSE_CHARACTERS]
            self.fault, self.changed = fault, True
            record.exit_code = exits.shell_code(fault.exit_code) if isinstance(fault, Ending) else 0

    # Decisions

    def settle(self, now: float, abandon: bool) -> list[Instruction]:
        """Be done with nodes that have finished or are lost; with `abandon`, or out of reach."""
        instructions: list[Instruction] = []
        for index, part in enumerate(self._parts):
            if not part.over and (now >= self._deadline(part) or (abandon and part.trouble)):
                part.over = True
                self._account_for(part)
                if part.followed and not part.closed:
                    instructions.append(Unfollow(index))
        return instructions

    def instruct(self, stop: Stop, grace_period: float) -> list[Instruction]:
        """What to tell the nodes now. `stop` applies once the attempt has an outcome."""
        instructions: list[Instruction] = []
        going = not self.record.outcome and all(p.held or p.over for p in self._parts)
        for index, part in enumerate(self._parts):
            if part.over:
                continue
            if not part.followed and (not going or not index or self._master_port):
                part.followed = True
                follow_only = not going or self._started(part)
                instructions.append(Follow(index, self._master_port, follow_only))
            if self.record.outcome and part.answered and not part.closed and stop > part.stop:
                part.stop = stop
                seconds = {Stop.WITH_NOTICE: grace_period, Stop.KILL: 0}.get(stop)
                request = StopRanksRequest(urgent=stop > Stop.SOON, grace_period=seconds)
                instructions.append(Tell(index, request))
        # One rank that will never come breaks every round, so the barrier need hear of no other.
        if self._first_death and self._parts[0].answered and not (self._barrier_told or self.over):
            self._barrier_told = True
            instructions.append(Tell(0, self._first_death))
        return instructions

    def conclude(self, now: float) -> None:
        """Give the attempt its final outcome, once it is `over`."""
        record = self.record
        record.end_time = now
        if not record.outcome:
            record.outcome = JobAttempt.SUCCEEDED
        elif record.outcome == JobAttempt.INTERRUPTED and not record.start_time:
            record.outcome = JobAttempt.NOT_STARTED

    def _deadline(self, part: _NodeProgress) -> float:
        if part.closed:
            # The group's record says why bundles went, and where the next attempt may go.
            return part.since + self._patience if part.released and part.held else -math.inf
        if part.dead or (not part.held and isinstance(part.trouble, ConnectionRefused)):
            return -math.inf
        if not part.reached and not part.followed:
            hopeless = self.record.outcome or not all(p.held or p.over for p in self._parts)
            return -math.inf if hopeless or not part.held else math.inf
        if not part.held:
            return part.since + part.patience
        return part.since + UNREACHABLE_SECONDS if part.trouble and not part.reached else math.inf

    def _take_ending(self, part: _NodeProgress, ending: Ending) -> None:
        record, rank = self.record, self.record.ranks[ending.rank]
        part.released |= ending.kind == Ending.RELEASED and not ending.gave_way
        if rank.state not in _UNFINISHED:
            return
        name, self.changed = rank_name(record, ending.rank), True
        done = ending.kind == (Ending.EXITED if self._is_command else Ending.RETURNED)
        done = done and not ending.exit_code and not ending.gave_way
        rank.state = RankStatus.STOPPED
        if ending.kind == Ending.EXITED:
            rank.exit_code = ending.exit_code
        if done:
            rank.state, self.results[ending.rank] = RankStatus.SUCCEEDED, ending.payload
        elif ending.gave_way:
            self.end_with(JobAttempt.GAVE_WAY, f"the gang gave way to {self._notice}", None)
        elif ending.kind == Ending.RELEASED:
            self.end_with(JobAttempt.INTERRUPTED, exits.describe(ending, name), ending)
        elif not record.outcome:
            rank.state = RankStatus.FAILED
            self.end_with(JobAttempt.FAILED, exits.describe(ending, name), ending)
        self._note_death(ending.rank, f"{name} has {'ended' if done else 'failed'}")

    def _account_for(self, part: _NodeProgress) -> None:
        """Say what became of the ranks whose end a node never reported."""
        if not (unfinished := [rank for rank in self._ranks(part) if rank.state in _UNFINISHED]):
            return
        name, problem = node_name(part.node.endpoint), part.error or part.trouble
        self._note_death(part.node.first_rank, f"{name} was lost")
        if self._started(part) or part.may_have_started:
            why = part.dead or problem or "it fell silent"
            loss = NodeLost(f"lost {name}, so how its ranks ended is unknown: {why}")
            self.end_with(JobAttempt.UNKNOWN, str(loss), loss)
            for rank in unfinished:
                rank.state, self.changed = RankStatus.UNKNOWN, True
        elif part.held and problem and not part.dead and not isinstance(problem, NotFound):
            kind = type(problem) if part.error else NodeLost
            failure = kind(f"the ranks of {name} could not be started: {problem}")
            self.end_with(JobAttempt.FAILED, str(failure), failure)
        elif not self.record.outcome:
            moved = GroupMoved(f"the placement changed before {name} had started its ranks")
            self.end_with(JobAttempt.INTERRUPTED, str(moved), moved)

    def _note_death(self, rank: int, cause: str) -> None:
        if self._first_death is None and len(self.record.ranks) > 1:
            self._first_death = BreakBarrierRequest(rank=rank, cause=cause)

    def _ranks(self, part: _NodeProgress) -> list[RankStatus]:
        return self.record.ranks[part.node.first_rank : part.node.first_rank + part.node.rank_count]

    def _started(self, part: _NodeProgress) -> bool:
        return self.record.ranks[part.node.first_rank].state != RankStatus.PENDING
