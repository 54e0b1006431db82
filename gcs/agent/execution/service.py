"""The agent's `TaskService`. A caller's principal is the id of the group whose secret it holds."""

import asyncio
import hmac
from functools import partial

from gcs.agent.execution.barriers import Barrier
from gcs.agent.execution.exec_session import ExecSession
from gcs.agent.execution.holder import BundleHolder
from gcs.agent.execution.queues import TaskQueue
from gcs.agent.execution.runtime import Submission
from gcs.agent.execution.task import DECLINED
from gcs.rpc import Call, Router
from gcs_common.model import limits
from gcs_common.model.errors import (
    AlreadyExists,
    FailedPrecondition,
    NotFound,
    PermissionDenied,
    quote,
)
from gcs_common.work.agents import REQUEST_BYTES, reuse_buffers
from gcs_common.work.runs import check_spec, parse_signal
from gcs_protos.v1 import peer_service_pb2
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import RunSpec

_SERVICE = pb.DESCRIPTOR.services_by_name["TaskService"]
_PEERS = peer_service_pb2.DESCRIPTOR.services_by_name["PeerService"]
_PEER = "a peer"
# A submitter has only as many answers outstanding as it has tasks on the node.
_BACKLOG_BYTES = 1 << 35


def make_router(holder: BundleHolder, peer_service: object, peer_secret: str) -> Router[str]:
    """A router on which work needs the secret of a group that is held, and a peer its own."""

    def authenticate(secret: str) -> str:
        is_peer = secret and hmac.compare_digest(secret.encode(), peer_secret.encode())
        return _PEER if is_peer else holder.authenticate(secret)

    def authorize(principal: str, path: str) -> None:
        if (principal == _PEER) != path.startswith(f"/{_PEERS.full_name}/"):
            raise PermissionDenied(f"this secret is not for {path.rpartition('/')[2]}")

    reuse_buffers()
    router = Router([_SERVICE, _PEERS], authenticate, authorize, REQUEST_BYTES, _BACKLOG_BYTES)
    router.serve({_SERVICE: _TaskService(holder), _PEERS: peer_service})
    return router


class _TaskService:
    def __init__(self, holder: BundleHolder) -> None:
        self._holder, self._launches = holder, holder.launches
        self._sessions: dict[tuple[str, str], ExecSession] = {}

    def open_queue(self, call: Call[str], request: pb.OpenQueueRequest) -> None:
        TaskQueue(self._holder.admit(call.principal), call, request)

    def run_task(self, call: Call[str], request: pb.RunTaskRequest) -> None:
        if isinstance(queue := self._submission(call, request.queue_id), TaskQueue):
            queue.submit(call, request)
        else:
            call.finish(DECLINED)

    def keep_function(self, call: Call[str], request: pb.KeepFunctionRequest) -> None:
        if (runtime := self._holder.runtime(call.principal)) is None:
            raise FailedPrecondition("the group has no queue on this node")
        runtime.functions.keep(call, request)

    def send_part(self, call: Call[str], request: pb.SendPartRequest) -> None:
        runtime = self._holder.runtime(call.principal)
        if runtime and (task := runtime.uploads.get(request.upload_id)):
            task.feed(request.part, lambda: call.finish(b""))
        elif runtime and (function := runtime.functions.get(request.upload_id)):
            function.feed(request.part)
            call.finish(b"")
        else:
            raise NotFound("the task was declined or has ended, or the function is not kept")

    def end_tasks(self, call: Call[str], request: pb.EndTasksRequest) -> None:
        if isinstance(queue := self._submission(call, request.queue_id), TaskQueue):
            queue.evict()
        runtime = self._holder.runtime(call.principal)
        ends = runtime.kill_tasks(request.queue_id) if runtime else []
        asyncio.gather(*ends).add_done_callback(lambda _: call.finish(pb.EndTasksResponse()))

    def launch_ranks(self, call: Call[str], request: pb.LaunchRanksRequest) -> None:
        runtime = partial(self._holder.admit, call.principal)
        self._launches.open(call.principal, request, runtime).follow(call, request)

    def acknowledge_output(self, call: Call[str], request: pb.AcknowledgeOutputRequest) -> None:
        if launch := self._launches.get(call.principal, request.run_id, request.launch):
            launch.output.acknowledge(request.cursor)
        call.finish(pb.AcknowledgeOutputResponse())

    def stop_ranks(self, call: Call[str], request: pb.StopRanksRequest) -> None:
        limits.check_seconds(request.grace_period, "grace_period")
        run_id = limits.check_name(request.run_id, "run_id")
        if request.forget:
            self._launches.forget(call.principal, run_id, request.launch)
        elif launch := self._launches.get(call.principal, run_id, request.launch):
            if request.HasField("grace_period"):
                launch.cancel(request.grace_period)
            else:
                launch.stop(request.urgent)
        call.finish(pb.StopRanksResponse())

    def signal_ranks(self, call: Call[str], request: pb.SignalRanksRequest) -> None:
        number = parse_signal(request.signal, "signal")
        if launch := self._launches.get(call.principal, request.run_id, request.launch):
            launch.forward_signal(number)
        call.finish(pb.SignalRanksResponse())

    def exec(self, call: Call[str], request: pb.ExecRequest) -> None:
        check_spec(RunSpec(command=request.command))
        if (key := (call.principal, request.exec_id)) in self._sessions:
            raise AlreadyExists(f"exec_id: {quote(request.exec_id)} is in use")
        if (launch := self._launches.get(call.principal, request.run_id)) is None:
            raise FailedPrecondition(f"rank {request.rank} is not running on this node")
        session = ExecSession(call, request)
        launch.start_beside(request.rank, session.start)
        self._sessions[key] = session
        call.on_close(partial(self._sessions.pop, key))

    def send_input(self, call: Call[str], request: pb.SendInputRequest) -> None:
        if (session := self._sessions.get((call.principal, request.exec_id))) is None:
            raise NotFound("the command has ended")
        session.take_input(call, request)

    def enter_barrier(self, call: Call[str], request: pb.EnterBarrierRequest) -> None:
        self._barrier(call, request.scope).enter(call, request)

    def break_barrier(self, call: Call[str], request: pb.BreakBarrierRequest) -> None:
        self._barrier(call, request.scope).report_death(request)
        call.finish(pb.BreakBarrierResponse())

    def _submission(self, call: Call[str], submission_id: str) -> Submission | None:
        runtime = self._holder.runtime(call.principal)
        return runtime.submissions.get(submission_id) if runtime else None

    def _barrier(self, call: Call[str], scope: str) -> Barrier:
        runtime = self._holder.runtime(call.principal) or self._holder.admit(call.principal)
        if scope and scope.partition("/")[0] not in runtime.submissions:
            raise NotFound("the run has ended")
        return runtime.barriers.setdefault(scope, Barrier())
