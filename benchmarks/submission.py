"""Jobs, beside Ray Jobs, a real Slurm, and torchrun if that is installed. Tiny has no peers."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Form, Row, alternate, seconds
from benchmarks.ray_cluster import ray_jobs_cluster
from gcs.store import SqliteStore, Table
from gcs.testing import LocalCluster
from gcs_protos.v1.run_service_pb2 import SubmitJobRequest
from gcs_protos.v1.storage_pb2 import StoredJob
from tests.programs import TOOLS
from tests.slurm import Slurm, run_slurm

CPUS = 4
TIMEOUT = 300
BIN = Path(sys.executable).parent
GCS = (sys.executable, "-m", "gcs")
# By default Slurm looks at a batch queue every few seconds. With these it does whenever a job ends.
EAGER_SLURM = ["SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1"]
CRASH = """
    date +%s.%N > "$0/started-$TORCHELASTIC_RESTART_COUNT-$RANK"
    [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit
    [ $RANK = 0 ] && exec sleep 60
    sleep "$1"; date +%s.%N > "$0/crashed"; exit 1
"""


def measure(form: Form) -> Iterator[Row]:
    with LocalCluster() as cluster:
        cluster.add_node({"CPU": CPUS})
        yield from _launches(form, cluster)
        yield _restart(form, cluster)
    yield from _at_rest(form.pick(100, 10_000, 100_000), form.pick(8, 200, 2_000), form)
    yield _listing(form.pick(1_000, 50_000, 1_000_000), form)


def _run(command: Sequence[object], cluster: LocalCluster, **env: str) -> str:
    env = os.environ | cluster.env | env
    return subprocess.check_output(
        command, env=env, stderr=subprocess.STDOUT, text=True, timeout=TIMEOUT
    )


def _launches(form: Form, cluster: LocalCluster) -> Iterator[Row]:
    megabytes, count = form.pick(1, 50, 50), form.pick(8, 100, 1000)
    # The peers' rates are steady, and a thousand jobs would take each of them many minutes.
    for_slurm, for_ray = form.pick(0, 40, 100), form.pick(0, 4, 12)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number in range(10 * megabytes):
            (folder / f"file-{number}.bin").write_bytes(os.urandom(100_000))
        launchers = [[*GCS, "run", "--workdir=."]]
        arrays = [partial(_our_array, cluster, count)]
        if form is not Form.TINY:
            slurm = stack.enter_context(run_slurm({"n1": f"CPUs={CPUS}"}, EAGER_SLURM))
            ray = stack.enter_context(ray_jobs_cluster({"CPU": CPUS}))
            launchers.append([BIN / "ray", "job", "submit", f"--address={ray}", "--working-dir=."])
            arrays += [partial(_slurm_array, slurm, for_slurm), partial(_ray_array, ray, for_ray)]
        firsts = (partial(_first_line, launcher, folder, cluster) for launcher in launchers)
        times = alternate(form.pick(1, 3, 7), *firsts)
        work = f"Command line to first line, edited script in {megabytes} MB; beside Ray Jobs"
        yield Row(work, "s", *times, target=4 if times[1:] else None)
        # The first lines have warmed Ray and this daemon up, and Slurm has nothing to warm.
        rounds = [[array() for array in arrays] for _ in range(form.pick(1, 1, 3))]
    ours, *peers = zip(*rounds, strict=True)
    work = f"An array of {count:,} empty jobs"
    if peers:
        yield Row(f"{work}; beside Slurm with {for_slurm}", "jobs/s", ours, peers[0], 2)
        yield Row(f"The same; beside Ray Jobs with {for_ray}", "jobs/s", ours, peers[1], 30)
    else:
        yield Row(work, "jobs/s", ours)


def _first_line(launcher: Sequence[object], folder: Path, cluster: LocalCluster) -> float:
    (folder / "main.py").write_text(f"print({(word := secrets.token_hex(8))!r})")
    command = ["timeout", "--signal=KILL", str(TIMEOUT), *launcher, "--", sys.executable, "main.py"]
    env, began = os.environ | cluster.env | {"PYTHONUNBUFFERED": "1"}, time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as run:
        assert any(word in line for line in run.stdout), f"{launcher} did not run the script"
        took = time.perf_counter() - began
        run.communicate()
    return took


def _our_array(cluster: LocalCluster, count: int) -> float:
    return count / seconds(lambda: _run([*GCS, "run", f"--array=1-{count}", "true"], cluster))


def _slurm_array(slurm: Slurm, count: int) -> float:
    def run() -> None:
        ask = partial(slurm.run, timeout=TIMEOUT)
        ask("sbatch", f"--array=1-{count}", "--output=/dev/null", "--chdir=/", "--wrap=true")
        _until(lambda: not ask("squeue", "--noheader", "--format=%i"), 0.2)

    return count / seconds(run)


def _until(condition: Callable[[], bool], interval: float) -> None:
    """Poll so seldom that it takes no time from the work."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the work did not end"
        time.sleep(interval)


def _ray_array(address: str, count: int) -> float:
    from ray.job_submission import JobStatus, JobSubmissionClient

    client = JobSubmissionClient(address)

    def run() -> None:
        jobs = [client.submit_job(entrypoint="true", entrypoint_num_cpus=1) for _ in range(count)]
        _until(lambda: all(client.get_job_status(job).is_terminal() for job in jobs[::-1]), 0.1)
        assert {client.get_job_status(job) for job in jobs} == {JobStatus.SUCCEEDED}

    return count / seconds(run)


def _restart(form: Form, cluster: LocalCluster) -> Row:
    def recover(launcher: Sequence[str]) -> float:
        with (
            tempfile.TemporaryDirectory() as folder,
            socket.create_server(("127.0.0.1", 0)) as free,
        ):
            port = str(free.getsockname()[1])
            free.close()
            # At a random moment, since torchrun looks at its workers every 0.1 s.
            pause = f"{0.5 + secrets.randbelow(100) / 1000}"
            _run([*launcher, "sh", "-c", CRASH, folder, pause], cluster, PET_MASTER_PORT=port)
            crashed, *started = (
                float(Path(folder, name).read_text())
                for name in ("crashed", "started-1-0", "started-1-1")
            )
        return (max(started) - crashed) * 1000

    launchers = [[*GCS, "run", "-b", "2xCPU=1", "--max-restarts=1", "--"]]
    torchrun = shutil.which("torchrun", path=f"{TOOLS}/frameworks/bin:{os.environ['PATH']}")
    if torchrun and form is not Form.TINY:
        launchers.append([torchrun, "--nproc-per-node=2", "--max-restarts=1", "--no-python"])
    times = alternate(form.rounds, *(partial(recover, launcher) for launcher in launchers))
    work = "A rank's crash to both ranks running again; beside torchrun"
    return Row(work, "ms", *times, target=2 if times[1:] else None)


def _at_rest(waiting: int, running: int, form: Form) -> Iterator[Row]:
    names = (f"job-{number}" for number in itertools.count())

    def submit(count: int, resource: str) -> None:
        group = {"scheduling_strategy": [{"bundles": [{"resources": {resource: 1}}]}]}
        for start in range(0, count, 1000):
            requests = (
                SubmitJobRequest(name=next(names), spec={"command": ["sleep", "1800"]}, group=group)
                for _ in range(min(1000, count - start))
            )
            for call in [client.api.submit_job(request) for request in requests]:
                call.result(TIMEOUT)

    with LocalCluster() as cluster:
        cluster.add_nodes(4, {"CPU": running // 4})
        client, daemon = cluster.client(), psutil.Process(cluster.daemon_pid)
        submit(4, "CPU")
        _until(lambda: len(client.jobs(state="running")) == 4, 0.05)
        before = daemon.num_threads() + daemon.num_fds()
        submit(running - 4, "CPU")
        _until(lambda: len(client.jobs(state="running")) == running, running / 1000)
        submit(waiting, "CPU-later")
        time.sleep(form.pick(0, 2, 10))
        work = f"{waiting:,} waiting and {running:,} running jobs: the daemon's"
        yield Row(
            f"{work} CPU", "% of a core", [daemon.cpu_percent(form.pick(0.5, 5, 30))], target=5
        )
        yield Row(f"{work} memory", "MB", [daemon.memory_info().rss / 1e6], target=1000)
        added = daemon.num_threads() + daemon.num_fds() - before
        yield Row(f"{work} threads and descriptors, beyond those for four jobs", "more", [added])
        # Notice to all at once would have each of thousands of shims read every process.
        for job in client.jobs(state="running"):
            job.cancel(kill=True)
            job.result(TIMEOUT)


def _listing(count: int, form: Form) -> Row:
    """The jobs on record are copies of a real one, and have ended over four weeks."""
    with tempfile.TemporaryDirectory() as data:
        with LocalCluster(data) as cluster:
            cluster.add_node({"CPU": 1})
            _run([*GCS, "run", "true", "train.py", "--config", "configs/base.yaml"], cluster)
        with closing(SqliteStore(Path(data, "gcs.db"))) as store:
            stored, now = StoredJob.FromString(store.read(Table.ENDED_JOBS)[0][1]), time.time()
            job = stored.record
            for start in range(0, count, 50_000):
                rows = {}
                for number in range(start, min(start + 50_000, count)):
                    job.job_id = job.placement_group_id = secrets.token_hex(12)
                    job.name = f"job-{number}"
                    job.end_time = now - 28 * 86400 * (1 - number / count)
                    rows[int(job.end_time * 1e6)] = stored.SerializeToString()
                store.commit({Table.ENDED_JOBS: rows}, sync=False)
        with LocalCluster(data) as cluster:
            run = partial(_run, [*GCS, "jobs", "--since", "1d"], cluster)
            assert f"job-{count - 1} " in run()
            (times,) = alternate(form.rounds, lambda: seconds(run) * 1000)
    return Row(f"`gcs jobs --since 1d`, {count:,} jobs on record", "ms", times, target=300)
