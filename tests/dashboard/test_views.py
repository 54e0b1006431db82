"""The data of the screens: what is searched, in which order, and how much is sent."""

import pytest

from gcs.testing import LocalCluster
from tests.dashboard.browser import link_to
from tests.dashboard.visitor import Visitor
from tests.waiting import eventually


@pytest.fixture(scope="module")
def visitor():
    with LocalCluster() as cluster:
        cluster.add_node({"CPU": 100, "GPU": 2}, simulated=True)
        client = cluster.client()
        client.placement_groups(
            [{"name": f"job-{i}", "bundles": [{"GPU": 4}], "priority": i % 2} for i in range(2500)]
        )
        options = [{"bundles": [{"CPU": 200}]}] * 8 + [{"bundles": [{"CPU": 1}] * 30}]
        assert client.placement_group([{"CPU": 200}], name="Deep", fallback_options=options).wait()
        yield Visitor(link_to(cluster))


def test_groups_are_counted_searched_and_paged(visitor):
    data = visitor.see("groups?standing=waiting&q=JOB-24&page=99")
    assert data["groupCounts"] == {"waiting": 2500, "fallback": 1}
    assert data["counts"] == {"waiting": 111}
    assert data["place"] == {"page": 5, "pages": 5, "start": 100, "total": 111}
    assert data["groups"][-1]["name"] == "job-24"


def test_demand_is_in_the_order_of_the_queue(visitor):
    names = [group["name"] for group in visitor.see("demand?page=2")["groups"]]
    assert names == [f"job-{i}" for i in range(51, 101, 2)]


def test_demand_has_the_placed_groups_that_wait_to_move(gcs_cluster):
    client = gcs_cluster.client()
    gcs_cluster.add_node({"CPU": 2}, simulated=True)
    drained = gcs_cluster.add_node({"rare": 1}, simulated=True)
    ladder = {"bundles": [{"GPU": 1}], "fallback_options": [{"bundles": [{"CPU": 1}]}]}
    assert client.placement_group(**ladder, name="content").wait()
    assert client.placement_group(**ladder, name="rising", upgrade=True).wait()
    assert client.placement_group([{"rare": 1}], name="leaving").wait()
    client.placement_group([{"GPU": 1}], name="new")
    client.drain_node(drained.id, 3600)
    visitor = Visitor(link_to(gcs_cluster))
    eventually(
        lambda: (
            [
                (group["name"], not group["waitingSince"])
                for group in visitor.see("demand")["groups"]
            ]
            == [("leaving", True), ("new", False), ("rising", True)]
        )
    )


def test_demand_has_a_team_that_is_owed_before_any_priority_of_another(gcs_cluster):
    gcs_cluster.add_node({"GPU": 1}, simulated=True)
    gcs_cluster.client().set_quota("owed", guarantee={"GPU": 1})
    gcs_cluster.client().placement_group([{"GPU": 1}], priority=9)
    gcs_cluster.client(namespace="owed").placement_group([{"GPU": 1, "CPU": 1}])
    visitor = Visitor(link_to(gcs_cluster))

    def seen():
        return [
            (g["namespace"], g["options"][0]["verdict"]) for g in visitor.see("demand")["groups"]
        ]

    eventually(lambda: seen() == [("owed", "INFEASIBLE"), ("default", "OVER_QUOTA")])


def test_a_long_ladder_keeps_its_active_option_in_a_list_and_all_on_its_own_page(visitor):
    (group,) = visitor.see("groups?q=deep")["groups"]
    assert [option["index"] for option in group["options"]] == [0, 1, 2, 3, 9]
    whole = visitor.see(f"group?id={group['id']}&page=2")
    assert [o["verdict"] for o in whole["group"]["options"]] == ["INFEASIBLE"] * 9 + ["ACTIVE"]
    assert [bundle["index"] for bundle in whole["bundles"]] == [25, 26, 27, 28, 29]
    node = visitor.see(f"node?id={whole['bundles'][0]['node']['id']}")
    assert node["node"]["resources"] == {"CPU": [30, 100], "GPU": [0, 2]}
    assert node["place"]["total"] == 30


@pytest.mark.parametrize(
    ("view", "status"),
    [
        ("groups?page=0", 400),
        ("groups?page=x", 400),
        ("group?id=" + "x" * 300, 400),
        ("group?id=%FF", 404),
        ("group", 404),
        ("node?id=x", 404),
        ("job?id=x", 404),
        ("teams?period=year", 400),
        ("nowhere", 404),
    ],
)
def test_a_bad_address_is_named_as_such(visitor, view, status):
    visitor.see("overview")
    assert visitor.ask(view).status == status
