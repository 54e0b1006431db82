"""What a process inherits through the fork server, and what happens if that is killed."""

import asyncio
import os
import signal

import psutil
import pytest

from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.tail import Tail
from tests.integration.marks import is_running
from tests.waiting import eventually


async def output_of(script, *arguments, env=(), cwd=None, pass_fds=()):
    tree = ProcessTree(["/bin/bash", "-c", script, *arguments], dict(env), cwd, pass_fds)
    tree.sink = tail = Tail()
    assert (await tree.ended).exit_code == 0, tail.stderr
    return tail.stdout


def test_a_process_gets_its_own_descriptors_under_their_numbers_and_no_others(tmp_path):
    async def scenario():
        neighbour = ProcessTree(["/bin/sleep", "600"], {}, None)
        with (tmp_path / "a").open("w") as a, (tmp_path / "b").open("w") as b:
            numbers = [b.fileno(), a.fileno()]
            script = "echo b >&$0; echo a >&$1; ls /proc/$$/fd; true"
            listed = await output_of(script, *map(str, numbers), pass_fds=numbers)
        assert set(map(int, listed.split())) == {0, 1, 2, *numbers}
        neighbour.kill()
        await neighbour.ended

    asyncio.run(scenario())
    assert [(tmp_path / name).read_text() for name in "ab"] == ["a\n", "b\n"]


def test_any_bytes_and_a_large_environment_arrive_and_no_signal_is_ignored(tmp_path):
    env = {f"V{number}": "x" * 100_000 for number in range(8)} | {"ODD": os.fsdecode(b"\xff")}
    script = 'printf "%q " "$0" $ODD ${#V7} "$(pwd -P)"; exec grep SigIgn /proc/self/status'
    said = asyncio.run(output_of(script, os.fsdecode(b"\xfe"), env=env, cwd=str(tmp_path)))
    *words, _, ignored = said.split()
    assert words == [r"$'\376'", r"$'\377'", "100000", str(tmp_path)]
    assert not any(int(ignored, 16) >> (n - 1) & 1 for n in (signal.SIGPIPE, signal.SIGTERM))
    with pytest.raises(FileNotFoundError):
        asyncio.run(output_of("true", cwd=str(tmp_path / "missing")))


def test_work_outlasts_the_fork_server_and_more_can_start():
    async def scenario():
        tree = ProcessTree(["/bin/sleep", "600"], {}, None)
        (server := psutil.Process(tree.shim_pid).parent()).kill()
        eventually(lambda: not is_running(server.pid))
        assert await output_of("echo again") == "again\n"
        assert not tree.ended.done()
        tree.send_signal(signal.SIGTERM)
        assert (await tree.ended).exit_code == -signal.SIGTERM

    asyncio.run(scenario())


def test_a_child_that_swallowed_a_signal_between_fork_and_exec_gets_it_again(tmp_path):
    forked = "(trap 'exec sleep 600' TERM; : >ready; while :; do sleep 0.05; done)"

    async def scenario():
        command = ["/bin/sh", "-c", f"trap 'exit 0' TERM; {forked} & wait"]
        tree = ProcessTree(command, dict(os.environ), str(tmp_path))
        eventually((tmp_path / "ready").exists)
        tree.send_signal(signal.SIGTERM)
        assert (await asyncio.wait_for(tree.ended, 30)).exit_code == 0

    asyncio.run(scenario())
