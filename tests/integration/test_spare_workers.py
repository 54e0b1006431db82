"""Workers that were forked before their group existed behave as new Pythons do."""

import os
import signal
import site
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

import gcs_client
from gcs_common.work import agents
from tests.integration.marks import is_running
from tests.waiting import eventually

CPU = {"CPU": 1}
SEEN = "import os; seen = [os.environ.get(n) for n in ('CUDA_VISIBLE_DEVICES', 'OMP_NUM_THREADS')]"


def forks(agent_pid):
    """The agent's workers that come from a template. Each is below that and a shim."""
    found = set()
    for process in psutil.Process(agent_pid).children(recursive=True):
        with suppress(psutil.Error):
            is_fork = "gcs.agent.execution.template" in process.cmdline()
            if is_fork and agent_pid not in (process.ppid(), process.parent().ppid()):
                found.add(process.pid)
    return found


def run_once(client, function, bundle=CPU):
    group = client.placement_group([bundle])
    with group.executor(resources=bundle) as pool:
        result = pool.submit(function).result()
    client.remove_placement_group(group)
    return result


def test_each_group_gets_a_spare_that_no_other_has_had_and_that_ends_with_it(gcs_cluster, client):
    def leave_a_trace():
        earlier, os.environ["TRACE"] = os.environ.get("TRACE"), "left"
        return os.getpid(), earlier, __import__("random").random()

    node = gcs_cluster.add_node(CPU)
    numbers = set()
    for _ in range(3):
        spares = eventually(lambda: forks(node.pid))
        pid, earlier, number = run_once(client, leave_a_trace)
        assert pid in spares and earlier is None
        eventually(lambda: not is_running(pid))  # noqa: B023
        numbers.add(number)
    assert len(numbers) == 3


def test_a_fork_has_what_a_new_python_would_have(place):
    def describe():
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD, signal.SIGPIPE)
        streams = (sys.stdout, sys.stderr)
        return (
            [repr(signal.getsignal(number)) for number in numbers],
            signal.set_wakeup_fd(-1),
            threading.current_thread().native_id == os.getpid(),
            len(list(Path("/proc/self/fd").iterdir())),
            [(s.name, s.mode, s.encoding, s.errors, s.seekable(), s.isatty()) for s in streams],
            (sys.stdin.read(), sys.stdout is sys.__stdout__, sys.stdout.write_through),
            (tuple(sys.flags), sys.path, sys.prefix, sys.argv[1:]),
            (Path.cwd(), os.environ["PWD"], os.getpgrp() == os.getpid()),
            Path("/proc/self/oom_score_adj").read_text(),
            subprocess.getoutput("echo $GCS_GROUP_ID $OMP_NUM_THREADS $GCS_TOKEN"),
        )

    group = place([CPU])
    with group.executor() as pool:
        assert "gcs.agent.execution.template" in pool.submit(lambda: sys.orig_argv).result()
        assert [pool.submit(describe).result()] == group.run(describe)


def test_the_templates_modules_do_not_hide_a_programs_own(gcs_cluster, client):
    script = "import runpy, sys, cloudpickle, gcs_client.work.executor; print(*sys.modules)"
    of_submitters = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    eventually(partial(forks, gcs_cluster.add_node(CPU).pid))
    loaded = run_once(client, lambda: {name.partition(".")[0] for name in sys.modules})
    further = {name for name in loaded - set(of_submitters) if not name.startswith("_")}
    assert further - set(sys.builtin_module_names) <= {"gcs", "ctypes"}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_task_can_use_multiprocessing(place, method):
    def work():
        with __import__("multiprocessing").get_context(method).Pool(1) as children:
            return children.apply(os.getenv, ["GCS_GROUP_ID"])

    group = place([CPU])
    with group.executor() as pool:
        assert pool.submit(work).result() == group.id


@pytest.mark.parametrize("hook", ["none", "imports", "starts a thread", "has a relative path"])
def test_a_library_loads_after_the_groups_devices_and_threads_are_set(
    gcs_cluster, client, tmp_path, monkeypatch, hook
):
    (tmp_path / "library.py").write_text(SEEN)
    if hook == "imports":
        (tmp_path / "sitecustomize.py").write_text("import library")
    elif hook == "starts a thread":
        (tmp_path / "sitecustomize.py").write_text(
            "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
        )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path) + ":lib" * (hook == "has a relative path"))
    gcs_cluster.add_node({"CPU": 3, "GPU": 2})

    def look():
        return __import__("library").seen, "gcs.agent.execution.template" in sys.orig_argv

    assert run_once(client, look, {"CPU": 3, "GPU": 2}) == (["0,1", "3"], hook == "none")
    assert run_once(client, look) == (["", "1"], hook == "none")


def test_a_package_that_is_installed_later_is_found(gcs_cluster, client, tmp_path):
    prefix, source = tmp_path / "environment", tmp_path / "source"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    command = [prefix / "bin/python", "-m", "gcs", "node", "--no-detect", "--cpus=2"]
    with subprocess.Popen(
        command, env=os.environ | gcs_cluster.env, stdout=subprocess.PIPE
    ) as agent:
        try:
            with client.placement_group([CPU]).executor() as earlier:
                worker = earlier.submit(os.getpid).result()
                source.mkdir()
                (source / "late.py").write_text("answer = 42")
                (packages / "late.pth").write_text(str(source))

                def ask():
                    return __import__(
                        "late"
                    ).answer, "gcs.agent.execution.template" in sys.orig_argv

                assert run_once(client, ask)[0] == 42
                eventually(lambda: run_once(client, ask) == (42, True))
                assert earlier.submit(os.getpid).result() == worker
        finally:
            agent.send_signal(signal.SIGINT)


def test_tasks_run_after_the_template_and_its_spares_were_killed(gcs_cluster, client):
    node = gcs_cluster.add_node(CPU)
    (spare,) = map(psutil.Process, eventually(lambda: forks(node.pid)))
    doomed = [spare.parent().parent(), spare.parent(), spare]
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not any(is_running(process.pid) for process in doomed))
    assert run_once(client, lambda: gcs_client.context().bundle_count) == 1
    eventually(lambda: forks(node.pid))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_spares_and_their_template_end_with_the_agent(gcs_cluster, number):
    node = gcs_cluster.add_node(CPU)
    eventually(lambda: forks(node.pid))
    below = psutil.Process(node.pid).children(recursive=True)
    os.kill(node.pid, number)
    eventually(lambda: not any(is_running(process.pid) for process in below))


def test_groups_share_one_connection_to_an_agent(gcs_cluster, client):
    node = gcs_cluster.add_node({"CPU": 3})
    groups = [client.placement_group([CPU]) for _ in range(3)]
    for group in groups:
        with group.executor() as pool:
            assert pool.submit(os.getenv, "GCS_GROUP_ID").result() == group.id
    (port,) = (c.laddr.port for c in psutil.Process(node.pid).net_connections() if not c.raddr)
    assert sum(c.raddr[1:] == (port,) for c in psutil.Process().net_connections()) == 1


def test_the_streams_of_many_brief_groups_do_not_pile_up(gcs_cluster, client, monkeypatch):
    monkeypatch.setattr(agents, "_LINGER_SECONDS", 3600)
    monkeypatch.setattr(agents, "_CROWD", 2)
    earlier = set(agents._shared)
    gcs_cluster.add_node(CPU)
    try:
        assert [run_once(client, int) for _ in range(6)] == [0] * 6
        eventually(lambda: len(set(agents._shared) - earlier) == 2)
    finally:
        for key in set(agents._shared) - earlier:
            agents._shared[key].connection.close()
