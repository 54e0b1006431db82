"""GPUs that fail under real agents, as the real pynvml tells it from a stand-in library."""

import sys

import pytest

from gcs_client import FailedPrecondition
from gcs_protos.v1.job_pb2 import JobAttempt
from tests.agent.fake_nvml import LOST
from tests.waiting import eventually

# In its first attempt, it waits to be killed, or to be told to fail as CUDA would make it.
TRAIN = """
import os, sys, time
folder, attempt = sys.argv[1], os.environ["GCS_RESTART_COUNT"]
open(f"{folder}/new", "w").write(os.environ["CUDA_VISIBLE_DEVICES"])
os.rename(f"{folder}/new", f"{folder}/attempt-{attempt}")
while attempt == "0":
    if os.path.exists(f"{folder}/crash"):
        os.system(open(f"{folder}/crash").read())
        sys.exit(1)
    time.sleep(0.01)
"""


@pytest.fixture
def start_node(gcs_cluster, start, machine):
    def start_node(*flags):
        agent = start(gcs_cluster, "-m", "gcs", "node", *flags, **machine.env)
        agent.node_id = agent.stdout.readline().split()[1]
        return agent

    return start_node


@pytest.fixture
def gcs(gcs_cluster, start):
    def gcs(*arguments):
        return start(gcs_cluster, "-m", "gcs", *arguments).communicate(timeout=120)[0]

    return gcs


@pytest.fixture
def train(client, tmp_path):
    """Submits a job of one GPU, and returns it with that GPU's number once it runs."""

    def train():
        job = client.submit(
            [sys.executable, "-c", TRAIN, str(tmp_path)], [{"GPU": 1}], max_restarts=1
        )
        eventually((tmp_path / "attempt-0").exists)
        return job, int((tmp_path / "attempt-0").read_text())

    return train


def node(client):
    return client.nodes()[-1]


@pytest.mark.parametrize(
    ("sign", "cause"),
    [({"xid": 79}, "Xid 79"), ({"error": LOST}, "GPU is lost"), ({"ecc": 1}, "uncorrected ECC")],
)
def test_a_job_moves_off_a_gpu_that_fails_and_its_neighbour_stays(
    client, machine, start_node, train, tmp_path, sign, cause
):
    start_node()
    neighbour = client.placement_group([{"GPU": 2}])
    epoch = neighbour.ready().result(60).epoch
    job, gpu = train()
    machine.set(gpu, **sign)
    assert job.result(60) == 0
    assert (tmp_path / "attempt-1").read_text() in set(machine.uuids) - {machine.uuids[gpu]}
    assert cause in node(client).withdrawn_gpus[gpu] and node(client).resources_total["GPU"] == 7
    history = client.api.get_group(job.record.placement_group_id).result().history
    assert any(f"lost GPU {gpu}" in event.cause and cause in event.cause for event in history)
    assert neighbour.table().epoch == epoch


@pytest.mark.parametrize(
    ("xid", "outcome"), [(48, JobAttempt.INTERRUPTED), (31, JobAttempt.FAILED)]
)
def test_a_crash_is_blamed_on_the_gpu_unless_programs_cause_its_xid(
    client, machine, start_node, train, tmp_path, xid, outcome
):
    start_node()
    job, gpu = train()
    folder = f"{machine.env['FAKE_NVML']}/{gpu}"
    (tmp_path / "order").write_text(f"echo {xid} > {folder}/next; mv {folder}/next {folder}/xid")
    (tmp_path / "order").rename(tmp_path / "crash")
    assert job.result(60) == 0 and job.record.attempts[0].outcome == outcome
    assert list(node(client).withdrawn_gpus) == [gpu] * (outcome == JobAttempt.INTERRUPTED)


def test_a_withdrawal_is_shown_and_lasts_until_an_operator_ends_it(
    gcs_cluster, client, machine, start_node, gcs
):
    machine.set(5, error=LOST)
    agent = start_node("--name=gpu-7", "--gpus=8")
    assert list(node(client).withdrawn_gpus) == [5]
    with pytest.raises(FailedPrecondition, match="GPU is lost"):
        client.enable_gpu(agent.node_id, 5)
    gcs_cluster.kill_daemon()
    machine.set(2, xid=79)
    eventually(lambda: not machine.has(2, "xid"))
    gcs_cluster.start_daemon()
    eventually(lambda: 2 in node(client).withdrawn_gpus)
    agent.kill()
    agent.wait()
    machine.set(5, error=0)
    start_node("--name=gpu-7")
    assert list(node(client).withdrawn_gpus) == [2]
    assert "gpu-7: GPU 2 is withdrawn: it reported Xid 79" in gcs("nodes")
    whole = client.placement_group([{"GPU": 8}])
    assert whole.table().infeasible
    assert "in use" in gcs("enable-gpu", "gpu-7", "2") and whole.wait(60)


def test_an_autoscalers_node_is_watched_too(client, machine, start_node):
    start_node("--no-detect", "--gpus=8", "--instance-id=i-1")
    machine.set(0, xid=79)
    eventually(lambda: node(client).withdrawn_gpus)
    start_node("--no-detect", "--gpus=8", "--instance-id=pretended")
    assert node(client).resources_total["GPU"] == 8


def test_measured_use_shows_an_idle_reservation(client, machine, start_node, gcs):
    agent = start_node("--gpus=2")
    assert client.placement_group([{"GPU": 2}]).wait(60)
    machine.set(0, memory=20 << 30, utilization=93)
    eventually(lambda: node(client).gpus[0].utilization == 0.93)
    shown = " ".join(gcs("nodes", agent.node_id).split())
    assert f"0 1 93% 20Gi/80Gi {machine.uuids[0]} 1 1 0% 0/80Gi" in shown
