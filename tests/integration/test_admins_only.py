"""Users' work is kept off the nodes on which it could read an admin token."""

import pytest

from gcs_client import PermissionDenied

LABEL, CPU = "gcs-placement/admins-only", [{"CPU": 1}]


@pytest.fixture
def user(gcs_cluster, client):
    return gcs_cluster.client(token=client.create_token("ann", "user", namespace="default"))


@pytest.fixture
def start_node(gcs_cluster, client, start):
    def start_node(*flags):
        agent = start(gcs_cluster, "-m", "gcs", "node", "--no-detect", "--cpus=4", *flags)
        node_id = agent.stdout.readline().split()[1]
        return next(node for node in client.nodes() if node.node_id == node_id)

    return start_node


def test_a_users_work_waits_for_a_node_that_its_operator_has_opened(
    gcs_cluster, client, user, start_node
):
    start_node()
    group, sweep = user.placement_group(CPU), user.submit("true", array="0-1")
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    assert client.submit("true").result(60) == 0
    assert group.table().infeasible and sweep.state() == "PENDING"
    assert "for admins only" in group.explain().options[0].nearest_miss
    assert "for admins only" in user.plan(CPU).options[0].nearest_miss
    wanted = client.pending_resource_requests()[0].options[0].bundles[0].label_selector
    assert wanted == {LABEL: "!true"}
    opened = start_node(f"--label={LABEL}=false")
    assert sweep.result(60) == 0 and group.ready().result(60)
    assert group.table().bundles[0].node_id == opened.node_id


def test_a_user_does_not_get_there_through_an_admins_group(client, user, start_node):
    start_node()
    assert client.placement_group(CPU, name="ours").wait(60)
    theirs = user.get_placement_group("ours")
    with pytest.raises(PermissionDenied):
        theirs.executor().submit(abs, -1).result(60)
    with pytest.raises(PermissionDenied, match="admins only"):
        user.submit("true", group=theirs)
    (job := user.submit("true")).cancel()
    job.result(60)
    again = client.get_job(job.id).rerun()
    assert client.api.get_group(again.record.placement_group_id).result().infeasible


def test_an_admins_group_is_open_only_if_it_keeps_off_such_nodes_though_none_has_joined(
    client, user, start_node
):
    start_node(f"--label={LABEL}=false")
    client.placement_group(CPU, name="ours")
    client.placement_group(CPU, name="shared", bundle_label_selector={LABEL: "!true"})
    with pytest.raises(PermissionDenied):
        user.get_placement_group("ours").executor().submit(abs, -1).result(60)
    with user.get_placement_group("shared").executor() as pool:
        assert pool.submit(abs, -1).result(60) == 1


def test_an_agent_finds_the_token_in_its_own_hands_or_in_the_data_folder(
    gcs_cluster, client, start_node
):
    for_nodes = f"--token={client.create_token('nodes', 'node')}"
    assert start_node(for_nodes).labels.get(LABEL) == "true"
    (gcs_cluster.data_dir / "credentials.json").unlink()
    assert LABEL not in start_node(for_nodes).labels
    assert start_node().labels.get(LABEL) == "true"
