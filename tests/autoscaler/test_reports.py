"""What autoscalers' reports do to the scheduler."""

import pytest

from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_common.model.labels import POOL
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from tests.core.world import World, cpu, gpu, option


@pytest.fixture
def world():
    return World()


def report(world, *remarks, name="a", run_id="", ttl=60):
    """A remark is a group, an option's index, a status and a detail."""
    options = [
        {"placement_group_ids": [group.id], "option_index": index, "status": status, "detail": why}
        for group, index, status, why in remarks
    ]
    sent = AutoscalerReport(name=name, run_id=run_id, options=options)
    world.do(world.scheduler.reports.take, sent, ttl)


def allowed(world):
    return list(world.demand()[0].allowed_options)


def test_an_unobtainable_option_ends_patience_for_the_next_only(world):
    group = world.create(gpu(8), gpu(4), cpu(1), fallback_after=3600)
    world.add_node("n", CPU=1)
    report(world, (group, 0, "UNOBTAINABLE", "h100 is out of stock"))
    assert allowed(world) == [0, 1]
    assert group.explain().options[0].notes == [
        "The autoscaler 'a' cannot get it: h100 is out of stock."
    ]
    report(world, (group, 0, "UNOBTAINABLE", ""), (group, 1, "UNOBTAINABLE", ""))
    assert group.option == 2


@pytest.mark.parametrize("status", ["LAUNCHING", "BLOCKED"])
def test_other_reports_leave_patience_alone(world, status):
    group = world.create(gpu(8), cpu(1), fallback_after=3600)
    report(world, (group, 0, status, "2 x h100"))
    assert allowed(world) == [0]
    assert "2 x h100" in group.explain().options[0].notes[0]


def test_patience_lasts_while_another_autoscaler_may_get_the_option(world):
    group = world.create(gpu(8), cpu(1), fallback_after=3600)
    report(world, name="gpus", ttl=10)
    report(world, (group, 0, "UNOBTAINABLE", ""), name="cpus")
    assert allowed(world) == [0]
    world.wait(10)
    assert allowed(world) == [0, 1]


def test_a_report_lapses_unless_it_is_repeated(world):
    group = world.create(gpu(8), cpu(1), fallback_after=3600)
    for _ in range(3):
        report(world, (group, 0, "UNOBTAINABLE", ""))
        world.wait(59)
        assert allowed(world) == [0, 1]
    world.wait(1)
    assert allowed(world) == [0]
    assert not group.explain().options[0].notes
    assert not world.scheduler.reports.statuses()


@pytest.fixture
def stricken(world):
    """A group that has lost one of two bundles, beside a node for its fallback."""
    world.add_nodes("ab", GPU=1)
    world.add_node("c", CPU=1)
    group = world.create(option(gpu(1, 1)), cpu(1))
    world.kill("b")
    return group


def test_replacing_defers_an_overdue_repair_by_ten_minutes_at_most(world, stricken):
    for _ in range(13):
        report(world, (stricken, 0, "REPLACING", ""))
        world.wait(50)
        assert (stricken.state, world.demand()[0].may_move) == ("RESCHEDULING", False)
    world.wait(10)
    assert (stricken.state, stricken.option) == ("CREATED", 1)


def test_the_deferral_ends_with_the_report(world, stricken):
    report(world, (stricken, 0, "REPLACING", ""), ttl=100)
    world.wait(99)
    assert stricken.option == 0
    world.wait(1)
    assert stricken.option == 1


def test_demand_says_what_a_group_holds(world, stricken):
    (request,) = world.demand()
    assert request.HasField("active_option_index")
    assert [(held.node_id, held.devices) for held in request.held] == [("a", [0])]


def test_a_new_run_takes_over_the_name(world):
    report(world, run_id="first")
    report(world, run_id="second")
    with pytest.raises(FailedPrecondition, match="taken over"):
        report(world, run_id="first")
    assert [status.report.run_id for status in world.scheduler.reports.statuses()] == ["second"]


def test_autoscalers_are_limited(world):
    for number in range(16):
        report(world, name=f"a{number}")
    with pytest.raises(InvalidArgument, match="17 autoscalers"):
        report(world)


def on(*places):
    """Intended bundles, each a node's id and then its devices."""
    return [{"node_id": node_id, "devices": devices} for node_id, *devices in places]


@pytest.mark.parametrize(
    ("intended", "followed"),
    [
        (on(("c", 1), ("b", 0)), True),
        (on(("c", 1)), False),
        (on(("c", 1), ("gone", 0)), False),
        (on(("c", 1), ("c", 0)), False),
        (on(("c", 1), ("far", 0)), False),
        (on(("c", 1), ("bare", 0)), False),
        (on(("c", 1), ("pooled", 0)), False),
        (on(("c", 1), ("slow", 0)), False),
        (on(("c", 1), ("weak", 0)), False),
        (on(("c", 2), ("b", 0)), False),
        (on(("c",), ("b", 0)), False),
        (on(("c", 0, 1), ("b", 0)), False),
    ],
)
def test_an_intended_placement_is_followed_only_if_it_keeps_every_rule(world, intended, followed):
    shape = option(
        [{"GPU": 1, "CPU": 2}] * 2, "STRICT_SPREAD", {"slow": "!yes"}, {"zone": "STRICT_PACK"}
    )
    group = world.create(shape)
    remark = {"placement_group_ids": [group.id], "status": "LAUNCHING", "intended": intended}
    world.do(world.scheduler.reports.take, AutoscalerReport(name="a", options=[remark]), 60)
    world.autostep = False
    world.add_nodes("abc", {"zone": "x"}, GPU=2, CPU=4)
    world.add_node("far", {"zone": "y"}, GPU=2, CPU=4)
    world.add_node("bare", GPU=2, CPU=4)
    world.add_node("pooled", {"zone": "x", POOL: "p"}, GPU=2, CPU=4)
    world.add_node("slow", {"zone": "x", "slow": "yes"}, GPU=2, CPU=4)
    world.add_node("weak", {"zone": "x"}, GPU=2, CPU=1)
    world.settle()
    assert (group.state, group.nodes) == ("CREATED", ["c", "b"] if followed else ["a", "b"])
