"""Quotas, borrowing, reclaim and fair share."""

from functools import partial

import pytest

from gcs.core.policy.allowance import Allowance
from gcs.core.queue import reserver
from gcs.core.state import transitions
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.quantities import UNIT
from gcs_protos.v1.explanation_pb2 import OptionExplanation
from tests.core.world import at, cpu, gpu, option

HOUR, WEEK = 3600, 7 * 86400


def on(model, bundles, **fields):
    return option(bundles, on={ACCELERATOR_TYPE: model}, **fields)


def add_gpus(world, **counts):
    """Nodes of 8 GPUs, named after their model."""
    for model, count in counts.items():
        ids = [f"{model}-{number}" for number in range(count)]
        world.add_nodes(ids, {ACCELERATOR_TYPE: model}, GPU=8, CPU=8)


def models(group):
    return sorted(node_id.partition("-")[0] for node_id in group.nodes)


def placed(groups):
    return sum(group.state == "CREATED" for group in groups)


def teams(world):
    return {status.namespace: status for status in world.scheduler.teams()}


def test_a_team_that_is_out_of_one_model_takes_its_fallback(world):
    add_gpus(world, H100=2, A100=1)
    world.set_quota("a", limit={"GPU:H100": 8})
    options = on("H100", gpu(8)), on("A100", gpu(8))
    first, second = (world.create(*options, namespace="a", upgrade=True) for _ in range(2))
    assert (first.option, second.option) == (0, 1)
    assert "8 of its limit of 8 in use" in second.passed_over[0]
    assert teams(world)["a"].held == {"GPU": 16, "GPU:H100": 8, "GPU:A100": 8}
    world.remove(first)
    assert second.option == 0


def test_an_option_for_any_model_is_spread_over_what_the_team_can_afford(world):
    add_gpus(world, H100=3, A100=3)
    world.set_quota("a", limit={"GPU:H100": 8, "GPU:A100": 16})
    too_large, group = (world.create(gpu(8) * size, namespace="a") for size in (4, 3))
    assert (too_large.state, models(group)) == ("PENDING", ["A100", "A100", "H100"])
    assert too_large.explain().options[0].verdict != OptionExplanation.INFEASIBLE


def test_freed_quota_wakes_only_its_team_and_a_blocked_group_delays_no_other(world):
    add_gpus(world, H100=3)
    world.set_quota("a", limit={"GPU": 8})
    holder, blocked = (world.create(gpu(8), namespace="a") for _ in range(2))
    world.wait(HOUR)
    assert (blocked.state, world.create(gpu(8), namespace="b").state) == ("PENDING", "CREATED")
    world.pause(holder)
    assert blocked.state == "CREATED"
    world.resume(holder)
    assert holder.state == "PENDING"


def test_one_owner_at_its_limit_does_not_hold_up_a_teammate(world):
    add_gpus(world, H100=1)
    world.set_quota("a", owner_limit={"GPU": 2})
    ann = [world.create(gpu(2), namespace="a", owner="ann") for _ in range(2)]
    bob = world.create(gpu(2), namespace="a", owner="bob")
    assert [group.state for group in (*ann, bob)] == ["CREATED", "PENDING", "CREATED"]
    assert "its owner, ann," in ann[1].explain().options[0].notes[0]
    world.remove(ann[0])
    assert ann[1].state == "CREATED"


def test_only_preemptible_groups_use_what_is_guaranteed_to_another_team(world):
    add_gpus(world, H100=2, A100=1)
    world.set_quota("a", guarantee={"GPU:H100": 16})
    assert models(world.create(gpu(8), namespace="b")) == ["A100"]
    firm = world.create(gpu(8), namespace="b")
    (told,) = firm.explain().options
    assert told.verdict == OptionExplanation.OVER_QUOTA
    assert told.notes[-1] == "It would run now if it were preemptible."
    assert models(world.create(gpu(8), namespace="b", preemptible=True)) == ["H100"]
    world.remove_quota("a")
    assert firm.state == "CREATED"


def test_a_guarantee_of_any_model_and_one_of_a_model_leave_each_other_room(world):
    add_gpus(world, H100=2, A100=1)
    world.set_quota("a", guarantee={"GPU:H100": 8})
    world.set_quota("b", guarantee={"GPU": 8})
    others = [world.create(gpu(8), namespace="c") for _ in range(2)]
    assert placed(others) == 1
    assert (
        placed(
            [world.create(gpu(8), namespace="b"), world.create(on("H100", gpu(8)), namespace="a")]
        )
        == 2
    )


def test_guarantees_shrink_in_proportion_and_grow_back_with_the_nodes(world):
    add_gpus(world, H100=1)
    world.set_quota("a", guarantee={"GPU:H100": 12})
    world.set_quota("b", guarantee={"GPU:H100": 4})
    assert [t.effective_guarantee["GPU:H100"] for t in teams(world).values()] == [6, 2]
    group = world.create(gpu(8), namespace="a")
    assert group.state == "PENDING"
    world.add_node("H100-1", {ACCELERATOR_TYPE: "H100"}, GPU=8)
    assert group.state == "CREATED"


def test_a_team_reclaims_its_guarantee_whatever_the_priorities(world):
    add_gpus(world, H100=1, A100=1)
    world.set_quota("a", guarantee={"GPU:H100": 8})
    options = on("H100", gpu(8)), on("A100", gpu(8))
    borrower = world.create(*options, namespace="b", preemptible=True, priority=2_000_000_000)
    owed = world.create(on("H100", gpu(8)), namespace="a", priority=-5)
    assert (owed.state, borrower.option) == ("CREATED", 1)
    assert borrower.history[1].cause == "evicted by the team a, which reclaimed its guarantee"


def test_priority_evicts_nobody_of_another_team(world):
    add_gpus(world, H100=1)
    world.set_quota("c", weight=2)
    low = world.create(gpu(8), namespace="a", preemptible=True)
    assert (world.create(gpu(8), namespace="b", priority=9).state, low.epoch) == ("PENDING", 1)
    assert (world.create(gpu(8), namespace="a", priority=1).state, low.nodes) == ("CREATED", [])


def test_a_free_fallback_comes_before_a_reclaim(world):
    add_gpus(world, H100=1, A100=1)
    world.set_quota("a", guarantee={"GPU:H100": 8})
    borrower = world.create(on("H100", gpu(8)), namespace="b", preemptible=True)
    owed = world.create(on("H100", gpu(8)), on("A100", gpu(8)), namespace="a")
    assert (owed.option, borrower.epoch) == (1, 1)


def test_nothing_is_reclaimed_beyond_the_guarantee(world):
    add_gpus(world, H100=1)
    world.set_quota("a", guarantee={"GPU": 3})
    borrowers = [world.create(gpu(1), namespace="b", preemptible=True) for _ in range(8)]
    owed = [world.create(gpu(1), namespace="a", preemptible=True) for _ in range(5)]
    assert (placed(borrowers), placed(owed)) == (5, 3)


def test_the_victims_team_keeps_its_own_guarantee(world):
    add_gpus(world, H100=2)
    world.set_quota("a", guarantee={"GPU": 8})
    world.set_quota("b", guarantee={"GPU": 6})
    small = [world.create(gpu(1), namespace="b", preemptible=True) for _ in range(8)]
    large = world.create(gpu(8), namespace="c", preemptible=True)
    assert world.create(gpu(4), namespace="a").state == "CREATED"
    assert (placed(small), large.nodes) == (8, [])


def test_a_group_that_straddles_its_guarantee_is_a_borrower(world):
    add_gpus(world, H100=2)
    for team in "ab":
        world.set_quota(team, guarantee={"GPU": 8})
    straddler = world.create(gpu(8, 4), namespace="b", preemptible=True)
    assert world.create(gpu(8), namespace="a").state == "CREATED"
    world.wait(WEEK)
    assert (straddler.state, straddler.epoch) == ("RESCHEDULING", 2)


def test_within_a_victims_team_the_lowest_priority_goes(world):
    add_gpus(world, H100=1)
    world.set_quota("a", guarantee={"GPU": 4})
    low, high = (world.create(gpu(4), namespace="b", preemptible=True, priority=p) for p in (1, 2))
    world.create(gpu(1), namespace="a")
    assert (low.nodes, high.epoch) == ([], 1)


def test_a_team_that_starts_to_borrow_exposes_its_groups_elsewhere(world):
    add_gpus(world, H100=1)
    world.add_nodes("xy", GPU=4)
    for team in "ab":
        world.set_quota(team, guarantee={"GPU": 8})
    large = world.create(gpu(8), namespace="b", preemptible=True)
    owed = world.create(gpu(8), namespace="a")
    assert owed.state == "PENDING"
    world.create(gpu(4), namespace="b", preemptible=True)
    assert (owed.state, large.nodes) == ("CREATED", [])


def test_a_higher_priority_evicts_a_teammate_for_its_quota_though_nodes_are_free(world):
    add_gpus(world, H100=3)
    world.set_quota("a", limit={"GPU": 8})
    low = [world.create(gpu(4), namespace="a", preemptible=True, working=True) for _ in range(2)]
    urgent = world.create(gpu(4), namespace="a", priority=1)
    assert (urgent.state, [group.reason for group in low]) == ("PENDING", [None, "EVICTION"])
    world.finish_work(low[1])
    assert (urgent.state, placed(low)) == ("CREATED", 1)


def test_a_team_evicts_its_own_low_work_in_order_to_reclaim_the_rest(world):
    add_gpus(world, H100=2)
    world.set_quota("a", guarantee={"GPU": 16})
    own, other = (world.create(gpu(8), namespace=team, preemptible=True) for team in "ab")
    assert world.create(gpu(8, 8), namespace="a", priority=1).state == "CREATED"
    assert placed([own, other]) == 0


def is_at_rest(world, groups):
    epochs = [group.epoch for group in groups]
    world.wait(HOUR)
    return epochs == [group.epoch for group in groups]


def two_teams_that_want_one_node(world):
    """Their guarantees are of any GPUs, and the A100s would meet them."""
    add_gpus(world, H100=1, A100=2)
    for team in "ab":
        world.set_quota(team, guarantee={"GPU": 8})
    return partial(world.create, preemptible=True, working=True, grace_period=30)


def test_teams_do_not_take_turns_to_shed_low_work_and_reclaim_one_node(world):
    create = two_teams_that_want_one_node(world)
    low = [create(on("A100", gpu(8)), namespace=team) for team in "ab"]
    high = [create(on("H100", gpu(8)), namespace=team, priority=1) for team in "ab"]
    world.wait(HOUR)
    assert is_at_rest(world, low + high)
    assert (placed(low), placed(high)) == (2, 1)


def test_urgent_borrowers_do_not_keep_evicting_teammates_who_then_reclaim(world):
    create = two_teams_that_want_one_node(world)
    both = option(gpu(8, 1), on=[{ACCELERATOR_TYPE: model} for model in ("H100", "A100")])
    large = [create(both, namespace=team, priority=1) for team in "ab"]
    small = [create(on("H100", gpu(8)), namespace=team) for team in "ab"]
    world.wait(HOUR)
    assert is_at_rest(world, large + small)
    assert (placed(large), placed(small)) == (0, 1)


def test_a_group_that_loses_its_node_may_evict_the_same_teammate_again(world):
    add_gpus(world, H100=1)
    world.set_quota("a", guarantee={"GPU": 16})
    low = world.create(gpu(8), namespace="a", preemptible=True)
    high = world.create(gpu(8), namespace="a", priority=1)
    world.create(gpu(8), namespace="b", preemptible=True)
    world.set_quota("a", limit={"GPU": 8})
    add_gpus(world, A100=1)
    world.set_quota("a", guarantee={"GPU": 16})
    assert (models(high), models(low)) == (["H100"], ["A100"])
    world.kill("H100-0")
    assert (high.state, low.nodes) == ("CREATED", [])


def test_work_within_its_guarantee_goes_first_and_the_rest_by_recent_use_over_weight(world):
    add_gpus(world, H100=1)
    world.set_quota("heavy", weight=10)
    for team, hours in (("light", 1), ("heavy", 5), ("plain", 2), ("owed", 9)):
        group = world.create(gpu(8), namespace=team)
        world.wait(hours * HOUR)
        world.remove(group)
    holder = world.create(gpu(8), namespace="holder")
    world.set_quota("owed", guarantee={"GPU": 8})
    names = ("plain", "light", "heavy", "owed")
    waiting = {team: world.create(gpu(8), namespace=team, preemptible=True) for team in names}
    assert [request.namespace for request in world.demand()] == ["owed", "heavy", "light", "plain"]
    assert [waiting[team].explain().ahead_count for team in names] == [3, 2, 1, 0]
    for team in ("owed", "heavy", "light", "plain"):
        world.remove(holder)
        holder = waiting[team]
        assert holder.state == "CREATED"


def test_use_is_forgotten_with_a_half_life_of_a_week(world):
    add_gpus(world, H100=1)
    world.set_quota("a", weight=1)
    group = world.create(gpu(8), namespace="a")
    world.wait(WEEK)
    world.remove(group)
    assert teams(world)["a"].recent_share == pytest.approx(0.5)
    world.wait(WEEK)
    assert teams(world)["a"].recent_share == pytest.approx(0.25)


def test_use_within_a_guarantee_does_not_count_against_a_share_of_the_rest(world):
    add_gpus(world, H100=3)
    world.set_quota("large", guarantee={"GPU": 16})
    world.create(gpu(8, 8), namespace="large")
    small = world.create(gpu(1), namespace="small")
    world.wait(WEEK)
    world.remove(small)
    holder = world.create(gpu(8), namespace="holder")
    waiting = [world.create(gpu(8), namespace=team) for team in ("small", "large")]
    world.remove(holder)
    assert [group.state for group in waiting] == ["PENDING", "CREATED"]
    told = [h for step in world.decisions for h in step.holdings if h.owner is None]
    assert told[-1] == ("large", None, {"GPU": 16 * UNIT})


def test_teams_with_equal_pasts_take_turns(world):
    world.set_quota("a", weight=3)
    groups = {team: [world.create(gpu(1), namespace=team) for _ in range(8)] for team in "ab"}
    add_gpus(world, H100=1)
    assert (placed(groups["a"]), placed(groups["b"])) == (6, 2)


def test_lowering_a_quota_evicts_nobody_and_still_lets_a_group_leave_a_drained_node(world):
    add_gpus(world, H100=2)
    group = world.create(gpu(8), namespace="a", preemptible=True)
    world.set_quota("a", limit={"GPU": 1})
    world.wait(HOUR)
    assert group.epoch == 1
    world.drain(before := group.nodes[0])
    assert group.state == "CREATED" and group.nodes != [before]


def test_a_repair_obeys_the_quota(world):
    add_gpus(world, H100=3)
    group = world.create(gpu(8, 8), namespace="a")
    world.set_quota("a", limit={"GPU": 8})
    world.kill(group.nodes[0])
    world.wait(HOUR)
    assert group.state == "RESCHEDULING"
    world.set_quota("a", limit={"GPU": 16})
    assert group.state == "CREATED"


def test_a_planned_move_is_charged_before_it_happens(world):
    add_gpus(world, H100=2)
    world.set_quota("a", guarantee={"GPU": 8}, limit={"GPU": 8})
    world.create(gpu(8, 8), namespace="b", preemptible=True, working=True)
    first = world.create(gpu(8), namespace="a")
    add_gpus(world, A100=1)
    assert placed([first, world.create(gpu(8), namespace="a")]) == 1


def test_a_stream_of_teammates_cannot_keep_a_large_group_from_its_limit(world):
    add_gpus(world, H100=4)
    world.set_quota("a", limit={"GPU": 8})
    running = [world.create(gpu(2), namespace="a") for _ in range(4)]
    large = world.create(gpu(8), namespace="a")
    while large.state == "PENDING" and world.now < 12 * HOUR:
        running.append(world.create(gpu(2), namespace="a"))
        world.wait(HOUR)
        if world.now > 5 * HOUR:
            world.restart()
        world.remove(running.pop(0))
    assert large.state == "CREATED"


def test_a_reservation_holds_against_a_later_team_but_not_against_its_guarantee(world):
    add_gpus(world, H100=1)
    world.set_quota("b", guarantee={"GPU": 2})
    last = world.create(gpu(1), namespace="c")
    world.wait(HOUR)
    gang = world.create(gpu(8), namespace="a", preemptible=True)
    world.wait(5)
    assert world.create(gpu(1), namespace="c").state == "PENDING"
    borrower = world.create(gpu(2), namespace="c", preemptible=True)
    owed = world.create(gpu(2), namespace="b", preemptible=True)
    world.remove(last)
    world.wait(HOUR)
    assert (gang.state, borrower.epoch, owed.epoch) == ("PENDING", 1, 1)
    world.remove(owed)
    assert gang.state == "CREATED" and "had borrowed" in borrower.history[-1].cause


def reserved(*groups):
    return ["".join(bundle.node_id for bundle in group.reservation.bundles) for group in groups]


@pytest.mark.parametrize(("front", "expected"), [(1, "x"), (2, "y")])
def test_only_the_first_reservations_take_another_teams_node_before_it_is_ready(
    world, monkeypatch, front, expected
):
    world.add_nodes("xy", GPU=8)
    world.set_quota("a", limit={"GPU": 8})
    _, _, *on_y = [world.create(at(name, gpu(1)), namespace="c") for name in "xxyyy"]
    world.add_node("w", CPU=2)
    world.create(cpu(1), namespace="c")
    world.create(cpu(2), namespace="a")  # Takes the first place in the table.
    first = world.create(gpu(8), namespace="a")
    world.wait(10)
    second = world.create(gpu(8), namespace="b")
    world.wait(10)
    monkeypatch.setattr(reserver, "_FRONT", front)
    world.add_node("z", CPU=1)
    world.wait(10)
    world.remove(on_y.pop())
    world.remove(on_y.pop())
    assert reserved(first) == [expected]
    world.remove(on_y.pop())
    assert (first.nodes, second.state) == (["y"], "PENDING")


def test_another_teams_smaller_groups_cannot_keep_an_owed_gang_from_the_node_that_ends_first(world):
    world.add_nodes("xy", GPU=8)
    world.add_nodes("klmnopqr", GPU=2)
    world.set_quota("a", guarantee={"GPU": 8})
    world.create(at("x", gpu(5)), namespace="c")
    world.create(at("y", gpu(4)), namespace="c", time_limit=600)
    world.create(at("y", gpu(3)), namespace="c", time_limit=900)
    endless = world.create(at("y", gpu(1)), namespace="c")
    gang = world.create(gpu(8), namespace="a")
    world.wait(10)
    stream = [world.create(gpu(4), namespace="b", time_limit=HOUR) for _ in range(3)]
    world.wait(10)
    world.remove(endless)
    world.wait(900)
    assert (gang.nodes, placed(stream)) == (["y"], 0)


@pytest.fixture
def full_table(world, monkeypatch):
    """Team a has both places, for p and q. Nobody has reserved r."""
    monkeypatch.setattr(reserver, "_RESERVATIONS", 2)
    world.add_nodes("pqrs", GPU=4)
    world.set_quota("a", limit={"GPU": 99})
    for name in "pqr":
        world.create(at(name, gpu(1)), namespace="c")
    gangs = [world.create(at(name, gpu(4)), namespace="a") for name in "pq"]
    world.wait(10)
    return gangs


def test_a_higher_priority_gets_a_teammates_place_in_a_full_table(world, full_table):
    urgent = world.create(at("r", gpu(4)), namespace="a", priority=9)
    world.wait(10)
    assert reserved(urgent, *full_table) == ["r", "p", ""]


def test_a_team_that_comes_to_go_first_gets_a_place_in_a_full_table(world, full_table):
    past = world.create(at("s", gpu(2)), namespace="b")
    world.wait(600)
    gang = world.create(at("r", gpu(4)), namespace="b")
    world.remove(past)
    world.create(at("s", gpu(4)), namespace="a")
    world.wait(10)
    assert reserved(gang) == [""]
    world.wait(HOUR)
    assert reserved(gang, *full_table) == ["r", "p", ""]


def test_a_bundle_on_a_dead_node_is_charged_to_its_model_until_it_is_given_up(world):
    add_gpus(world, H100=1)
    group = world.create(gpu(2))
    world.autostep = False
    world.kill("H100-0")
    state = world.scheduler._state
    transitions._rebook(state, state.groups[group.id])
    assert state.accounts.teams["default"].held() == {"GPU": 2 * UNIT, "GPU:H100": 2 * UNIT}


@pytest.mark.parametrize("team", ["a", "b"])
def test_a_stream_within_its_guarantee_cannot_keep_an_owed_gang_waiting(world, team):
    add_gpus(world, H100=2)
    world.set_quota("a", guarantee={"GPU": 8 if team == "b" else 16})
    world.set_quota("b", guarantee={"GPU": 8} if team == "b" else {})
    running, small = [], partial(world.create, gpu(1), preemptible=True)
    for number in range(16):
        group = small(namespace="c" if number % 4 else team)
        running += [group] * (group.namespace == team)
    gang = world.create(gpu(8), namespace="a")
    for _ in range(8):
        world.wait(HOUR)
        world.remove(running.pop(0))
        running.append(small(namespace=team))
    assert gang.state == "CREATED"


def test_a_request_above_the_maxima_is_refused_and_one_without_a_limit_gets_the_maximum(world):
    world.set_quota("a", max_priority=10, max_time_limit=HOUR)
    for policy in ({"priority": 11}, {"time_limit": HOUR + 1}):
        with pytest.raises(InvalidArgument, match=f"max_{next(iter(policy))}"):
            world.create(cpu(1), namespace="a", **policy)
    assert world.create(cpu(1), namespace="a", priority=10).policy.time_limit == HOUR
    assert not world.create(cpu(1), namespace="b", priority=11).policy.HasField("time_limit")


def test_an_autoscaler_is_asked_only_for_what_quota_would_let_run(world):
    world.set_quota("a", limit={"GPU:H100": 8, "GPU": 16})
    for _ in range(3):
        world.create(on("H100", gpu(8)), on("A100", gpu(8)), namespace="a")
    asked = [(r.allowed_options, r.over_quota) for r in world.demand()]
    assert asked == [([0, 1], False), ([1], True), ([], True)]


def test_an_autoscaler_is_told_which_nodes_would_be_of_no_use(world):
    add_gpus(world, H100=1)
    world.set_quota("a", guarantee={"GPU": 8})
    world.set_quota("b", limit={"GPU:A100": 0})
    world.create(gpu(8), namespace="b")
    (request,) = world.demand()
    assert (request.allowed_options, request.new_nodes_only) == ([0], True)
    assert request.barred_models == ["A100"]
    world.set_quota("a", guarantee={"GPU": 64})
    assert world.demand()[0].allowed_options == []


@pytest.mark.parametrize(
    ("name", "most"), [("GROUPS_PER_NAMESPACE", 2), ("SPEC_BYTES_PER_NAMESPACE", 100)]
)
def test_a_namespace_is_bounded(world, monkeypatch, name, most):
    monkeypatch.setattr(limits, name, most)
    groups = [world.create(cpu(1)) for _ in range(2)]
    with pytest.raises(FailedPrecondition, match="the limit is"):
        world.create(cpu(1))
    world.create(cpu(1), namespace="other")
    world.remove(groups[0])
    world.create(cpu(1))


def test_freed_quota_attempts_only_the_groups_that_it_lets_in(world, monkeypatch):
    world.add_node("a", CPU=1000)
    world.set_quota("a", limit={"CPU": 4})
    holder = world.create(cpu(4), namespace="a")
    first, *_ = [world.create(cpu(4 - n / 100), namespace="a") for n in range(40)]
    narrowed, narrow = [], Allowance.narrow
    monkeypatch.setattr(Allowance, "narrow", lambda *a: narrowed.append(a[1]) or narrow(*a))
    world.scheduler.remove(holder.id, "")
    while world.scheduler.step().busy:
        pass
    assert {candidate.option for candidate in narrowed} == {
        world.scheduler.spec(first.id).requirements.options[0]
    }


def test_a_loan_to_an_equal_teammate_starts_no_reclaim_that_would_be_refused(world):
    world.add_nodes("ab", GPU=2)
    world.set_quota("default", guarantee={"GPU": 2})
    borrower = world.create(gpu(2), namespace="other", preemptible=True)
    world.cordon(*borrower.nodes)
    firm = world.create(gpu(1), namespace="other", time_limit=1000)
    waiting = world.create(gpu(2))
    world.wait(10)
    assert world.create(gpu(1), preemptible=True).nodes == firm.nodes
    world.uncordon(*borrower.nodes)
    world.restart()  # It is attempted again, and the scheduler must come to rest.
    world.remove(firm)
    assert waiting.state == "CREATED"
