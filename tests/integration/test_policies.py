"""Each scheduling policy, on a real daemon."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gcs.testing import LocalCluster
from gcs_client import InvalidArgument, elastic
from gcs_client import PlacementGroupTableData as Table
from gcs_common.model.specs import build_spec
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from tests.waiting import eventually

GPU, CPU = [{"GPU": 1}], [{"CPU": 4}]
GPU_OR_CPU = {"bundles": GPU, "fallback_options": [{"bundles": CPU}]}


def add(cluster, resources, count=1, **labels):
    return cluster.add_nodes(count, resources, labels, simulated=True)


def created(group, option=0):
    """Wait until the group holds an option, and return the nodes of its bundles."""

    def record():
        table = group.table()
        return table.state == Table.CREATED and table.active_option_index == option and table

    return [bundle.node_id for bundle in eventually(record).bundles]


def restart(cluster):
    cluster.kill_daemon()
    cluster.start_daemon()


def test_many_plans_at_once_are_each_answered_and_let_others_go_between(gcs_cluster, client):
    add(gcs_cluster, {"GPU": 2}, count=40)
    for group in client.placement_groups([{"bundles": GPU, "preemptible": True}] * 80):
        assert group.wait(30)
    sizes = [1 + number % 80 for number in range(400)]
    specs = [build_spec({"bundles": GPU * size, "priority": 1}) for size in sizes]
    other = gcs_cluster.client()
    plans = [client.api.plan(spec) for spec in specs]
    refused = client.api.plan(PlacementGroupSpec())
    plans[0].result()
    assert other.plan(GPU).summary.startswith("It would wait")
    assert other.placement_group(CPU).table().infeasible
    with pytest.raises(InvalidArgument, match="scheduling_strategy"):
        refused.result()
    assert [plan.result().in_the_way_count for plan in plans] == sizes


def test_explain_and_plan_say_what_stands_in_the_way(gcs_cluster, client):
    add(gcs_cluster, {"GPU": 8, "CPU": 4}, zone="east")
    created(client.placement_group([{"GPU": 2}]))
    client.placement_group([{"GPU": 8}], name="ahead")
    asked = {
        "bundles": [{"GPU": 8}],
        "fallback_options": [
            {"bundles": [{"CPU": 1}], "bundle_label_selector": {"zone": "eats"}},
            {"bundles": CPU},
        ],
    }

    plan = client.plan(**asked)
    assert [option.verdict for option in plan.options] == ["FITS_LATER", "INFEASIBLE", "FITS_NOW"]
    assert "the best has 6 free" in plan.options[0].nearest_miss
    assert "east" in plan.options[1].suggestions[0]
    assert (plan.summary, plan.ahead) == ("It would take option 2 now.", ("ahead",))
    assert len(client.list_placement_groups()) == 2

    group = client.placement_group(**asked)
    created(group, 2)
    restart(gcs_cluster)
    assert "the best has 6 free" in group.explain().options[0].passed_over


def test_a_patient_group_gets_its_primary_and_a_less_patient_one_its_fallback(gcs_cluster, client):
    add(gcs_cluster, {"CPU": 8})
    patient = client.placement_group(**GPU_OR_CPU, fallback_after=3600)
    created(client.placement_group(**GPU_OR_CPU, fallback_after=0.2), 1)

    restart(gcs_cluster)
    assert patient.table().state == Table.PENDING
    assert client.pending_resource_requests()[0].allowed_options == [0]
    add(gcs_cluster, {"GPU": 1})
    created(patient, 0)


def test_a_group_moves_back_if_it_asked_to(gcs_cluster, client):
    add(gcs_cluster, {"CPU": 8})
    content = client.placement_group(**GPU_OR_CPU)
    eager = client.placement_group(**GPU_OR_CPU, upgrade=True)
    created(content, 1), created(eager, 1)

    restart(gcs_cluster)
    (better,) = add(gcs_cluster, {"GPU": 2})
    assert created(eager, 0) == [better.id]
    assert content.table().active_option_index == 1
    assert client.nodes()[0].resources_available == {"CPU": 4}


def test_an_elastic_group_grows_with_the_cluster(gcs_cluster, client):
    add(gcs_cluster, {"GPU": 5})
    group = client.placement_group(**elastic({"GPU": 1}, 2, 8, step=2), upgrade=True)
    assert len(created(group, 2)) == 4
    add(gcs_cluster, {"GPU": 3})
    assert len(created(group, 0)) == 8


def test_higher_priority_evicts_only_the_preemptible(gcs_cluster, client):
    add(gcs_cluster, {"GPU": 1}, count=2)
    add(gcs_cluster, {"CPU": 4})
    firm = client.placement_group(GPU)
    victim = client.placement_group(**GPU_OR_CPU, preemptible=True)
    kept, taken = created(firm), created(victim)

    assert created(client.placement_group(GPU, priority=1)) == taken
    created(victim, 1)
    assert client.placement_group(GPU, priority=2).table().state == Table.PENDING
    assert (created(firm), firm.table().epoch) == (kept, 1)


def test_a_pause_outlasts_a_restart_and_a_resume_starts_from_the_primary(gcs_cluster, client):
    add(gcs_cluster, {"CPU": 4})
    group = client.placement_group(**GPU_OR_CPU)
    created(group, 1)
    group.pause()
    eventually(lambda: group.table().state == Table.PAUSED)
    add(gcs_cluster, {"GPU": 1})

    restart(gcs_cluster)
    assert (group.table().state, client.pending_resource_requests()) == (Table.PAUSED, [])
    assert client.nodes()[0].resources_available == {"CPU": 4}
    group.resume()
    created(group, 0)


def test_a_drain_moves_bundles_away_until_it_is_undone(gcs_cluster, client):
    add(gcs_cluster, {"CPU": 4}, count=3)
    group = client.placement_group(CPU * 2)
    staying, leaving = created(group)

    client.drain_node(leaving)
    eventually(lambda: leaving not in created(group))
    assert (created(group)[0], group.table().grants[0].epoch) == (staying, 1)

    restart(gcs_cluster)
    waiting = client.placement_group(CPU)
    assert waiting.table().state == Table.PENDING
    client.undrain_node(leaving)
    assert created(waiting) == [leaving]


def test_an_overdue_repair_takes_the_survivors_of_a_lower_ranked_one(gcs_cluster, client):
    nodes = {node.id: node for node in add(gcs_cluster, {"CPU": 4}, count=4)}
    higher, lower = (client.placement_group(CPU * 2, repair_timeout=0.5) for _ in range(2))
    (a, b), (c, d) = created(higher), created(lower)

    nodes[b].kill()
    nodes[d].kill()
    assert created(higher) == [a, c]
    assert (lower.table().state, lower.table().bundles) == (Table.RESCHEDULING, [])


def test_a_large_group_gets_through_a_stream_of_small_ones():
    with LocalCluster(starvation_after=0.2) as cluster:
        client = cluster.client()
        add(cluster, {"CPU": 4})
        stream = [client.placement_group([{"CPU": 1}])]
        large = client.placement_group(CPU)

        def is_placed_as_the_stream_goes_on():
            stream.append(client.placement_group([{"CPU": 1}]))
            client.remove_placement_group(stream.pop(0))
            return large.table().state == Table.CREATED

        eventually(is_placed_as_the_stream_goes_on)


@pytest.mark.parametrize("racks", [(1, 2), (1, 1)])
def test_one_rack_otherwise_one_zone(gcs_cluster, client, racks):
    add(gcs_cluster, {"CPU": 4}, zone="west", rack="w0")
    east = [add(gcs_cluster, {"CPU": 4}, n, zone="east", rack=f"e{i}") for i, n in enumerate(racks)]
    group = client.placement_group(
        CPU * 2,
        topology_strategy={"rack": "STRICT_PACK"},
        fallback_options=[{"topology_strategy": {"zone": "STRICT_PACK"}}],
    )
    option, nodes = (0, east[1]) if racks[1] == 2 else (1, east[0] + east[1])
    assert set(created(group, option)) == {node.id for node in nodes}


def test_a_repair_stays_in_its_rack(gcs_cluster, client):
    survivor, doomed = add(gcs_cluster, {"CPU": 4}, count=2, rack="a")
    group = client.placement_group(CPU * 2, topology_strategy={"rack": "STRICT_PACK"})
    created(group)
    add(gcs_cluster, {"CPU": 4}, rack="b")

    doomed.kill()
    (request,) = eventually(lambda: [r for r in client.pending_resource_requests() if r.infeasible])
    assert [(c.label, c.use) for c in request.missing.constraints if c.use] == [("rack", ["a"])]
    (replacement,) = add(gcs_cluster, {"CPU": 4}, rack="a")
    assert set(created(group)) == {survivor.id, replacement.id}


SAVES_WHEN_TOLD = """
[ -e saved ] && exit 0
trap 'touch told; until [ -e go ]; do sleep 0.05; done; touch saved; exit 0' TERM
touch started
while true; do sleep 0.05; done
"""


def test_a_move_waits_for_work_to_save_and_keeps_its_claim_through_a_restart(
    gcs_cluster, client, tmp_path
):
    gcs_cluster.add_node({"CPU": 4})
    group = client.placement_group(**GPU_OR_CPU, upgrade=True, grace_period=3600)
    pool = ThreadPoolExecutor()
    run = pool.submit(group.run, ["sh", "-c", SAVES_WHEN_TOLD], cwd=tmp_path)
    pool.shutdown(wait=False)
    eventually((tmp_path / "started").exists)

    better = gcs_cluster.add_node({"GPU": 1})
    eventually((tmp_path / "told").exists)
    restart(gcs_cluster)
    rival = client.placement_group(GPU, priority=1)
    assert (group.table().active_option_index, group.table().notice.reason) == (1, Notice.UPGRADE)

    (tmp_path / "go").touch()
    assert created(group, 0) == [better.id]
    assert (run.result(60), rival.table().state) == ([0], Table.PENDING)
