"""An agent with the real holder, launches and service, around processes that only take time."""

import asyncio
import signal
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from gcs.agent.execution import launches, ranks
from gcs.agent.execution.holder import BundleHolder
from gcs.agent.execution.service import make_router
from gcs.agent.host.gpu_watch import GpuWatch
from gcs.agent.host.gpus import Gpu
from gcs_protos.v1.work_pb2 import Ending
from tests.simulation.agent import Agent


class WorkingAgent(Agent):
    """One node. The daemon calls its router, as it would its port."""

    def __init__(self, simulation, port):
        super().__init__(simulation, port)
        with self.process.running():
            watch = GpuWatch(gpus := [Gpu("0"), Gpu("1")], lambda: None)
            self.holder = BundleHolder(gpus, None, lambda: watch, deadline=None, workers=None)
        self.router = make_router(self.holder, SimpleNamespace(ask_peer=None), "")
        self.unreachable_until = 0.0
        """Until when the daemon cannot connect to it, although its own link may work."""

    def hold(self, holding):
        self.held.setdefault(holding.node_id, {})[holding.placement_group_id] = holding
        key = (holding.node_id, holding.placement_group_id, holding.epoch)
        return _noting(self.holder.hold(holding), self._simulation.confirmed, key)

    def vacate(self, holding):
        key = (holding.node_id, holding.placement_group_id, holding.notice.notice_id)
        return _noting(self.holder.vacate(holding), self._simulation.vacated, key)


def _noting(future, done, key):
    if future is None:
        (future := Future()).set_result(None)
    future.add_done_callback(lambda _: done.add(key))
    return future


class ScriptedProcess:
    """Stands for a `ProcessTree`, and is the truth about a rank."""

    def __init__(self, simulation, env):
        self.host, self._pick = asyncio.get_running_loop(), simulation.random.choice
        self.key = env["GCS_JOB_ID"], int(env["GCS_RESTART_COUNT"]), int(env["GCS_RANK"])
        self.ended, self.sink, self.killed = self.host.create_future(), None, False
        self.lines, self.exit_code, self.disturbed = [], None, False
        simulation.note_start(self)
        lifetime = self._pick(simulation.lifetimes)
        self.host.call_later(lifetime, self._exit, self._pick([0, 0, 0, 0, 0, 1, 7]))
        for delay in (0, 0.5, 3, 20):
            self.host.call_later(delay, self._write)

    @property
    def running(self):
        return self.host.alive and not self.ended.done()

    def when_ended(self, callback):
        self.ended.add_done_callback(lambda ended: callback(ended.result()))

    def send_signal(self, number, ending=True):
        self.disturbed |= self.running
        delay, code = self._pick([(0, -number), (0.2, 0), (3, 0), (3, 1), (1e9, 0)])
        self.host.call_later(delay, self._exit, code)

    def withdraw_signal(self):
        pass

    def kill(self, status=None):
        if not self.killed:
            self.killed = self.disturbed = True
            self.host.call_soon(self._exit, -signal.SIGKILL, status)

    def _write(self):
        if self.running:
            self.lines.append(b"%d\n" % len(self.lines))
            self.sink.write(False, self.lines[-1])

    def _exit(self, code, status=None):
        if self.running:
            self._write()
            self.killed, self.exit_code = True, code
            self.ended.set_result(status or Ending(kind=Ending.EXITED, exit_code=code))


@contextmanager
def scripted_ranks(simulation):
    """Replaces what an agent needs of its machine."""
    record = launches.RankLaunch._record

    def spy(launch, rank, status, gave_way):
        if gave_way:
            simulation.gave_way.add((launch.request.run_id, launch.request.launch))
        record(launch, rank, status, gave_way)

    def nothing(*_):
        return {}

    folder = SimpleNamespace(ready=True, note="", path=str, close=lambda: None)
    replacements = [
        (ranks, "ProcessTree", lambda command, env, cwd, **_: ScriptedProcess(simulation, env)),
        (launches, "WorkFolder", lambda *_: folder),
        (
            launches,
            "NoticeFlag",
            lambda: SimpleNamespace(set=nothing, variables=nothing, close=nothing),
        ),
        (launches, "roster_file", lambda _: nullcontext(SimpleNamespace(fileno=int))),
        (launches, "_free_port", lambda: 1),
        (launches, "time", SimpleNamespace(monotonic=lambda: simulation.timeline.now)),
        (launches, "not_started", _raise),
        (launches.RankLaunch, "_record", spy),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


def _raise(error):
    raise error
