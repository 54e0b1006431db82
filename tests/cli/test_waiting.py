"""What the commands show of reservations and time limits."""

import re
import time

import pytest

from gcs.listing.groups import stalled
from gcs_client import GangResourceRequest
from tests.waiting import eventually

EAGER = {"starvation_after": 0}


@pytest.mark.parametrize("gcs_cluster", [EAGER], indirect=True)
def test_a_reservation_shows_to_those_who_may_see_its_group(gcs, gcs_cluster):
    node, client = gcs_cluster.add_node({"GPU": 8}, simulated=True), gcs_cluster.client()
    gcs("create", "--name=small", "-b", "GPU=2", "--time-limit=2h", "--wait")
    big = client.placement_group([{"GPU": 8}], name="big", priority=1, time_limit=90)
    eventually(lambda: client.nodes()[0].reservation_count)

    status = gcs("status")
    assert re.search(r"ALIVE +2/8 +GPU=6 for big\n", status)
    assert re.search(r"big +NEW +1 +\w+ +1 node +0: 1xGPU=8", status)
    assert "waits for capacity, with a reservation on 1 node" in status
    assert "never end" not in status
    assert re.search(r"Reserved +GPU=6 for big\n", gcs("nodes", node.id))
    stranger = {"GCS_TOKEN": client.create_token("ann", "user", namespace="other")}
    assert "GPU=6 for 1 group" in gcs("nodes", env=stranger)

    assert re.search(r"time limit 2h\nTime left +(2h|1h5\dm), until ", gcs("describe", "small"))
    described = gcs("describe", "big")
    assert "1m30s, which runs only while it holds bundles" in described
    assert f"Place in the queue: 1.\n  Reserved nodes: {node.id[:8]}.\n" in described
    assert "In its way is small.\n  Unless others are placed there first, it starts" in described
    told = gcs.json("explain", big.id)
    assert (told["in_the_way"], told["reserved_node_ids"]) == (["small"], [node.id])
    assert told["place_in_queue"] == 1 and 0 < told["latest_start_in"] <= 7200
    assert "Place in the queue: 2, behind big." in gcs("plan", "-b", "GPU=1")


@pytest.mark.parametrize("gcs_cluster", [EAGER | {"hold_timeout": 0.1}], indirect=True)
def test_a_group_whose_reservation_has_lapsed_is_flagged(gcs, gcs_cluster):
    gcs_cluster.add_node({"GPU": 8}, simulated=True)
    client = gcs_cluster.client()
    assert client.placement_group([{"GPU": 2}]).wait()
    client.placement_groups([{"bundles": [{"GPU": 9}], "priority": 2}] * 10)
    big = client.placement_group([{"GPU": 8}], name="big", priority=1)
    eventually(lambda: big.table().lapsed_reservations)

    assert "Behind work that may never end: big (stuck: " in gcs("status")
    assert re.search(r"big .* stuck: \d+ reservations? lapsed +0: 1xGPU=8", gcs("demand"))
    assert str(big.history()[1]).startswith("its reservation lapsed: nothing in its way left")


def test_a_label_whose_nodes_have_died_is_not_taken_for_a_typo(gcs, gcs_cluster):
    big = gcs_cluster.add_node({"GPU": 4}, {"gpu": "H100"})
    gcs_cluster.add_node({"GPU": 4}, {"gpu": "A100"}, simulated=True)
    request = "--bundle=GPU=4", "--selector=gpu=H100"
    gcs("create", "--name=train", *request, "--wait")
    big.kill()
    eventually(lambda: "No node matches gpu=H100" in gcs("explain", "train"))

    assert "did you mean" not in gcs("explain", "train")
    assert "did you mean 'A100'?" in gcs("plan", *request)


def test_a_reservation_is_flagged_after_hours_without_progress():
    def after(hours):
        since = time.time() - hours * 3600
        return stalled(GangResourceRequest(reservation={"progress_time": since}))

    assert (after(3), after(30)) == ("", "no progress for 1d6h")
    assert stalled(GangResourceRequest()) == ""
