"""Proves that work can run here, so that a broken agent ends and does not fail every job."""

import asyncio
import os
import pickle
import sys
from contextlib import closing

from gcs.agent.execution import environment
from gcs.agent.execution.files import roster_file
from gcs.agent.execution.notice import NoticeFlag
from gcs.agent.execution.tail import Tail, last_line
from gcs.agent.execution.workers import Worker
from gcs_common.model.errors import FailedPrecondition
from gcs_common.work import exits
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.work_pb2 import Ending, Roster, Setting

_SECONDS = 120.0


async def run(cwd: str) -> None:
    """Have a worker open what its agent passes to it, or raise an error with the cause."""
    try:
        cause = await _Task().failure(cwd)
    except Exception as error:
        cause = repr(error)
    if cause:
        raise FailedPrecondition(f"this agent cannot run work with {sys.executable}: {cause}")


class _Task(Tail):
    """A `Caller`."""

    def __init__(self) -> None:
        super().__init__()
        self._status: asyncio.Future[Ending] = asyncio.Future()

    async def failure(self, cwd: str) -> str:
        with closing(NoticeFlag()) as flag, roster_file(Roster()) as roster:
            identity = environment.identity(Holding(), Setting(), 0, 0)
            env = environment.inherited(1) | identity | environment.devices((), (), ())
            env |= flag.variables(roster)
            path = f"{env['GCS_AGENT_FILES']}/{roster.fileno()}"
            call = pickle.dumps((os.open, (path, os.O_RDONLY), {}))
            worker = Worker(env, cwd)
            try:
                worker.set_up({}, cwd, ())
                worker.call(self, call, 0, roster.fileno(), 0)
                await asyncio.wait([self._status], timeout=_SECONDS)
            finally:
                answered = self._status.done()
                worker.kill()
                await asyncio.wait([worker.ended], timeout=_SECONDS)
        if not answered:
            return f"a worker gave no answer in {_SECONDS:g} s"
        if (status := self._status.result()).kind == Ending.RETURNED:
            return ""
        return f"{exits.error_of(status, 'a test task')}: {last_line(self.stderr)}".removesuffix(
            ": "
        )

    def take_part(self, part: bytes) -> None:
        pass

    def end(self, status: Ending) -> None:
        self._status.set_result(status)
