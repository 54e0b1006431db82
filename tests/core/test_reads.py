"""Demand, explain and plan."""

from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.explanation_pb2 import OptionExplanation
from tests.core.world import cpu, gpu, option


def verdicts(explanation):
    return [OptionExplanation.Verdict.Name(option.verdict) for option in explanation.options]


def test_demand_lists_every_option_of_every_waiting_group_in_rank_order(world):
    world.add_node("a", CPU=1)
    world.create(cpu(1))
    patient = world.create(gpu(8), cpu(1), fallback_after=30, name="patient")
    world.wait(10)
    urgent = world.create(gpu(1), priority=3)

    first, second = world.demand()
    assert (first.placement_group_id, first.priority, first.infeasible) == (urgent.id, 3, True)
    assert (second.name, second.kind, second.waiting_seconds) == ("patient", second.NEW, 10)
    assert (second.options, second.allowed_options) == (patient.scheduling_strategy, [0])
    world.wait(20)
    assert (world.demand()[1].allowed_options, world.demand()[1].waiting_seconds) == ([0, 1], 30)


def test_the_demand_of_a_repair_is_the_lost_bundle(world):
    world.add_nodes("abcdefgh", CPU=1)
    group = world.create(gpu(1), option(cpu(1) * 8, "STRICT_SPREAD"))
    lost = group.nodes[3]
    world.kill(lost)

    (request,) = world.demand()
    assert (request.kind, request.allowed_options) == (request.REPAIR, [1])
    assert (len(request.missing.option.bundles), request.missing.bundle_indexes) == (1, [3])
    assert set(request.missing.constraints[0].avoid) == set("abcdefgh") - {lost}
    assert len(request.options) == 2
    world.wait(60)
    assert world.demand()[0].allowed_options == [0, 1]


def test_upgrades_and_drains_are_demand(world):
    world.add_nodes("ab", CPU=1)
    world.create(gpu(2), gpu(1), cpu(1, 1), upgrade=True)
    assert [(r.kind, r.allowed_options) for r in world.demand()] == [
        (GangResourceRequest.UPGRADE, [0, 1])
    ]
    world.drain("a")
    (request,) = world.demand()
    assert (request.kind, len(request.missing.bundle_indexes)) == (request.REPAIR, 1)


def test_explain_gives_each_option_its_verdict_and_names_who_is_ahead(world):
    world.add_node("a", GPU=8, CPU=1)
    world.create(gpu(2))
    world.create(gpu(8), name="first")
    world.create(gpu(8), name="secret", namespace="other")
    group = world.create(gpu(8), gpu(16), cpu(1), fallback_after=30)

    explanation = group.explain()
    assert verdicts(explanation) == ["FITS_LATER", "INFEASIBLE", "FITS_NOW"]
    assert [option.allowed_in for option in explanation.options] == [0, 30, 30]
    assert sum(explanation.options[0].rejected_nodes.values()) == 1
    assert "6" in explanation.options[0].nearest_miss
    assert (explanation.ahead_count, explanation.ahead) == (2, ["first"])
    assert "holds out" in explanation.summary


def test_explain_keeps_why_an_option_was_passed_over(world):
    world.add_node("a", GPU=8, CPU=1)
    other = world.create(gpu(2))
    group = world.create(gpu(8), cpu(1))
    world.remove(other)
    world.restart()
    explanation = group.explain()
    assert verdicts(explanation) == ["FITS_NOW", "ACTIVE"]
    assert "6" in explanation.options[0].passed_over


def test_explain_follows_a_group_through_its_life(world):
    world.add_nodes("ab", CPU=1)
    group = world.create(option(cpu(1, 1), name="pair"), working=True)
    assert group.explain().summary == "It holds option 0 (pair)."
    world.kill("b")
    assert group.explain().summary == (
        "It has lost 1 of the 2 bundles of option 0 (pair), and may move to any option in 60 s."
    )
    world.pause(group)
    assert "Its work has 30 s to stop, because it is being paused." in group.explain().summary
    world.finish_work(group)
    assert group.explain().summary.startswith("It is paused")


def test_plan_says_what_creating_would_do_and_changes_nothing(world):
    world.add_node("a", CPU=4)
    world.create(cpu(3), name="batch", preemptible=True)
    assert world.plan(cpu(4), cpu(1)).summary == "It would take option 1 now."
    assert world.plan(cpu(4)).summary == "It would wait: no option fits until capacity is freed."
    assert world.plan(cpu(4), priority=1).summary == "It would take option 0 by evicting batch."
    assert verdicts(world.plan(gpu(1), cpu(4), cpu(1))) == ["INFEASIBLE", "FITS_LATER", "FITS_NOW"]
    assert not any(world.step())
