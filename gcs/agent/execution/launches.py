"""Runs this node's ranks of one launch of a gang, whether or not anyone follows them."""

import asyncio
import signal
import socket
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from gcs.agent.execution import environment
from gcs.agent.execution.bundle import Bundle, Share
from gcs.agent.execution.journal import Journal
from gcs.agent.execution.process import Process
from gcs.agent.execution.ranks import Rank, Seat, seats
from gcs.agent.execution.runtime import Claimant, Tenant, roster_file
from gcs.agent.execution.workers import Worker
from gcs.rpc import Call
from gcs_client.work.runs import check_spec
from gcs_common.model.errors import FailedPrecondition, GcsError, InvalidArgument
from gcs_common.work import shares
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Ending

_LINGER_SECONDS = 5.0
"""How long ranks outlast their follower's connection, in case it comes back."""
_STOP_DELAY = 0.5
"""How long ranks have to learn of a peer's end by themselves, through a barrier or a notice."""
_KILL_DELAY = 5.0


class Launch:
    """Takes its bundles whole once they are free, and holds them until its last rank has ended."""

    def __init__(self, tenant: Tenant, request: pb.LaunchRanksRequest) -> None:
        self._notice_signal = check_spec(request.spec)
        self.bundles = tenant.claimed(request.bundles)
        self.number = request.launch
        self._tenant = tenant
        self._request = request
        self._size = sum(shares.ranks(b.resources, request.spec.per_gpu) for b in self.bundles)
        if not self._size:
            raise InvalidArgument("bundles: have no GPU for a rank")
        self._loop = asyncio.get_running_loop()
        self._journal = Journal()
        self._port = 0
        self._shares: list[Share] = []
        self._processes: dict[int, Process] = {}
        self._endings: list[Ending] = []
        self._follower: Call[Any] | None = None
        self._feeding: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._stop_wanted = self._stopping = False
        self._notice_deadline = 0.0
        self._roster = roster_file(request.setting.roster)
        if isinstance(earlier := tenant.claimants.get(request.run_id), Launch):
            earlier.forget()
        tenant.claimants[request.run_id] = self
        tenant.wait(self)
        tenant.dispatch()

    def follow(self, call: Call[Any], cursor: int) -> None:
        """Stream the ranks' news to a call, in place of any earlier one."""
        if self._follower is not None:
            self._follower.fail(FailedPrecondition("another call follows these ranks now"))
        if self._linger is not None:
            self._linger.cancel()
        self._follower = call
        self._journal.follow(cursor)
        self._feeding = self._loop.create_task(self._feed(call, cursor))
        call.on_close(self._unfollow)

    def advance(self, ahead: Sequence[Claimant]) -> bool:
        """Start the ranks if their bundles are free."""
        if any(b.shares or any(other.keeps(b) for other in ahead) for b in self.bundles):
            return False
        self._tenant.stop_waiting(self)
        self._tenant.running += 1
        self._shares = [bundle.take(bundle.resources) for bundle in self.bundles]
        try:
            port = self._request.master_port or _free_port()
            for seat in seats(self._tenant, self._request, self._shares, port):
                self._start(seat)
            self._port = port
        except (GcsError, OSError, ValueError) as error:
            failure = Ending(kind=Ending.NOT_STARTED, detail=str(error))
            self._loop.call_soon(self._call_off, failure)
        self._journal.changed.set()
        return True

    def keeps(self, bundle: Bundle) -> bool:
        """Nothing passes a gang."""
        return bundle in self.bundles

    def notice_changed(self) -> None:
        """Signal each command. A function sees the notice on its context."""
        if self._tenant.noticed:
            notice = self._tenant.holding.notice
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
        if self._tenant.claimants.get(self._request.run_id) is self:
            del self._tenant.claimants[self._request.run_id]
            self._tenant.barriers.pop(self._request.setting.roster.scope, None)

    def _start(self, seat: Seat) -> None:
        spec, setting = self._request.spec, self._request.setting
        env, cwd = seat.env | self._tenant.links(self._roster), environment.folder(spec.cwd)
        rank = Rank(seat.rank, self._journal, partial(self._ended, seat.rank))
        if spec.command:
            process = rank.run_command(spec.command, env, cwd)
        else:
            environment.check_python(setting)
            process = Worker(env, cwd, setting.python_path)
            rank.run_function(process, spec.function, self._roster.fileno())
        self._processes[seat.rank] = process
        self._tenant.admit(process, seat.share)

    def _ended(self, rank: int, ending: Ending) -> None:
        # Even a withdrawn notice may be why a rank ends, for as long as it gave it to save.
        told = self._tenant.noticed or time.monotonic() < self._notice_deadline
        gave_way = ending.gave_way if ending.kind == Ending.RETURNED else True
        self._record(rank, ending, told and gave_way and ending.kind != Ending.RELEASED)

    def _record(self, rank: int, ending: Ending, gave_way: bool) -> None:
        recorded = Ending()
        recorded.CopyFrom(ending)
        recorded.rank, recorded.gave_way = rank, gave_way
        self._endings.append(recorded)
        self._journal.changed.set()
        if len(self._endings) == self._size:
            self._roster.close()
            for share in self._shares:
                share.bundle.give_back(share)
            if self._shares:
                self._tenant.finished()

    def _call_off(self, ending: Ending, gave_way: bool = False) -> None:
        """Give an ending to each rank that has no process."""
        first = self._request.first_rank
        for rank in range(first + len(self._processes), first + self._size):
            self._record(rank, ending, gave_way)

    def _kill(self, verdict: Ending) -> None:
        for process in self._processes.values():
            process.kill(verdict)
        if not self._shares and not self._endings:
            self._tenant.stop_waiting(self)
            self._call_off(verdict, self._tenant.noticed)
            self._loop.call_soon(self._tenant.dispatch)

    def _terminate(self, urgent: bool) -> None:
        if not urgent and (self._stopping or self._tenant.noticed):
            return
        self._stopping = True
        time_to_save = 0 if urgent else self._notice_deadline - time.monotonic()
        for process in self._processes.values():
            process.send_signal(signal.SIGTERM)
            self._loop.call_later(max(_KILL_DELAY, time_to_save), process.kill)

    async def _feed(self, call: Call[Any], cursor: int) -> None:
        told = 0
        while True:
            self._journal.changed.clear()
            output, cursor = self._journal.read(cursor)
            caught_up = cursor >= self._journal.end
            endings = self._endings[told : told + 1] if caught_up else []
            told += len(endings)
            news = pb.LaunchRanksResponse(
                master_port=self._port, output=output, endings=endings, cursor=cursor
            )
            if told == self._size:
                call.finish(news)
                return
            call.send(news)
            if not caught_up or told < len(self._endings):
                self._journal.changed.set()
            await call.drained()
            await self._journal.changed.wait()

    def _unfollow(self) -> None:
        if self._feeding is not None:
            self._feeding.cancel()
        self._follower = None
        self._journal.follow(None)
        if not self._request.detached:
            self._linger = self._loop.call_later(_LINGER_SECONDS, self.forget)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
