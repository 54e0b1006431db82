"""Runs this node's ranks of one launch of a gang, whether or not anyone follows them."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from gcs.agent.execution.bundle import LocalBundle, Share
from gcs.agent.execution.files import roster_file
from gcs.agent.execution.folders import WorkFolder
from gcs.agent.execution.notice import NoticeFlag
from gcs.agent.execution.output import WINDOW_BYTES, OutputBuffer
from gcs.agent.execution.process import ProcessTree, has_failed, not_started
from gcs.agent.execution.ranks import Rank, assign_ranks
from gcs.agent.execution.runtime import GroupRuntime, Submission
from gcs.agent.execution.workers import Worker
from gcs.agent.host.gpu_watch import GpuWatch
from gcs.rpc import Call
from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_common.work import shares
from gcs_common.work.nodes import SILENCE_SECONDS
from gcs_common.work.runs import check_spec
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Ending, Output

_STOP_DELAY = 0.5
"""How long ranks have to learn of a peer's end by themselves, through a barrier or a notice."""
_KILL_DELAY = 5.0
_BATCH_BYTES = 1 << 20


class RankLaunch:
    """Takes its bundles whole once they are free, and holds them until its last rank has ended."""

    def __init__(
        self, runtime: GroupRuntime, request: pb.LaunchRanksRequest, on_idle: Callable[[], object]
    ) -> None:
        """`on_idle` is called when it loses its follower, or its bundles."""
        self._notice_signal = check_spec(request.spec)
        self.bundles = runtime.bundles_at(request.bundles)
        self.request = request
        # A daemon that hangs, or whose machine has gone, must not freeze the ranks.
        self.output = OutputBuffer(SILENCE_SECONDS if request.detached else None)
        self.followed = self.released = False
        self.runtime = runtime
        self._on_idle = on_idle
        self._size = sum(shares.ranks(b.resources, request.spec.per_gpu) for b in self.bundles)
        if not self._size:
            raise InvalidArgument("bundles: have no GPU for a rank")
        self._loop = asyncio.get_running_loop()
        self._port = 0
        self._shares: list[Share] = []
        self._ranks: dict[int, Rank] = {}
        self._guests: list[ProcessTree] = []
        self._statuses: list[Ending] = []
        self._follower: Call[Any] | None = None
        self._timers: list[asyncio.TimerHandle] = []
        self._stop_wanted = self._stopping = self._cancelled = self._forgotten = False
        self._notice_deadline = self._began = 0.0
        self._flag: NoticeFlag | None = None
        self._files = ExitStack()
        token = request.setting.roster.token
        self._folder = WorkFolder(runtime.scratch, request.spec.cwd, token, runtime.dispatch)
        self._closing: asyncio.Future[str] | None = None
        runtime.submissions[request.run_id] = self
        runtime.wait(self)
        runtime.dispatch()

    def follow(self, call: Call[Any], request: pb.LaunchRanksRequest) -> None:
        """Stream the ranks' output and exit statuses to a call, in place of any earlier one."""
        if self._follower is not None:
            self._follower.fail(FailedPrecondition("another call follows these ranks now"))
        self._follower, self.followed = call, True
        self.output.follow(request.cursor)
        feeding = self._loop.create_task(self._feed(call, request.cursor, request.acknowledges))
        call.on_close(partial(self._unfollow, feeding))

    def advance(self, ahead: Sequence[Submission]) -> bool:
        """Start the ranks if their folder is ready and their bundles are free."""
        busy = any(b.shares or any(other.keeps(b) for other in ahead) for b in self.bundles)
        if busy or not self._folder.ready:
            return False
        self.runtime.stop_waiting(self)
        self.runtime.running += 1
        self._began = time.monotonic()
        self._shares = [bundle.take(bundle.resources) for bundle in self.bundles]
        try:
            self._start_ranks()
        except Exception as error:
            self._loop.call_soon(self._end_unstarted, not_started(error))
        self.output.changed.set()
        return True

    def keeps(self, bundle: LocalBundle) -> bool:
        """No later work may pass a gang that waits."""
        return bundle in self.bundles

    def notice_changed(self) -> None:
        """Signal each command. A function sees the notice on its context."""
        if self._cancelled:
            return
        if self._flag is not None:
            self._flag.set(self.runtime.under_notice)
        if self.runtime.under_notice:
            notice = self.runtime.assignment.notice
            self._notice_deadline = time.monotonic() + notice.deadline - notice.start_time
            self._signal_commands(self._notice_signal)
        elif self._stop_wanted:
            self.stop(urgent=False)
        else:
            for rank in self._ranks.values():
                rank.process.withdraw_signal()

    def evict(self) -> None:
        """End every rank, since the gang is no longer whole."""
        self.released = True
        self._kill(Ending(kind=Ending.RELEASED))
        self._on_idle()

    def stop(self, urgent: bool) -> None:
        """Ask the ranks to end, then kill them."""
        self._stop_wanted = True
        if not self._shares:
            self._kill(Ending(kind=Ending.EXITED, exit_code=-signal.SIGTERM))
        else:
            self._later(0 if urgent else _STOP_DELAY, self._terminate, urgent)

    def cancel(self, grace_period: float) -> None:
        """Give the ranks notice, unless they have it, and kill them once their time is up."""
        if not self._shares:
            self.stop(urgent=True)
        elif grace_period and not (self._cancelled or self._stopping or self.runtime.under_notice):
            self._signal_commands(self._notice_signal)
        if self._flag is not None:
            self._flag.set(True)
        self._cancelled = True
        self._later(grace_period, self._kill, None)

    def forward_signal(self, number: int) -> None:
        """Pass on a signal that is not meant to end the ranks."""
        self._signal_commands(number, ending=False)

    def start_beside(
        self, number: int, start: Callable[[dict[str, str], str, int], ProcessTree]
    ) -> None:
        """Have a process started with a rank's variables and folder, and count it as the rank's."""
        if (rank := self._ranks.get(number)) is None or rank.process.killed:
            raise FailedPrecondition(f"rank {number} is not running on this node")
        process = start(dict(rank.env), self._folder.path(), self.runtime.deadline)
        self._guests.append(process)
        process.when_ended(lambda _: self._guests.remove(process))
        self.runtime.admit(process, rank.share)

    def forget(self) -> None:
        """Kill the ranks, and let go of everything that is kept for a follower."""
        self._forgotten = True
        self._kill(Ending(kind=Ending.EXITED, exit_code=-signal.SIGKILL))
        if self._follower is not None:
            self._follower.fail(FailedPrecondition("these ranks were given up"))
        self.output.clear()
        if self.runtime.submissions.get(self.request.run_id) is self:
            del self.runtime.submissions[self.request.run_id]
        self.runtime.barriers.pop(self.request.setting.roster.scope, None)

    def _start_ranks(self) -> None:
        request, cwd = self.request, self._folder.path()
        roster = self._files.enter_context(roster_file(request.setting.roster))
        self._flag = NoticeFlag()
        self._files.callback(self._flag.close)
        port = request.master_port or _free_port()
        for number, share, env in assign_ranks(self.runtime, request, self._shares, port):
            env |= self._flag.variables(roster)
            rank = Rank(number, share, env, self.output, partial(self._ended, number))
            rank.start(request, cwd, roster.fileno(), self.runtime.deadline)
            self._ranks[number] = rank
            self.runtime.admit(rank.process, share)
        self._port = port

    def _signal_commands(self, number: int, ending: bool = True) -> None:
        for rank in self._ranks.values():
            if not isinstance(rank.process, Worker):
                rank.process.send_signal(number, ending)

    def _ended(self, rank: int, status: Ending) -> None:
        # A rank may still be acting on a notice that was withdrawn, until its deadline.
        notified = self.runtime.under_notice or time.monotonic() < self._notice_deadline
        gave_way = status.gave_way if status.kind == Ending.RETURNED else True
        notified |= status.kind == Ending.EXITED and status.gave_way
        gave_way = notified and gave_way and status.kind != Ending.RELEASED
        if has_failed(status) and (looked := (gpus := self.runtime.on_failure()).look()):
            looked.add_done_callback(lambda _: self._blame(gpus, rank, status, gave_way))
        else:
            self._record(rank, status, gave_way)

    def _blame(self, gpus: GpuWatch, rank: int, status: Ending, gave_way: bool) -> None:
        """If a GPU has failed, its bundle is about to go, and a restart must wait for that."""
        devices = (device for share in self._shares for device in share.devices)
        if not gave_way and any(gpus.has_failed(device, self._began) for device in devices):
            status = Ending(kind=Ending.RELEASED)
        self._record(rank, status, gave_way)

    def _record(self, rank: int, status: Ending, gave_way: bool) -> None:
        recorded = Ending(detail=self._folder.note)
        recorded.MergeFrom(status)
        recorded.rank, recorded.gave_way = rank, gave_way
        self._statuses.append(recorded)
        self.output.changed.set()
        if len(self._statuses) < self._size:
            return
        for process in self._guests:
            process.kill(Ending(kind=Ending.RELEASED))
        for timer in self._timers:
            timer.cancel()
        self._files.close()
        if closing := self._folder.close():
            self._closing = closing
            closing.add_done_callback(self._folder_closed)
        if self._forgotten:
            self.output.clear()
        for share in self._shares:
            share.bundle.give_back(share)
        if self._shares:
            self.runtime.finished()

    def _folder_closed(self, closing: asyncio.Future[str]) -> None:
        self._closing = None
        self.output.changed.set()
        if not (self._forgotten or closing.cancelled()) and (remark := closing.result()):
            lines = f"(gcs: {remark})\n".encode(errors="replace")
            self.output.append(Output(rank=self.request.first_rank, stderr=True, lines=lines))

    def _end_unstarted(self, status: Ending, gave_way: bool = False) -> None:
        """Give an exit status to each rank that has no process."""
        first = self.request.first_rank
        for rank in range(first + len(self._ranks), first + self._size):
            self._record(rank, status, gave_way)

    def _kill(self, status: Ending | None) -> None:
        for rank in self._ranks.values():
            rank.process.kill(status)
        if status and not self._shares and not self._statuses:
            self.runtime.stop_waiting(self)
            self._end_unstarted(status, self.runtime.under_notice)
            self._loop.call_soon(self.runtime.dispatch)

    def _terminate(self, urgent: bool) -> None:
        if not urgent and (self._stopping or self._cancelled or self.runtime.under_notice):
            return
        self._stopping = True
        time_to_save = 0 if urgent else self._notice_deadline - time.monotonic()
        for rank in self._ranks.values():
            rank.process.send_signal(signal.SIGTERM)
        self._later(max(_KILL_DELAY, time_to_save), self._kill, None)

    def _later(self, seconds: float, callback: Callable[..., object], *arguments: object) -> None:
        if len(self._statuses) < self._size:
            self._timers.append(self._loop.call_later(seconds, callback, *arguments))

    async def _feed(self, call: Call[Any], cursor: int, acknowledges: bool) -> None:
        output, sent = self.output, 0
        asked_at = output.offset(cursor)
        while True:
            output.changed.clear()
            lines, cursor = output.read(cursor)
            response = pb.LaunchRanksResponse(master_port=self._port, output=lines, cursor=cursor)
            size = 0
            while sent < len(self._statuses) and size < _BATCH_BYTES:
                response.endings.append(self._statuses[sent])
                size, sent = size + self._statuses[sent].ByteSize(), sent + 1
            if not acknowledges:
                output.acknowledge(cursor)
            elif output.offset(cursor) - asked_at > WINDOW_BYTES / 4:
                response.acknowledge, asked_at = True, output.offset(cursor)
            if sent == self._size and cursor >= output.end and not self._closing:
                call.finish(response)
                return
            call.send(response)
            if cursor < output.end or sent < len(self._statuses):
                output.changed.set()
            await call.drained()
            await output.changed.wait()

    def _unfollow(self, feeding: asyncio.Task[None]) -> None:
        feeding.cancel()
        self._follower, self.followed = None, False
        self.output.follow(None)
        self._on_idle()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
