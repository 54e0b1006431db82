"""Carries a `JobMachine`'s instructions to the nodes, and their news back to it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeAlias

from google.protobuf.empty_pb2 import Empty

from gcs_common.model.errors import ClientClosed, GcsError
from gcs_common.model.requirements import parse_requirements
from gcs_common.transport import retries
from gcs_common.transport.calls import ClientCall, Stream
from gcs_common.transport.trust import Token
from gcs_common.work import frameworks
from gcs_common.work.attempt import AttemptTracker, Follow, Tell, Unfollow
from gcs_common.work.machine import JobMachine, JobStep
from gcs_common.work.nodes import UNREACHABLE_SECONDS, setting_of
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.group_pb2 import NodeEndpoint
from gcs_protos.v1.job_pb2 import JobAttempt

_Order: TypeAlias = (
    pb.StopRanksRequest
    | pb.SignalRanksRequest
    | pb.AcknowledgeOutputRequest
    | pb.BreakBarrierRequest
)


class AgentLine(Protocol):
    """A way to call one agent with a group's secret."""

    def start(self, call: ClientCall[Any]) -> int:
        """Make a call, and return its id."""

    def cancel(self, call_id: int) -> None:
        """End a call from this side."""

    def release(self) -> None:
        """Make no more calls. Those under way go on for a while."""


class DriverHost(Protocol):
    """The client or the daemon, as a driver needs it. Calls may come from any thread."""

    def connect(self, node: NodeEndpoint) -> AgentLine:
        """A line to a node's agent."""

    def post(self, event: Callable[[float], object], step: bool = True) -> None:
        """Call an event with the time, on the driver's thread, and then perhaps step."""

    def take_output(self, ranks: "NodeRanks", news: pb.LaunchRanksResponse) -> None:
        """Take output without blocking, and if it asks for that, call `ranks.consumed` later."""

    def after_output(self, event: Callable[[float], object]) -> None:
        """As `post`, once the output taken so far is safe."""

    def cursor(self, attempt: int, node_id: str) -> int:
        """How much of a node's output an earlier driver has taken."""


class NodeRanks(ClientCall[pb.LaunchRanksResponse]):
    """The call that follows one node's ranks."""

    request: pb.LaunchRanksRequest

    def __init__(
        self, host: DriverHost, tracker: AttemptTracker, index: int, request: pb.LaunchRanksRequest
    ) -> None:
        super().__init__(request, pb.LaunchRanksResponse, retries.always)
        endpoint = tracker.record.nodes[index].endpoint
        self.node_id, self.attempt = endpoint.node_id, request.launch
        self.requested = self.acknowledged = 0
        """The cursors for which the node has asked for an acknowledgement, and has had one."""
        self._host, self._tracker, self._index = host, tracker, index
        self._steady = False
        """Whether the ranks have started and the node is reachable, so output changes nothing."""
        self._line = host.connect(endpoint)
        self._calls = [self._line.start(self)]

    def received(self, response: pb.LaunchRanksResponse) -> None:
        self.request.cursor, self.request.follow_only = response.cursor, True
        if response.acknowledge:
            self.requested = response.cursor
        if response.output:
            self._host.take_output(self, response)
        step = not self._steady or bool(response.endings)
        self._steady = bool(response.master_port)
        self._host.post(partial(self._tracker.answered, self._index, response), step)

    def interrupted(self, error: GcsError) -> None:
        self._steady = False
        self._host.post(partial(self._tracker.interrupted, self._index, error))

    def ended(self, error: GcsError | None) -> None:
        self._host.after_output(partial(self._tracker.closed, self._index, error))

    def consumed(self, cursor: int) -> None:
        """Let the ranks write on."""
        self.acknowledged = cursor
        self._host.post(self._tracker.excuse_silence, step=False)
        if self._calls:
            self.tell(pb.AcknowledgeOutputRequest(cursor=cursor), UNREACHABLE_SECONDS)

    def tell(
        self,
        request: _Order,
        timeout: float = math.inf,
    ) -> None:
        """Make a call about these ranks. Without a timeout it is repeated until `forget`."""
        run_id, launch = self.request.run_id, self.request.launch
        if isinstance(request, pb.BreakBarrierRequest):
            request.scope = f"{run_id}/{launch}"
        else:
            request.run_id, request.launch = run_id, launch
        with suppress(ClientClosed):
            call_id = self._line.start(Stream(request, Empty, retries.always, timeout))
            if timeout == math.inf:
                self._calls.append(call_id)

    def unfollow(self) -> None:
        """End the calls that would be repeated for ever."""
        while self._calls:
            self._line.cancel(self._calls.pop())

    def release(self) -> None:
        """Leave the ranks to themselves."""
        self.unfollow()
        self._line.release()


class JobDriver:
    """All of its methods run on one thread."""

    def __init__(
        self, machine: JobMachine, launch: pb.LaunchRanksRequest, token: Token, host: DriverHost
    ) -> None:
        """`launch` has what every launch is told: at least the spec, with its variables."""
        self.machine = machine
        self.nodes: dict[int, NodeRanks] = {}
        """The nodes of the latest attempt that have been called, by their positions in it."""
        self._launch, self._token, self._host = launch, token, host
        self._tracker: AttemptTracker | None = None
        self._shared: pb.LaunchRanksRequest | None = None

    def step(self, now: float) -> JobStep:
        """Step the machine. Store its record, then `apply` the result, before stepping again."""
        if tracker := self.machine.attempt:
            for index, ranks in self.nodes.items():
                if ranks.sent:
                    tracker.sent(index)
                if ranks.requested > ranks.acknowledged:  # Its ranks may be waiting for a reader.
                    tracker.excuse_silence(now)
        step = self.machine.step(now)
        self._tracker = self.machine.attempt or tracker
        return step

    def apply(self, step: JobStep) -> None:
        """Carry out a step's instructions."""
        for instruction in step.instructions:
            match instruction:
                case Follow():
                    self._follow(instruction)
                case Unfollow(node):
                    self.nodes[node].unfollow()
                case Tell(node, request):
                    self.nodes[node].tell(request)
        if step.forget:
            self.forget()

    def forget(self) -> None:
        """Have each node kill what is left of the attempt, and drop it."""
        for ranks in self.nodes.values():
            ranks.tell(pb.StopRanksRequest(forget=True), UNREACHABLE_SECONDS)
        self.release()

    def release(self) -> None:
        """Stop following."""
        self._shared = None
        while self.nodes:
            self.nodes.popitem()[1].release()

    def _follow(self, follow: Follow) -> None:
        assert self._tracker
        attempt = self._tracker.record
        node = attempt.nodes[follow.node]
        request = pb.LaunchRanksRequest(
            run_id=self.machine.record.job_id,
            launch=attempt.number,
            follow_only=follow.follow_only,
            cursor=self._host.cursor(attempt.number, node.endpoint.node_id),
            acknowledges=True,
        )
        if not follow.follow_only:
            self._shared = self._shared or self._describe(attempt)
            request.MergeFrom(self._shared)
            request.bundles.extend(node.bundles)
            request.first_rank, request.node_rank = node.first_rank, follow.node
            request.master_port = follow.master_port
        self.nodes[follow.node] = NodeRanks(self._host, self._tracker, follow.node, request)

    def _describe(self, attempt: JobAttempt) -> pb.LaunchRanksRequest:
        """What every node is told."""
        job, group = self.machine.record, self.machine.group
        node_ids = [n.endpoint.node_id for n in attempt.nodes for _ in range(n.rank_count)]
        option = parse_requirements(group).options[attempt.option_index]
        request = pb.LaunchRanksRequest(
            setting=setting_of(group, self._token, f"{job.job_id}/{attempt.number}", node_ids),
            epoch=attempt.epoch,
            node_count=len(attempt.nodes),
            isolated=frameworks.isolates_ranks(job.spec, option),
        )
        request.MergeFrom(self._launch)
        env = request.spec.env
        env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", f"{math.ceil(group.policy.grace_period)}")
        if request.detached:
            env["GCS_JOB_ID"] = job.job_id
        if job.array_id:
            env["GCS_ARRAY_INDEX"] = str(job.array_index)
        return request
