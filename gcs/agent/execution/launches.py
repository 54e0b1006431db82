"""Runs this node's ranks of one launch of a gang, whether or not anyone follows them."""

import asyncio
import signal
import socket
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from gcs.agent.execution.bundle import LocalBundle, Share
from gcs.agent.execution.output import OutputBuffer
from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.ranks import Rank, assign_ranks
from gcs.agent.execution.runtime import GroupRuntime, Submission, roster_file
from gcs.agent.execution.workers import Worker
from gcs.rpc import Call
from gcs_common.model.errors import FailedPrecondition, GcsError, InvalidArgument
from gcs_common.work import shares
from gcs_common.work.runs import check_spec
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Ending

_LINGER_SECONDS = 5.0
"""How long ranks outlast their follower's connection, in case it comes back."""
_STOP_DELAY = 0.5
"""How long ranks have to learn of a peer's end by themselves, through a barrier or a notice."""
_KILL_DELAY = 5.0


class RankLaunch:
    """Takes its bundles whole once they are free, and holds them until its last rank has ended."""

    def __init__(self, runtime: GroupRuntime, request: pb.LaunchRanksRequest) -> None:
        self._notice_signal = check_spec(request.spec)
        self.bundles = runtime.bundles_at(request.bundles)
        self.number = request.launch
        self._runtime = runtime
        self._request = request
        self._size = sum(shares.ranks(b.resources, request.spec.per_gpu) for b in self.bundles)
        if not self._size:
            raise InvalidArgument("bundles: have no GPU for a rank")
        self._loop = asyncio.get_running_loop()
        self._output = OutputBuffer()
        self._port = 0
        self._shares: list[Share] = []
        self._processes: dict[int, ProcessTree] = {}
        self._statuses: list[Ending] = []
        self._follower: Call[Any] | None = None
        self._feeding: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._stop_wanted = self._stopping = False
        self._notice_deadline = 0.0
        self._roster = roster_file(request.setting.roster)
        if isinstance(earlier := runtime.submissions.get(request.run_id), RankLaunch):
            earlier.forget()
        runtime.submissions[request.run_id] = self
        runtime.wait(self)
        runtime.dispatch()

    def follow(self, call: Call[Any], cursor: int) -> None:
        """Stream the ranks' output and exit statuses to a call, in place of any earlier one."""
        if self._follower is not None:
            self._follower.fail(FailedPrecondition("another call follows these ranks now"))
        if self._linger is not None:
            self._linger.cancel()
        self._follower = call
        self._output.follow(cursor)
        self._feeding = self._loop.create_task(self._feed(call, cursor))
        call.on_close(self._unfollow)

    def advance(self, ahead: Sequence[Submission]) -> bool:
        """Start the ranks if their bundles are free."""
        if any(b.shares or any(other.keeps(b) for other in ahead) for b in self.bundles):
            return False
        self._runtime.stop_waiting(self)
        self._runtime.running += 1
        self._shares = [bundle.take(bundle.resources) for bundle in self.bundles]
        try:
            port = self._request.master_port or _free_port()
            for rank, share, env in assign_ranks(self._runtime, self._request, self._shares, port):
                self._start(rank, share, env)
            self._port = port
        except (GcsError, OSError, ValueError) as error:
            failure = Ending(kind=Ending.NOT_STARTED, detail=str(error))
            self._loop.call_soon(self._end_unstarted, failure)
        self._output.changed.set()
        return True

    def keeps(self, bundle: LocalBundle) -> bool:
        """No later work may pass a gang that waits."""
        return bundle in self.bundles

    def notice_changed(self) -> None:
        """Signal each command. A function sees the notice on its context."""
        if self._runtime.under_notice:
            notice = self._runtime.assignment.notice
            self._notice_deadline = time.monotonic() + notice.deadline - notice.start_time
            for process in self._processes.values():
                if not isinstance(process, Worker):
                    process.send_signal(self._notice_signal)
        elif self._stop_wanted:
            self.stop(urgent=False)

    def evict(self) -> None:
        """End every rank, since the gang is no longer whole."""
        self._kill(Ending(kind=Ending.RELEASED))

    def stop(self, urgent: bool) -> None:
        """Ask the ranks to end, then kill them."""
        self._stop_wanted = True
        if not self._shares:
            self._kill(Ending(kind=Ending.EXITED, exit_code=-signal.SIGTERM))
        else:
            self._loop.call_later(0 if urgent else _STOP_DELAY, self._terminate, urgent)

    def forget(self) -> None:
        """Kill the ranks, and let go of everything that is kept for a follower."""
        self._kill(Ending(kind=Ending.EXITED, exit_code=-signal.SIGKILL))
        if self._runtime.submissions.get(self._request.run_id) is self:
            del self._runtime.submissions[self._request.run_id]
            self._runtime.barriers.pop(self._request.setting.roster.scope, None)

    def _start(self, number: int, share: Share, env: dict[str, str]) -> None:
        rank = Rank(number, self._output, partial(self._ended, number))
        env |= self._runtime.file_variables(self._roster)
        self._processes[number] = rank.start(self._request, env, self._roster.fileno())
        self._runtime.admit(self._processes[number], share)

    def _ended(self, rank: int, status: Ending) -> None:
        # A rank may still be acting on a notice that was withdrawn, until its deadline.
        notified = self._runtime.under_notice or time.monotonic() < self._notice_deadline
        gave_way = status.gave_way if status.kind == Ending.RETURNED else True
        notified |= status.kind == Ending.EXITED and status.gave_way
        self._record(rank, status, notified and gave_way and status.kind != Ending.RELEASED)

    def _record(self, rank: int, status: Ending, gave_way: bool) -> None:
        recorded = Ending()
        recorded.CopyFrom(status)
        recorded.rank, recorded.gave_way = rank, gave_way
        self._statuses.append(recorded)
        self._output.changed.set()
        if len(self._statuses) == self._size:
            self._roster.close()
            for share in self._shares:
                share.bundle.give_back(share)
            if self._shares:
                self._runtime.finished()

    def _end_unstarted(self, status: Ending, gave_way: bool = False) -> None:
        """Give an exit status to each rank that has no process."""
        first = self._request.first_rank
        for rank in range(first + len(self._processes), first + self._size):
            self._record(rank, status, gave_way)

    def _kill(self, status: Ending) -> None:
        for process in self._processes.values():
            process.kill(status)
        if not self._shares and not self._statuses:
            self._runtime.stop_waiting(self)
            self._end_unstarted(status, self._runtime.under_notice)
            self._loop.call_soon(self._runtime.dispatch)

    def _terminate(self, urgent: bool) -> None:
        if not urgent and (self._stopping or self._runtime.under_notice):
            return
        self._stopping = True
        time_to_save = 0 if urgent else self._notice_deadline - time.monotonic()
        for process in self._processes.values():
            process.send_signal(signal.SIGTERM)
            self._loop.call_later(max(_KILL_DELAY, time_to_save), process.kill)

    async def _feed(self, call: Call[Any], cursor: int) -> None:
        sent = 0
        while True:
            self._output.changed.clear()
            output, cursor = self._output.read(cursor)
            caught_up = cursor >= self._output.end
            statuses = self._statuses[sent : sent + 1] if caught_up else []
            sent += len(statuses)
            response = pb.LaunchRanksResponse(
                master_port=self._port, output=output, endings=statuses, cursor=cursor
            )
            if sent == self._size:
                call.finish(response)
                return
            call.send(response)
            if not caught_up or sent < len(self._statuses):
                self._output.changed.set()
            await call.drained()
            await self._output.changed.wait()

    def _unfollow(self) -> None:
        if self._feeding is not None:
            self._feeding.cancel()
        self._follower = None
        self._output.follow(None)
        if not self._request.detached:
            self._linger = self._loop.call_later(_LINGER_SECONDS, self.forget)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
