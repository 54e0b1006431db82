"""A node on which every job fails, among real agents."""

import pytest

from gcs_protos.v1.job_pb2 import JobAttempt
from tests.waiting import eventually

FAILS_IF_SICK = 'test -z "$SICK"'


@pytest.fixture
def start_node(gcs_cluster, start):
    def start_node(name, **env):
        flags = "--no-detect", "--cpus=2", f"--name={name}"
        agent = start(gcs_cluster, "-m", "gcs", "node", *flags, **env)
        agent.node_id = agent.stdout.readline().split()[1]
        return agent

    return start_node


@pytest.fixture
def gcs(gcs_cluster, start):
    def gcs(*arguments):
        return start(gcs_cluster, "-m", "gcs", *arguments).communicate(timeout=120)[0]

    return gcs


def marked(client):
    return [node.name for node in client.nodes() if node.alive and node.HasField("sickness")]


@pytest.mark.parametrize("gcs_cluster", [{"sick_backoff": 3600}], indirect=True)
def test_a_sick_node_is_learned_and_a_bad_script_is_not_held_against_any(
    gcs_cluster, client, start_node, gcs
):
    sick = start_node("sick", SICK="yes")
    for name in "abc":
        start_node(name)
    bad = [client.submit("false", max_restarts=2) for _ in range(8)]
    assert [job.result(120) for job in bad] == [1] * 8 and not marked(client)

    jobs = [client.submit(FAILS_IF_SICK, max_restarts=1) for _ in range(20)]
    assert [job.result(120) for job in jobs] == [0] * 20
    failed = [a for job in jobs for a in job.record.attempts if a.outcome == JobAttempt.FAILED]
    assert 1 <= len(failed) <= 3 and marked(client) == ["sick"]

    sick.kill()
    sick.wait()
    eventually(lambda: not marked(client))
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    start_node("sick")
    listing = gcs("nodes")
    assert "AVOIDED" in listing and "failed here then succeeded on" in listing
    whole = client.placement_group([{"CPU": 2}] * 4)
    assert "The node sick is avoided" in whole.explain().summary
    assert "in use" in gcs("enable-node", "sick") and whole.wait(60) and not marked(client)


def test_jobs_without_restarts_stop_going_to_a_node_that_fails_them(client, start_node):
    start_node("sick", SICK="yes")
    assert client.placement_group([{"CPU": 1}]).wait(60), "packing now prefers the sick node"
    start_node("sound")
    assert [client.submit(FAILS_IF_SICK).result(120) for _ in range(4)] == [1, 1, 0, 0]
