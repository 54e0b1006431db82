"""The data of the screens: what is searched, in which order, and how much is sent."""

import pytest

from gcs.dashboard.jobs import log_lines
from gcs.testing import LocalCluster
from gcs_client import NotFound
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_protos.v1.run_service_pb2 import RunLogEntry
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


def test_every_model_is_counted_and_can_be_plotted(gcs_cluster):
    models = [f"M{number}" for number in range(8)]
    for model in models:
        gcs_cluster.add_node({"GPU": 1}, {ACCELERATOR_TYPE: model}, simulated=True)
    gcs_cluster.client().set_quota("nlp", guarantee={"GPU:Retired": 1, "TPU": 1})
    see = Visitor(link_to(gcs_cluster)).see
    assert [entry["model"] for entry in see("nodes")["models"]] == models
    gpus = [f"GPU:{model}" for model in (*models, "Retired")]
    assert see("teams")["keys"] == ["GPU", *gpus, "CPU", "TPU", "memory"]


def test_a_job_whose_record_has_gone_still_has_its_events():
    with LocalCluster(job_retention=0) as cluster:
        client = cluster.client()
        job = client.submit(["true"], name="brief")
        job.cancel()
        eventually(lambda: isinstance(client.api.get_job(job.id).exception(), NotFound))
        data = Visitor(link_to(cluster)).see(f"job?id={job.id}")
    assert data["gone"] and "JOB_CANCELLED" in [event["kind"] for event in data["events"]]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"\x1b]0;a title\x07\x1b[1mbold\x1b(B\x1b[m", "bold"),
        (b"\x1b]8;;file:///a\x1b\\a link\x1b]8;;\x1b\\", "a link"),
        (b"working |\b/\b-\bdone", "working done"),
        (b"9/9\b\b\b\b\b", "9/9"),
        (b"\xff\ttab", "\ufffd\ttab"),
    ],
)
def test_output_is_shown_as_a_terminal_would_leave_it(written, shown):
    (line,) = log_lines([RunLogEntry(output={"lines": written + b"\n"})])
    assert line["text"] == shown


@pytest.mark.parametrize(
    ("view", "status"),
    [
        ("groups?page=0", 400),
        ("groups?page=x", 400),
        ("group?id=" + "x" * 300, 400),
        ("group?id=%FF", 404),
        ("group", 404),
        ("node?id=x", 404),
        ("node?id=simulated", 404),
        ("group?id=job-*", 404),
        ("job?id=x", 404),
        ("job?id=Deep", 404),
        ("teams?period=year", 400),
        ("nowhere", 404),
    ],
)
def test_a_bad_address_is_named_as_such(visitor, view, status):
    visitor.see("overview")
    assert visitor.ask(view).status == status
