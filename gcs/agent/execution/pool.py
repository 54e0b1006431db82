"""Workers that no group has used yet, so that a group's first task does not wait for a process."""

import asyncio
import site
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import structlog

from gcs.agent.execution import environment
from gcs.agent.execution.spawner import Spawner
from gcs.agent.execution.workers import Worker

log = structlog.get_logger()

_TEMPLATE = (sys.executable, "-P", "-m", "gcs.agent.execution.template")
_MOST_SPARES = 4
_REFILL_SECONDS = 0.02
"""Forking holds up the agent, so the task that took a spare goes first."""
_END_SECONDS = 5.0


class WorkerPool:
    """Keeps as many spares as have been taken at once, up to a few. None ever comes back.

    While there is no template, or if it refuses, each worker is a new Python.
    """

    def __init__(self, deadline: int) -> None:
        """`deadline` is the descriptor of the `DeadlineFile` that all work obeys."""
        self._deadline = deadline
        self._env = environment.inherited(1)
        self._site = [*map(Path, (*site.getsitepackages(), site.getusersitepackages()))]
        self._installed = self._install_times()
        self._template: Spawner | None = None
        self._spares: list[Worker] = []
        self._wanted, self._taken = 1, 0
        self._refill: asyncio.TimerHandle | None = None
        self.started = asyncio.create_task(self._start_template())
        """Done once the latest template serves, or has refused to."""

    def take(self, variables: dict[str, str], cwd: str, paths: Sequence[str]) -> Worker:
        """A worker that has run nothing, and has these variables besides the inherited ones."""
        if self.started.done() and (installed := self._install_times()) != self._installed:
            # Python reads the `.pth` files of packages only as it starts.
            self._installed = installed
            self._drop_template()
            self.started = asyncio.create_task(self._start_template())
        worker = self._spare() or Worker(self._env | variables, cwd, deadline=self._deadline)
        worker.set_up(variables, cwd, paths)
        return worker

    async def aclose(self) -> None:
        """End the spares, and the template with the last worker that came from it."""
        self.started.cancel()
        await asyncio.wait([self.started])
        ends = [spare.ended for spare in self._spares]
        self._drop_template()
        if ends:
            await asyncio.wait(ends, timeout=_END_SECONDS)

    async def _start_template(self) -> None:
        template = Spawner(_TEMPLATE)
        starting = asyncio.get_running_loop().run_in_executor(None, template.start)
        try:
            await asyncio.shield(starting)
        except OSError as error:
            log.info("each worker will be a new Python, which is slower", cause=str(error))
        except asyncio.CancelledError:
            with suppress(OSError):
                await starting
            template.close()
            raise
        else:
            self._template = template
            self._fill()

    def _drop_template(self) -> None:
        while self._spares:
            self._spares.pop().kill()
        if self._template is not None:
            self._template.close()
            self._template = None

    def _spare(self) -> Worker | None:
        loop = asyncio.get_running_loop()
        self._taken += 1
        self._refill = self._refill or loop.call_later(_REFILL_SECONDS, self._fill)
        while self._spares:
            if not (spare := self._spares.pop(0)).killed:
                loop.call_soon(spare.forget_oom_kills)
                return spare
        return self._fork()

    def _fill(self) -> None:
        self._wanted = min(max(self._wanted, self._taken), _MOST_SPARES)
        self._taken, self._refill = 0, None
        while len(self._spares) < self._wanted and (spare := self._fork()):
            self._spares.append(spare)

    def _fork(self) -> Worker | None:
        with suppress(OSError):  # If a new Python fails too, its task is told the cause.
            if self._template is not None:
                return Worker(self._env, "/", deadline=self._deadline, template=self._template)
        return None

    def _install_times(self) -> dict[Path, int]:
        times = {}
        for folder in self._site:
            with suppress(OSError):
                times[folder] = folder.stat().st_mtime_ns
        return times
