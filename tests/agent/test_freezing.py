"""What a shim does about its deadline."""

import asyncio
import math
import signal
from contextlib import aclosing, closing

import psutil

from gcs.agent.execution.files import DeadlineFile
from gcs.agent.execution.pool import WorkerPool
from gcs.agent.execution.process import ProcessTree
from tests.integration.checkpoints import Checkpoint
from tests.integration.marks import is_frozen, is_running
from tests.waiting import eventually


def run(scenario):
    with closing(DeadlineFile()) as deadline:
        asyncio.run(scenario(deadline))


def test_every_descendant_is_frozen_and_thawed_and_a_kill_thaws_none(tmp_path):
    checkpoint = Checkpoint(tmp_path / "checkpoint")

    async def scenario(deadline):
        tree = ProcessTree(checkpoint.command, {}, None, deadline=deadline.descriptor)
        (writer,) = eventually(checkpoint.writers)
        deadline.set(0)
        eventually(checkpoint.is_frozen)
        last = checkpoint.written_at()
        deadline.set(math.inf)
        eventually(lambda: checkpoint.written_at() > last)
        deadline.set(0)
        eventually(checkpoint.is_frozen)
        last = checkpoint.written_at()
        tree.kill()
        deadline.set(math.inf)
        assert (await tree.ended).exit_code == -signal.SIGKILL
        assert checkpoint.written_at() == last
        assert not is_running(writer)

    run(scenario)


def test_nothing_starts_while_the_deadline_is_past(tmp_path):
    async def scenario(deadline):
        def touch(name, **keywords):
            return ProcessTree(["/bin/sh", "-c", f": >{name}"], {}, str(tmp_path), **keywords)

        deadline.set(0)
        killed, kept = (touch(name, deadline=deadline.descriptor) for name in ("killed", "kept"))
        await touch("unfenced").ended
        killed.kill()
        assert (await killed.ended).exit_code == -signal.SIGKILL
        assert [path.name for path in tmp_path.iterdir()] == ["unfenced"]
        deadline.set(math.inf)
        assert (await kept.ended).exit_code == 0

    run(scenario)


def test_a_spare_worker_obeys_the_deadline():
    async def scenario(deadline):
        async with aclosing(WorkerPool(deadline.descriptor)) as pool:
            await pool.started
            (spare,) = pool._spares
            (child,) = eventually(psutil.Process(spare.shim_pid).children)
            deadline.set(0)
            eventually(lambda: is_frozen(child.pid))
            deadline.set(math.inf)
            eventually(lambda: not is_frozen(child.pid))
        assert not is_running(child.pid)

    run(scenario)
