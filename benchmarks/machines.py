"""How soon a job leaves a GPU that fails, and what a sick node costs. The GPUs are a stand-in's."""

import random
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gcs_client
from benchmarks.harness import Form, Row
from gcs.testing import LocalCluster
from gcs.testing.process import Process
from gcs_protos.v1.job_pb2 import JobAttempt
from tests.agent.fake_nvml import Machine, build_driver
from tests.waiting import eventually

# It never notices a fault, so the agent has to.
HANGS_AT_FIRST = """
date +%s.%N > $FOLDER/$GCS_RESTART_COUNT.$RANK
[ $GCS_RESTART_COUNT = 1 ] || sleep 600
"""
FAILS = {"at once": '[ -z "$SICK" ] && sleep 0.5', "at their ends": 'sleep 0.5; [ -z "$SICK" ]'}


@contextmanager
def cluster_of(flags: list[str], *envs: Mapping[str, str]) -> Iterator[gcs_client.Client]:
    """A daemon with its defaults, and an agent for each environment."""
    with LocalCluster() as cluster, ExitStack() as agents:
        for env in envs:
            agent = Process(["node", *flags], cluster.log_dir / "nodes.log", {**cluster.env, **env})
            agents.callback(agent.stop)
            agent.ready()
        yield cluster.client()


def leave_gpu(client: gcs_client.Client, machines: Mapping[str, Machine]) -> float:
    """From a critical Xid under one rank of a gang until all ranks run again."""
    with tempfile.TemporaryDirectory() as folder:
        job = client.submit(
            HANGS_AT_FIRST, [{"GPU": 4}] * 2, max_restarts=1, env={"FOLDER": folder}
        )
        eventually(lambda: len(list(Path(folder).iterdir())) == 2)
        group = client.api.get_group(job.record.placement_group_id).result()
        (node,) = (n for n in client.nodes() if n.node_id == group.bundles[0].node_id)
        time.sleep(random.random())  # Anywhere between two of the agent's samples.
        failed_at = time.time()
        machines[node.gpus[0].uuid].set(0, xid=79)
        assert job.result(60) == 0
        eventually(lambda: not any(gpu.fault for n in client.nodes() for gpu in n.gpus))
        client.enable_gpu(node.node_id, 0)
        return max(float(file.read_text()) for file in Path(folder).glob("1.*")) - failed_at


def wasted(client: gcs_client.Client, script: str, count: int, at_once: bool) -> int:
    """The attempts that failed. Every job must succeed."""
    jobs = []
    for _ in range(count):
        jobs.append(client.submit(script, max_restarts=1))
        assert at_once or jobs[-1].result(120) == 0
    assert all(job.result(120) == 0 for job in jobs)
    for node in client.nodes():
        client.enable_node(node.node_id)
    return sum(a.outcome == JobAttempt.FAILED for job in jobs for a in job.record.attempts)


def marked_by_bad_script(client: gcs_client.Client, count: int) -> int:
    jobs = [client.submit("false", max_restarts=3) for _ in range(count)]
    assert all(job.result(120) == 1 for job in jobs)
    return sum(node.HasField("sickness") for node in client.nodes())


def measure(form: Form) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        driver = build_driver(Path(folder))
        machines = [Machine(driver, Path(folder, name)) for name in "abc"]
        with cluster_of(["--gpus=4"], *(machine.env for machine in machines)) as client:
            by_uuid = {machine.uuids[0]: machine for machine in machines}
            taken = [leave_gpu(client, by_uuid) for _ in range(form.rounds)]
    yield Row("From a critical GPU fault to a gang's next attempt", "s", taken, target=5)
    yield Row("The slowest of those", "s", [max(taken)], target=5)

    count, rounds = form.pick(4, 20, 20), range(form.pick(1, 1, 3))
    with cluster_of(["--no-detect", "--cpus=2"], {"SICK": "yes"}, {}, {}, {}) as client:
        for when, script in FAILS.items():
            for how, at_once in (("one after another", False), ("together", True)):
                most = max(wasted(client, script, count, at_once) for _ in rounds)
                work = f"Wasted on a sick node by {count} jobs that come {how} and fail {when}"
                yield Row(work, "attempts", [most], target=3)
        most = max(marked_by_bad_script(client, count) for _ in rounds)
        yield Row("Marked by a script that fails everywhere", "nodes", [most])
