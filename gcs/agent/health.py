"""Watches the node's health, and keeps the daemon informed of it."""

import asyncio
from contextlib import suppress

import structlog

from gcs.agent.execution import environment
from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.tail import Tail
from gcs.agent.host.gpu_watch import GpuWatch
from gcs.agent.host.gpus import Gpu
from gcs.agent.link.link import Link
from gcs.agent.settings import NodeSettings
from gcs_common.model import limits
from gcs_common.model.errors import GcsError
from gcs_common.work import exits
from gcs_protos.v1.node_pb2 import NodeStatus

log = structlog.get_logger()

_CHECK_SECONDS = 60.0
_LEAST_PAUSE = 2.0
"""Between two runs of the health check, however often work fails."""
_RETRY_SECONDS = 1.0


class Health:
    """Call `check` once, and then leave `watch` running."""

    def __init__(self, settings: NodeSettings, gpus: list[Gpu]) -> None:
        self._failure = ""
        self._command, self._interval = settings.health_check, settings.health_interval
        self._changed, self._work_failed = asyncio.Event(), asyncio.Event()
        self.gpus = GpuWatch(gpus, self._changed.set)

    def status(self) -> NodeStatus:
        """All that the daemon should know."""
        return NodeStatus(health_failure=self._failure, gpus=self.gpus.statuses())

    async def check(self) -> None:
        """Run the health check, if there is one."""
        timeout = max(_CHECK_SECONDS, self._interval)
        failure = await run_check(self._command, timeout) if self._command else ""
        if failure and not self._failure:
            log.warning("the health check fails", cause=failure)
        elif self._failure and not failure:
            log.info("the health check passes again")
        if failure != self._failure:
            self._failure = failure
            self._changed.set()

    def work_failed(self) -> GpuWatch:
        """See `OnFailure`."""
        self._work_failed.set()
        return self.gpus

    async def watch(self, link: Link) -> None:
        """Check and report until cancelled."""
        await asyncio.gather(self._repeat_check(), self._report(link))

    async def _repeat_check(self) -> None:
        pause = min(_LEAST_PAUSE, self._interval)
        while self._command:
            await asyncio.sleep(pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._work_failed.wait(), self._interval - pause)
            self._work_failed.clear()
            await self.check()

    async def _report(self, link: Link) -> None:
        while await self._changed.wait():
            self._changed.clear()
            try:
                await asyncio.wrap_future(link.report_status(status := self.status()))
                self.gpus.reported(list(status.gpus))
            except GcsError:
                self._changed.set()
                await asyncio.sleep(_RETRY_SECONDS)


async def run_check(command: str, timeout: float) -> str:
    """How a shell command failed, with the end of its output, or nothing if it succeeded."""
    try:
        process = ProcessTree(["/bin/sh", "-c", command], environment.inherited(1), None)
    except OSError as error:
        return f"it could not be started: {error}"
    process.sink = tail = Tail()
    try:
        await asyncio.wait([process.ended], timeout=timeout)
    finally:
        process.kill()  # It is not waited for, since it may be stuck on a dead mount.
    if not process.ended.done():
        process.flush()
        outcome = f"it took over {timeout:g} s"
    elif (ending := process.ended.result()).kind != ending.EXITED or ending.exit_code:
        outcome = exits.describe(ending, "it")
    else:
        return ""
    printable = (c if c.isprintable() else " " for c in f"{tail.stdout} {tail.stderr}")
    said = " ".join("".join(printable).split())[-(limits.CAUSE_CHARACTERS - 100) :]
    return f"{outcome}: {said}" if said else outcome
