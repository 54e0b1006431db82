"""The agent's `TaskService`. A caller's principal is the id of the group whose secret it holds."""

import asyncio

from gcs.agent.execution.barriers import Barrier
from gcs.agent.execution.holder import BundleHolder
from gcs.agent.execution.launches import RankLaunch
from gcs.agent.execution.queues import TaskQueue
from gcs.agent.execution.runtime import Submission
from gcs.agent.execution.task import DECLINED
from gcs.rpc import Call, Router
from gcs_common.model.errors import NotFound
from gcs_common.work.agents import REQUEST_BYTES, reuse_buffers
from gcs_protos.v1 import task_service_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["TaskService"]
# A submitter has only as many answers outstanding as it has tasks on the node.
_BACKLOG_BYTES = 1 << 35


def make_router(holder: BundleHolder) -> Router[str]:
    """A router on which every call needs the secret of a group that is held."""
    reuse_buffers()
    router = Router(
        [_SERVICE], holder.authenticate, request_limit=REQUEST_BYTES, backlog_limit=_BACKLOG_BYTES
    )
    router.serve({_SERVICE: _TaskService(holder)})
    return router


class _TaskService:
    def __init__(self, holder: BundleHolder) -> None:
        self._holder = holder

    def open_queue(self, call: Call[str], request: pb.OpenQueueRequest) -> None:
        TaskQueue(self._holder.admit(call.principal), call, request)

    def run_task(self, call: Call[str], request: pb.RunTaskRequest) -> None:
        if isinstance(queue := self._submission(call, request.queue_id), TaskQueue):
            queue.submit(call, request)
        else:
            call.finish(DECLINED)

    def send_part(self, call: Call[str], request: pb.SendPartRequest) -> None:
        runtime = self._holder.runtime(call.principal)
        if runtime is None or request.upload_id not in runtime.uploads:
            raise NotFound("the task was declined, or has ended")
        runtime.uploads[request.upload_id].feed(request.part, lambda: call.finish(b""))

    def end_tasks(self, call: Call[str], request: pb.EndTasksRequest) -> None:
        if isinstance(queue := self._submission(call, request.queue_id), TaskQueue):
            queue.evict()
        runtime = self._holder.runtime(call.principal)
        ends = runtime.kill_tasks(request.queue_id) if runtime else []
        asyncio.gather(*ends).add_done_callback(lambda _: call.finish(pb.EndTasksResponse()))

    def launch_ranks(self, call: Call[str], request: pb.LaunchRanksRequest) -> None:
        launch = self._submission(call, request.run_id)
        if not isinstance(launch, RankLaunch) or launch.number < request.launch:
            if request.follow_only:
                raise NotFound("the node no longer has these ranks")
            launch = RankLaunch(self._holder.admit(call.principal), request)
        elif launch.number > request.launch:
            raise NotFound("the run has been launched again since")
        launch.follow(call, request.cursor)

    def stop_ranks(self, call: Call[str], request: pb.StopRanksRequest) -> None:
        launch = self._submission(call, request.run_id)
        if isinstance(launch, RankLaunch) and launch.number <= request.launch:
            if request.forget:
                launch.forget()
            else:
                launch.stop(request.urgent)
        call.finish(pb.StopRanksResponse())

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
