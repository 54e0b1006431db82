"""Whole processes beside Ray: cold start, idle memory, and recovery from a killed node."""

import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial

import psutil

from benchmarks.harness import Form, Row, alternate, seconds
from benchmarks.ray_cluster import add_ray_node, ray_cluster, ray_environment
from gcs.testing import LocalCluster

NODE = {"CPU": 1, "slot": 1}

# Each program starts a cluster, says when its first group is ready, and waits to be measured.
OURS = """
import subprocess, sys
up = [sys.executable, "-m", "gcs", "up", "--listen=127.0.0.1:0", "--no-local", "--log-level=error"]
with subprocess.Popen(up, stdout=subprocess.PIPE) as cluster:
    import gcs_client
    cluster.stdout.readline()
    with gcs_client.connect() as client:
        assert client.placement_group([{"CPU": 1}]).wait()
        print("ready", flush=True)
        input()
    cluster.terminate()
"""
THEIRS = """
import ray
ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")
assert ray.util.placement_group([{"CPU": 1}]).wait(60)
print("ready", flush=True)
input()
ray.shutdown()
"""


def cold_start(program: str) -> tuple[float, float]:
    """Seconds to the first ready group, and the megabytes of the processes that were started."""
    with tempfile.TemporaryDirectory() as data:
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", program],
            env={**os.environ, "GCS_DATA_DIR": data, "GCS_ADDRESS": "", "GCS_TOKEN": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as user:
            assert b"ready\n" in user.stdout
            took = time.perf_counter() - began
            # Ray goes on starting processes after its first group is ready.
            time.sleep(2)
            started = psutil.Process(user.pid).children(recursive=True)
            megabytes = sum(process.memory_full_info().pss for process in started) / 1e6
            user.communicate(b"\n")
    return took, megabytes


def our_recovery(cluster: LocalCluster) -> float:
    doomed = cluster.add_node(NODE)
    with cluster.client() as client:
        placements = client.placement_group([{"slot": 1}]).placements()
        next(placements)
        spare = cluster.add_node(NODE)
        took = seconds(lambda: (doomed.kill(), next(placements)))
    spare.kill()
    return took * 1000


def their_recovery(cluster: object) -> float:
    import ray

    doomed = add_ray_node(cluster, NODE)
    group = ray.util.placement_group([{"slot": 1}])
    assert group.wait(60)
    spare = add_ray_node(cluster, NODE)

    def recover() -> None:
        doomed.kill_raylet()
        while True:
            table = ray.util.placement_group_table(group)
            if table["state"] == "CREATED" and table["bundles_to_node_id"][0] == spare.node_id:
                return
            time.sleep(0.005)

    took = seconds(recover)
    ray.util.remove_placement_group(group)
    cluster.remove_node(spare)
    doomed.kill_all_processes(check_alive=False)
    return took * 1000


@contextmanager
def silence() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def measure(form: Form) -> Iterator[Row]:
    rounds = form.pick(1, 1, 5)
    with ray_environment():
        ours, theirs = alternate(rounds, partial(cold_start, OURS), partial(cold_start, THEIRS))
    (our_times, our_sizes), (their_times, their_sizes) = (
        zip(*r, strict=True) for r in (ours, theirs)
    )
    yield Row("Cold start to first ready group", "s", our_times, their_times, 4)
    yield Row("Memory of an idle daemon and node", "MB", our_sizes, their_sizes, 4)

    # Ray's driver prints the log of each node that dies.
    with silence(), ray_cluster([{"CPU": 0}]) as peer, LocalCluster() as cluster:
        pairs = [(our_recovery(cluster), their_recovery(peer)) for _ in range(rounds)]
    yield Row("Node killed to group ready again", "ms", *zip(*pairs, strict=True), 10)
