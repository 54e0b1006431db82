"""Capacity is kept for a group that has waited long, and lent to those who will not delay it."""

import pytest

from gcs.core.policy.readiness import Forecast
from gcs.core.queue import reserver
from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1.history_pb2 import GroupEvent
from tests.core.world import World, at, cpu, gpu, option

HOUR, DAY = 3600, 86400


def reserved(group):
    return sorted({bundle.node_id for bundle in group.reservation.bundles})


def draining(world, **policy):
    """A node of four GPUs with one still in use, and a gang that has reserved it."""
    world.add_node("a", GPU=4, CPU=4)
    last = world.create(gpu(1), name="last", **policy)
    gang = world.create(gpu(4), name="gang", priority=100)
    world.wait(5)
    assert reserved(gang) == ["a"]
    return last, gang


def test_what_comes_free_is_kept_from_lower_priorities_while_older_work_runs(world):
    world.add_node("a", GPU=4)
    running = [world.create(gpu(1)) for _ in range(4)]
    gang = world.create(gpu(4), priority=100)
    small = [world.create(gpu(1)) for _ in range(4)]
    for group in running:
        world.wait(HOUR)
        assert gang.state == "PENDING"
        world.remove(group)
    assert gang.state == "CREATED" and not gang.record.HasField("reservation")
    assert {group.state for group in small} == {"PENDING"}


def test_nothing_is_kept_before_starvation_after(world):
    world.add_node("a", GPU=4)
    world.create(gpu(1))
    world.create(gpu(4), priority=100)
    world.wait(4.9)
    assert world.create(gpu(1)).state == "CREATED"
    world.wait(0.1)
    assert world.create(gpu(1)).state == "PENDING"


def test_its_own_priority_is_kept_off_only_once_no_older_work_is_in_the_way(world):
    older, gang = draining(world, priority=100)
    assert world.create(gpu(1)).state == "PENDING"
    passer = world.create(gpu(1), priority=100)
    assert passer.state == "CREATED"
    world.remove(older)
    assert world.create(gpu(1), priority=100).state == "PENDING"
    world.remove(passer)
    assert gang.state == "CREATED"


def test_a_preemptible_blocker_does_not_count_as_older_work(world):
    world.add_node("a", GPU=4)
    victim = world.create(gpu(1), preemptible=True, priority=-1)
    older = world.create(gpu(1))
    gang, passer = world.create(gpu(4)), world.create(gpu(1))
    world.remove(older)
    world.wait(5)
    assert world.create(gpu(1)).state == "PENDING" and victim.state == "CREATED"
    world.remove(passer)
    assert (gang.state, victim.state) == ("CREATED", "RESCHEDULING")


def test_a_reservation_covers_no_more_than_is_needed(world):
    world.add_nodes("ab", GPU=8, CPU=8)
    world.create(at("a", gpu(1)))
    holder = world.create(at("b", gpu(8)))
    gang = world.create(option([{"GPU": 4, "CPU": 2}] * 2, "STRICT_SPREAD"), priority=1)
    world.wait(5)
    assert dict(world.scheduler.node_record("a").resources_reserved) == {"GPU": 4, "CPU": 2}
    assert world.create([{"GPU": 3, "CPU": 6}]).state == "CREATED"
    assert world.create(gpu(1)).state == "PENDING"
    world.remove(holder)
    assert gang.state == "CREATED"


def test_a_whole_gpu_is_kept_from_a_stream_of_fractions(world):
    world.add_node("a", GPU=1)
    halves = [world.create(gpu(0.5)) for _ in range(2)]
    whole, later = world.create(gpu(1), priority=1), world.create(gpu(0.5))
    world.wait(5)
    for half in halves:
        world.remove(half)
    assert (whole.state, later.state) == ("CREATED", "PENDING")


def test_it_moves_to_a_node_that_has_come_nearer_before_the_backlog_refills_it(world):
    world.add_nodes("ab", GPU=8)
    for size in (4, 2, 2):
        world.create(at("a", gpu(size)))
    large, *small = (world.create(at("b", gpu(size))) for size in (5, 1, 1, 1))
    gang = world.create(gpu(8), priority=1)
    world.wait(5)
    assert reserved(gang) == ["a"]
    world.autostep = False
    backlog = world.create(gpu(1))
    world.remove(large)
    world.remove(small.pop())
    world.settle()
    assert (reserved(gang), backlog.state) == (["b"], "PENDING")


def test_it_waits_where_time_limits_end_first_and_takes_whatever_fits_sooner(world):
    world.add_nodes("ab", GPU=2)
    world.add_node("c", CPU=1)
    world.create(at("a", gpu(2)), time_limit=2 * HOUR)
    for _ in range(2):
        world.create(at("b", gpu(1)), time_limit=HOUR)
    holder, gang = world.create(cpu(1)), world.create(gpu(2), cpu(1), priority=1)
    world.wait(5)
    assert reserved(gang) == ["b"]
    world.remove(holder)
    assert gang.option == 1


def test_it_keeps_to_the_topology(world):
    for node_id in "abcd":
        world.add_node(node_id, {"rack": "x" if node_id in "ab" else "y"}, GPU=4)
    for node_id, count in zip("abcd", (1, 4, 2, 2), strict=True):
        for _ in range(count):
            world.create(at(node_id, gpu(1)))
    gang = world.create(option(gpu(4, 4), topology={"rack": "STRICT_PACK"}), priority=1)
    world.wait(5)
    assert reserved(gang) == ["c", "d"]
    assert world.create(gpu(1)).nodes == ["a"]


def test_a_repair_reserves_only_what_it_lost(world):
    world.add_nodes("ab", GPU=2)
    gang = world.create(gpu(2, 2), priority=1, repair_timeout=float("inf"))
    world.add_node("c", GPU=2)
    holder = world.create(gpu(1))
    world.kill("b")
    world.wait(5)
    assert reserved(gang) == ["c"] and world.create(gpu(1)).state == "PENDING"
    world.remove(holder)
    assert sorted(gang.nodes) == ["a", "c"]


@pytest.mark.parametrize("close", ["kill", "drain", "cordon"])
def test_it_leaves_a_node_that_will_take_nothing(world, close):
    _, gang = draining(world)
    world.add_node("b", GPU=4)
    assert gang.state == "CREATED"
    second = world.create(gpu(4), priority=100)
    world.wait(5)
    (before,) = reserved(second)
    getattr(world, close)(before)
    assert reserved(second) == list({"a", "b"} - {before})


def test_a_preemptible_group_borrows_and_leaves_when_the_rest_is_ready(world):
    last, gang = draining(world)
    borrower = world.create(gpu(2), preemptible=True, working=True)
    assert borrower.state == "CREATED" and "borrowed" in borrower.history[-1].cause
    world.remove(last)
    assert borrower.reason == "EVICTION"
    assert world.create(gpu(1), preemptible=True).state == "PENDING"
    world.finish_work(borrower)
    assert gang.state == "CREATED"


@pytest.mark.parametrize("restart", [False, True])
def test_of_its_own_priority_it_evicts_only_those_who_borrowed(world, restart):
    world.add_node("a", GPU=4)
    older, gang = world.create(gpu(1)), world.create(gpu(4))
    passer = world.create(gpu(1), preemptible=True)
    world.remove(older)
    world.wait(5)
    borrower = world.create(gpu(1), preemptible=True)
    if restart:
        world.restart()
    world.wait(HOUR)
    assert (gang.state, passer.state, borrower.state) == ("PENDING", "CREATED", "CREATED")
    world.remove(passer)
    assert (gang.state, borrower.state) == ("CREATED", "RESCHEDULING")


def test_a_preemptible_group_prefers_capacity_that_it_need_not_give_back(world):
    draining(world)
    world.add_node("b", GPU=2)
    group = world.create(gpu(1), preemptible=True)
    assert (group.nodes, group.loans) == (["b"], [])


def test_a_group_whose_time_limit_ends_in_time_is_backfilled(world):
    _, gang = draining(world, time_limit=HOUR)
    long, short = (world.create(gpu(1), time_limit=limit) for limit in (HOUR, HOUR - 5))
    assert (long.state, short.state) == ("PENDING", "CREATED")
    world.wait(HOUR - 5)
    assert gang.state == "CREATED"


def test_nothing_is_backfilled_by_time_where_no_end_is_known(world):
    draining(world)
    assert world.create(gpu(1), time_limit=1).state == "PENDING"


def test_borrowers_cannot_keep_it_out_with_their_min_runtime():
    world = World(min_runtime=100)
    last, gang = draining(world)
    first = world.create(gpu(1), preemptible=True)
    world.remove(last)
    world.wait(50)
    assert (first.state, world.create(gpu(1), preemptible=True).state) == ("CREATED", "PENDING")
    world.wait(50)
    assert gang.state == "CREATED"


def test_one_that_makes_no_progress_lets_others_in_and_forms_again_for_twice_as_long(world):
    _, gang = draining(world)
    for days in (1, 2, 4):
        small = world.create(gpu(1))
        world.wait(days * DAY - 1)
        assert small.state == "PENDING"
        world.wait(1)
        assert small.state == "CREATED"
        world.remove(small)
        world.wait(5)
    assert [event.kind for event in gang.history] == [GroupEvent.RESERVATION_LAPSED] * 3
    assert world.demand()[0].lapsed_reservations == 3 and "stuck" in gang.explain().summary


def test_each_departure_is_progress(world):
    world.add_node("a", GPU=4)
    running = [world.create(gpu(1)) for _ in range(4)]
    gang, small = world.create(gpu(4), priority=1), world.create(gpu(1))
    for group in running:
        world.wait(DAY - 10)
        world.remove(group)
    assert (gang.state, small.state, len(gang.history)) == ("CREATED", "PENDING", 1)


def test_it_does_not_lapse_while_it_waits_for_a_time_limit(world):
    _, gang = draining(world, time_limit=7 * DAY)
    small = world.create(gpu(1))
    world.wait(7 * DAY)
    assert (gang.state, small.state) == ("CREATED", "PENDING")


def test_after_a_lapse_it_avoids_the_work_that_never_ends(world):
    _, gang = draining(world)
    world.add_node("b", GPU=4)
    world.remove(gang)
    gang = world.create(gpu(4), priority=100)
    world.pause(gang)
    busy = [world.create(at("b", gpu(1)), priority=200) for _ in range(4)]
    world.resume(gang)
    world.wait(DAY / 2)
    for group in busy:
        world.create(at("b", gpu(1)), priority=200)
        world.remove(group)
    assert reserved(gang) == ["a"]
    world.wait(DAY)
    assert reserved(gang) == ["b"]


def test_a_higher_priority_takes_it_over(world):
    last, gang = draining(world)
    urgent = world.create(gpu(4), priority=200)
    world.wait(6)
    assert (reserved(urgent), reserved(gang)) == (["a"], [])
    world.remove(last)
    assert (urgent.state, gang.state) == ("CREATED", "PENDING")


def test_what_was_kept_for_a_removed_group_goes_to_the_next_that_waits(world):
    _, gang = draining(world)
    second, small = world.create(gpu(4), priority=100), world.create(gpu(1))
    world.wait(60)
    world.remove(gang)
    assert (reserved(second), small.state) == (["a"], "PENDING")


def test_each_of_many_gangs_has_nodes_of_its_own(world):
    nodes = [f"n{number:02}" for number in range(20)]
    world.add_nodes(nodes, GPU=2)
    for node_id in nodes:
        world.create(at(node_id, gpu(1)))
    gangs = [world.create(gpu(2), priority=1) for _ in range(3)]
    world.wait(10)
    assert len({node_id for gang in gangs for node_id in reserved(gang)}) == 3


def test_it_survives_a_restart_with_its_progress(world):
    _, gang = draining(world)
    small = world.create(gpu(1))
    world.wait(DAY / 2)
    world.restart(downtime=60)
    assert (reserved(gang), small.state) == (["a"], "PENDING")
    world.wait(DAY / 2)
    assert small.state == "CREATED"


def test_an_idle_node_that_is_reserved_is_not_given_back(world):
    world.add_nodes("ab", GPU=1)
    (busy,) = world.create(gpu(1)).nodes
    world.create(gpu(1, 1))
    world.wait(5)
    with pytest.raises(FailedPrecondition):
        world.drain("b" if busy == "a" else "a", only_if_idle=True)


def test_explain_names_who_is_in_the_way_and_the_latest_start(world):
    world.add_node("a", GPU=4)
    world.create(gpu(1), name="ours", time_limit=HOUR)
    world.create(gpu(1), name="theirs", namespace="other", time_limit=2 * HOUR)
    first, gang = world.create(gpu(8), priority=2), world.create(gpu(4), priority=1)
    for waited, nodes in ((0, []), (60, ["a"])):
        world.wait(waited)
        told = gang.explain()
        assert (told.queued, told.ahead_count, told.ahead) == (True, 1, [first.id])
        assert (told.in_the_way, told.in_the_way_count) == (["ours"], 2)
        assert (told.latest_start_in, told.reserved_node_ids) == (2 * HOUR - waited, nodes)
        assert "theirs" not in str(told)
    assert world.demand()[1].reservation.bundles[0].node_id == "a"


def test_explain_gives_no_latest_start_behind_work_without_a_limit(world):
    _, gang = draining(world)
    assert gang.explain().in_the_way == ["last"]
    assert not gang.explain().HasField("latest_start_in")


@pytest.mark.parametrize("fault", ["kill", "drain"])
def test_a_gang_that_is_in_the_way_may_replace_a_node_from_the_reservation(world, fault):
    world.add_nodes("abcd", GPU=8)
    running = world.create(gpu(8, 8))
    waiting = world.create(gpu(8, 8, 8), priority=1)
    world.wait(60)
    getattr(world, fault)(gone := running.nodes[1])
    world.wait(60)
    assert running.state == "CREATED" and gone not in running.nodes
    world.remove(running)
    assert waiting.state == "CREATED"


def test_a_repair_that_is_in_nobodys_way_is_kept_out_like_any_later_group(world):
    world.add_nodes("ab", GPU=4)
    repairing = world.create(gpu(4, 4))
    world.add_node("c", GPU=8)
    world.create(gpu(1))
    gang = world.create(gpu(8), priority=1)
    world.wait(5)
    world.kill("b")
    world.wait(HOUR)
    assert (reserved(gang), repairing.state) == (["c"], "RESCHEDULING")


def test_a_gang_that_is_stuck_behind_older_work_keeps_no_equal_from_reserving(world):
    world.add_nodes("ab", GPU=2)
    world.create(at("a", gpu(1)))
    older = world.create(at("b", gpu(1)))
    stuck, next_ = world.create(gpu(2, 2)), world.create(gpu(2))
    passer = world.create(at("b", gpu(1)))
    world.remove(older)
    world.wait(60)
    assert (reserved(stuck), reserved(next_)) == (["a", "b"], ["b"])
    assert world.create(at("b", gpu(1))).state == "PENDING"
    world.remove(passer)
    assert next_.state == "CREATED"


def test_a_reservation_is_for_the_option_that_will_be_ready_first(world):
    world.add_node("a", GPU=4)
    world.add_node("b", GPU=2)
    primary = [world.create(at("a", gpu(1))) for _ in range(4)]
    for _ in range(2):
        world.create(at("b", gpu(1)))
    gang = world.create(at("a", gpu(4)), at("b", gpu(2)), priority=1)
    world.wait(5)
    assert reserved(gang) == ["b"]
    for group in primary[1:]:
        world.remove(group)
    world.wait(5)
    assert reserved(gang) == ["a"]


def test_what_a_reservation_does_not_cover_is_no_loan(world):
    draining(world)
    assert not world.create(cpu(1), preemptible=True).record.loans
    assert world.create(gpu(1), preemptible=True).record.loans


def test_explain_gives_no_latest_start_where_another_group_may_come_first(world):
    world.add_node("a", GPU=1)
    world.create(gpu(1), time_limit=60)
    first, second = world.create(gpu(1)), world.create(gpu(1))
    assert first.explain().latest_start_in == 60
    assert not second.explain().HasField("latest_start_in")
    world.withhold("a", GPU=1)
    assert not first.explain().HasField("latest_start_in")


def test_the_latest_start_of_a_move_counts_its_own_notice(world):
    world.add_nodes("ab", GPU=8)
    moving = world.create(gpu(8), working=True, grace_period=600)
    world.create(gpu(8), time_limit=100)
    world.drain(old := moving.nodes[0], HOUR)
    assert moving.explain().latest_start_in == 700
    world.wait(100)
    world.wait(599)
    assert moving.nodes == [old]
    world.wait(1)
    assert moving.nodes != [old]


def test_long_searches_for_better_reservations_take_turns(world, monkeypatch):
    soonest, planned = Forecast.soonest, []

    def slowly(forecast, **keywords):
        if keywords:  # An explanation passes none.
            planned.append((world.now, forecast._group.id))
        yield from range(reserver._IMPROVING_SLICES)
        return (yield from soonest(forecast, **keywords))

    monkeypatch.setattr(Forecast, "soonest", slowly)
    world.add_nodes("abcd", GPU=4)
    *_, last = [world.create(at(name, gpu(1))) for name in "abcddd"]
    waiting = [world.create(gpu(4), gpu(4), priority=1) for _ in range(3)]
    world.wait(10)
    planned.clear()
    world.remove(last)
    world.wait(10)
    times, groups = zip(*planned, strict=True)
    assert len(set(times)) == 3 and set(groups) == {group.id for group in waiting}


@pytest.mark.parametrize(("sooner_by", "expected"), [(30, "a"), (90, "b")])
def test_it_moves_for_a_time_limit_only_if_that_ends_a_minute_sooner(world, sooner_by, expected):
    world.add_nodes("ab", GPU=2)
    world.create(at("a", gpu(2)), time_limit=HOUR)
    world.create(at("b", gpu(1)), time_limit=HOUR - sooner_by)
    endless, gang = world.create(at("b", gpu(1))), world.create(gpu(2), priority=1)
    world.wait(5)
    assert reserved(gang) == ["a"]
    world.remove(endless)
    assert reserved(gang) == [expected]


def test_a_group_that_a_full_table_has_no_place_for_does_not_search(world, monkeypatch):
    soonest, planned = Forecast.soonest, set()

    def noting(forecast, **keywords):
        if keywords:  # An explanation passes none.
            planned.add(forecast._group.id)
        return soonest(forecast, **keywords)

    monkeypatch.setattr(Forecast, "soonest", noting)
    monkeypatch.setattr(reserver, "_RESERVATIONS", 2)
    world.add_nodes("abcd", GPU=4)
    running = [world.create(at(name, gpu(1))) for name in "abcd"]
    first, second = world.create(at("a", gpu(4))), world.create(at("b", gpu(4)))
    world.wait(10)
    later, urgent = world.create(at("c", gpu(4))), world.create(at("d", gpu(4)), priority=1)
    world.wait(10)
    assert later.id not in planned
    assert [reserved(group) for group in (urgent, first, second)] == [["d"], ["a"], []]
    world.remove(running[0])
    world.remove(second)
    world.wait(10)
    assert (first.state, reserved(later)) == ("CREATED", ["c"])


def test_it_moves_to_fewer_groups_whose_time_limits_end_a_little_sooner(world):
    world.add_nodes("ab", GPU=3)
    for _ in range(3):
        world.create(at("a", gpu(1)), time_limit=HOUR)
    world.create(at("b", gpu(2)), time_limit=HOUR - 30)
    endless, gang = world.create(at("b", gpu(1))), world.create(gpu(3), priority=1)
    world.wait(5)
    assert reserved(gang) == ["a"]
    world.remove(endless)
    assert reserved(gang) == ["b"]
