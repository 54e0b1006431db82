"""Queue order, starvation, and the work that waiting groups cost."""

import random

import pytest

from gcs.core import GroupSpec, Phase
from gcs.core.placement import DEFAULT_BUDGET, Undecided, candidate
from gcs.core.queue import feasibility, index, pacing
from tests.core.world import Handle, World, at, cpu, gpu, option, requirements


@pytest.fixture
def searches(monkeypatch):
    """The options searched for on free capacity."""
    searched, search = [], candidate.search

    def spy(cluster, option, **arguments):
        searched.append(option)
        return search(cluster, option, **arguments)

    monkeypatch.setattr(candidate, "search", spy)
    return searched


def create_all(world, options):
    batch = [
        GroupSpec(f"g{n}", n, "", "default", "", requirements(asked))
        for asked, n in zip(options, world.sequence, strict=False)
    ]
    world.do(world.scheduler.create, batch)
    return [Handle(world, new.id) for new in batch]


def run_dry(scheduler):
    """Step without the checker, whose own searches would be counted."""
    while scheduler.step().busy:
        pass


def test_waiting_groups_go_by_priority_then_creation(world):
    world.add_node("a", CPU=4)
    holder = world.create(cpu(4))
    first, second, third = world.create(cpu(4)), world.create(cpu(3)), world.create(cpu(4))
    urgent, idle = world.create(cpu(4), priority=1), world.create(cpu(4), priority=-1)
    for group in (urgent, first, second, third, idle):
        assert group.state == "PENDING"
        world.remove(holder)
        assert group.state == "CREATED"
        holder = group


def test_a_new_group_does_not_jump_the_queue_for_capacity_freed_in_the_same_step(world):
    world.add_node("a", CPU=4)
    holder, waiting = world.create(cpu(4)), world.create(cpu(4))
    world.autostep = False
    late = world.create(cpu(3))
    world.remove(holder)
    world.settle()
    assert (waiting.state, late.state) == ("CREATED", "PENDING")


@pytest.mark.parametrize("seed", range(3))
def test_the_index_places_what_trying_every_group_in_order_would(world, monkeypatch, seed):
    monkeypatch.setattr(index, "_PAGE_ROWS", 4)
    draw = random.Random(seed)
    asked = [{"CPU": draw.randint(1, 20), "disk": draw.randint(1, 20)} for _ in range(40)]
    world.add_node("a", CPU=30, disk=30)
    running = [(world.create([{"CPU": 30, "disk": 30}]), {"CPU": 30, "disk": 30})]
    waiting = list(zip(create_all(world, [[bundle] for bundle in asked]), asked, strict=True))
    while waiting:
        world.remove(running.pop(0)[0])
        for pair in list(waiting):
            if all(sum(b[name] for _, b in [*running, pair]) <= 30 for name in ("CPU", "disk")):
                running.append(pair)
                waiting.remove(pair)
        assert set(world.held["a"]) == {group.id for group, _ in running}


@pytest.mark.parametrize(
    "shape",
    [
        lambda n: cpu(4),
        lambda n: cpu(4 - n / 1000),
        lambda n: cpu(1 - n / 1000) * 4,
        lambda n: option(cpu(1 + n / 1000) * 4, "STRICT_PACK") if n else cpu(4),
        lambda n: option(cpu(0.5 + n / 1000) * 2, "STRICT_SPREAD") if n else cpu(1),
        lambda n: [{"CPU": 1 - n / 1000}, {"GPU": 1}] if n else cpu(1),
        lambda n: option(cpu(1), on={"team": f"t{n}"}) if n else cpu(1),
    ],
)
def test_freed_capacity_wakes_only_those_it_can_help(world, searches, shape):
    world.add_node("a", CPU=4)
    world.add_node("b", CPU=8, GPU=1)
    world.create([{"CPU": 8, "GPU": 1}])
    holder = world.create(cpu(4))
    first, *_ = create_all(world, [shape(n) for n in range(60)])
    searches.clear()
    world.scheduler.remove(holder.id, "done")
    run_dry(world.scheduler)
    assert world.scheduler.phase(first.id) is Phase.PREPARED
    assert len(searches) <= 2


def test_a_great_deal_of_work_is_spread_over_steps(world, monkeypatch):
    monkeypatch.setattr(pacing, "_ROUND", 170)
    monkeypatch.setattr(feasibility, "_GROUPS_PER_SLICE", 10)
    world.add_nodes("ab", CPU=30)
    groups = create_all(world, [option(cpu(1), "SPREAD")] * 60)
    seen = len(world.decisions)
    world.kill("a", "b")
    assert all(group.state == "RESCHEDULING" and group.infeasible for group in groups)
    assert max(len(decisions.groups) for decisions in world.decisions[seen:]) < 60


def first_answers(world, groups):
    """Step until each group has been answered, and return the state in which each was."""
    answers = {}
    while len(answers) < len(groups):
        world.step()
        for group in groups:
            if world.scheduler.is_answered(group.id):
                answers.setdefault(group.id, group.state)
    return list(answers.values())


def test_behind_a_long_backlog_a_new_group_is_soon_told_that_it_waits(world, monkeypatch):
    monkeypatch.setattr(pacing, "_ROUND", 170)
    world.add_node("a", CPU=60)
    displaced = create_all(world, [cpu(1)] * 60)
    world.add_node("b", CPU=61)
    world.autostep = False
    world.kill("a")
    seen, late = len(world.decisions), world.create(cpu(1))
    assert first_answers(world, [late]) == ["PENDING"] and len(world.decisions) - seen == 4

    world.settle()
    told = [h.placement_group_id for d in world.decisions[seen:] for h in d.assignments]
    assert told == [group.id for group in [*displaced, late]]


def test_every_group_of_a_long_batch_gets_its_real_first_answer(world, monkeypatch):
    monkeypatch.setattr(pacing, "_ROUND", 170)
    world.add_node("a", CPU=61)
    world.autostep = False
    groups = [*create_all(world, [cpu(1)] * 60), world.create(cpu(1))]
    assert set(first_answers(world, groups)) == {"PREPARED"}


def slow_down(monkeypatch, is_hard, slices=0, steps=0):
    """Make the search for some options take `slices`, and give up with fewer than `steps`."""
    search = candidate.search

    def slow(cluster, option, budget, **arguments):
        outcome = yield from search(cluster, option, **arguments)
        if is_hard(option):
            yield from [None] * slices
        return Undecided() if is_hard(option) and budget < steps else outcome

    monkeypatch.setattr(candidate, "search", slow)


def test_a_long_search_does_not_hold_up_later_groups(world, monkeypatch):
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, slices=100)
    world.add_nodes("abc", CPU=4)
    world.autostep = False
    slow, quick = world.create(cpu(4, 4)), world.create(cpu(1))
    world.step()
    world.step()
    assert (slow.state, quick.state) == ("PENDING", "PREPARED")
    world.settle()
    assert slow.state == "CREATED"


def test_a_stream_of_groups_cannot_spoil_a_long_search_for_ever(world, monkeypatch):
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, slices=20)
    world.add_nodes([f"n{number}" for number in range(80)], CPU=4)
    world.autostep = False
    slow, stream = world.create(gpu(1), cpu(4, 4)), []
    while len(stream) < 78 and (not stream or slow.state == "PENDING"):
        stream.append(world.create(cpu(4)))
        world.step()
    assert slow.option == 1
    assert len(slow.passed_over) == 1
    world.settle()
    assert {group.state for group in (slow, *stream)} == {"CREATED"}


def test_a_search_that_is_made_again_still_lets_a_higher_priority_go_first(world, monkeypatch):
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, slices=20)
    world.add_nodes("abc", CPU=4)
    world.autostep = False
    slow, _ = world.create(cpu(4, 4)), world.create(cpu(4))
    while not world.scheduler._cycle._attempts.repeated:
        world.step()
    later, urgent = world.create(cpu(1)), world.create(cpu(4), priority=1)
    world.step()
    assert (urgent.state, later.state) == ("PREPARED", "PENDING")
    world.settle()
    assert (slow.state, later.state) == ("PENDING", "CREATED")


@pytest.mark.parametrize("step", [pacing._ROUND, 7])
def test_a_group_may_be_removed_at_any_point_of_a_search_that_is_made_again(monkeypatch, step):
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, slices=20)
    monkeypatch.setattr(pacing, "_ROUND", step)
    for steps in range(50):
        world = World()
        world.add_nodes("abc", CPU=4)
        world.autostep = False
        slow, _ = world.create(cpu(4, 4)), world.create(cpu(4))
        for _ in range(steps):
            world.step()
        world.remove(slow)
        world.settle()
        assert sum(world.free(node)["CPU"] for node in "abc") == 8


def test_a_search_that_is_made_again_evicts_nobody_while_a_fallback_fits(world, monkeypatch):
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, slices=20)
    world.add_node("c", CPU=4)
    victim = world.create(cpu(4), preemptible=True)
    world.add_nodes("ab", CPU=4)
    world.add_node("g", GPU=1)
    world.autostep = False
    slow, _ = world.create(cpu(4, 4), gpu(1), priority=1), world.create(cpu(4))
    world.settle()
    assert (slow.option, victim.state) == (1, "CREATED")


def test_a_search_that_is_made_again_has_the_steps_that_it_needed_before(world, monkeypatch):
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, 20, 2 * DEFAULT_BUDGET)
    world.add_nodes("abc", CPU=4)
    slow = world.create(cpu(4, 4))
    world.autostep = False
    world.now = world.scheduler.wake_at
    world.scheduler.advance(world.now)
    world.step()
    spoiler = world.create(cpu(4), priority=1)
    world.settle()
    assert (slow.state, spoiler.state) == ("CREATED", "CREATED")


def test_a_long_search_finds_the_victim_that_passed_it(world, monkeypatch):
    world.add_node("a", CPU=4)
    for size in (2, 1):
        world.create(cpu(size), preemptible=True)
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, slices=20)
    world.autostep = False
    urgent = world.create(cpu(2, 2), priority=1)
    for _ in range(20):
        world.step()
    passer = world.create(cpu(1), preemptible=True)
    world.settle()
    assert (urgent.state, passer.state) == ("CREATED", "RESCHEDULING")


def test_a_group_that_is_removed_during_its_search_gets_nothing(world, monkeypatch):
    slow_down(monkeypatch, lambda option: True, slices=100)
    world.add_node("a", CPU=4)
    world.autostep = False
    group = world.create(cpu(4))
    world.step()
    world.remove(group)
    world.settle()
    assert world.free("a") == {"CPU": 4}


def test_an_undecided_option_is_skipped_and_tried_again_with_more_steps(world, monkeypatch):
    slow_down(monkeypatch, lambda option: len(option.bundles) == 2, steps=2 * DEFAULT_BUDGET)
    world.add_node("a", CPU=8)
    flexible, fixed = world.create(cpu(2, 2), cpu(1)), world.create(cpu(2, 2))
    assert (flexible.option, flexible.passed_over) == (1, ["the search ran out of steps"])
    assert (fixed.state, fixed.infeasible) == ("PENDING", False)
    world.wait(5)
    assert fixed.state == "CREATED"


def run_stream(world, until, seconds):
    """Start a one-second group of one CPU every half second. Returns how long that went on."""
    start, running = world.now, [world.create(cpu(1))]
    until = until()
    while until.state == "PENDING" and world.now < start + seconds:
        running.append(world.create(cpu(1)))
        world.wait(0.5)
        world.remove(running.pop(0))
    return until, world.now - start


def test_a_large_group_is_not_overtaken_for_ever(world):
    world.add_node("a", CPU=4)
    large, waited = run_stream(world, lambda: world.create(cpu(4)), seconds=30)
    assert large.state == "CREATED" and 5 <= waited < 15


def test_nodes_are_held_where_the_work_is_short(world):
    world.add_nodes("ab", CPU=4)
    lasting = world.create(cpu(1))
    world.create(cpu(2))
    busy = lasting.nodes[0]
    world.create(at(busy, cpu(world.free(busy)["CPU"])))
    large, waited = run_stream(world, lambda: world.create(cpu(4)), seconds=30)
    assert large.nodes and large.nodes != [busy] and waited < 15


def test_a_starving_group_is_found_behind_many_that_wait_for_older_work(world):
    world.add_node("taken", CPU=100)
    world.create(cpu(100))
    create_all(world, [cpu(100 - n) for n in range(40)])
    world.add_node("a", CPU=4)
    large, waited = run_stream(world, lambda: world.create(cpu(4)), seconds=30)
    assert large.state == "CREATED" and waited < 15


@pytest.mark.parametrize("size", [4, 100])
def test_a_group_that_overtakers_do_not_keep_out_blocks_nobody(world, size):
    world.add_node("a", CPU=4)
    world.create(cpu(1))
    run_stream(world, lambda: world.create(cpu(size)), seconds=10)
    assert world.create(cpu(1)).state == "CREATED"


def starving():
    world = World()
    world.add_node("a", CPU=4, GPU=1)
    before = world.create(cpu(1))
    large, overtaker = world.create(cpu(4), name="large"), world.create(cpu(1))
    world.remove(before)
    world.wait(7)
    return world, large, overtaker


def test_a_reservation_stops_only_later_groups_that_want_the_same_resources():
    world, _, _ = starving()
    small = world.create(cpu(1))
    assert small.state == "PENDING"
    assert "held for large" in small.explain().options[0].notes[0]
    assert world.create(cpu(1), priority=1).state == "CREATED"
    assert world.create(gpu(1)).state == "CREATED"


def test_a_reservation_without_progress_lets_others_in_after_a_day():
    world, _, _ = starving()
    small = world.create(cpu(1))
    world.wait(86400 - 5)
    assert small.state == "PENDING"
    world.wait(6)
    assert small.state == "CREATED"


def test_a_reservation_ends_with_its_group():
    world, large, _ = starving()
    small = world.create(cpu(1))
    world.remove(large)
    assert small.state == "CREATED"


def test_a_reservation_costs_no_search_while_nothing_changes(world, searches):
    world.add_nodes("ab", CPU=4)
    world.create(option(cpu(1, 1), "STRICT_SPREAD"))
    large = world.create(cpu(4))
    world.create(cpu(1))
    world.wait(10)
    searches.clear()
    world.scheduler.advance(world.now + 3600)
    run_dry(world.scheduler)
    assert not searches and large.state == "PENDING"


def test_room_that_is_freed_at_any_point_of_a_long_failing_attempt_is_not_missed(monkeypatch):
    def then_pausing(work):
        def slow(*arguments, **keywords):
            result = yield from work(*arguments, **keywords)
            yield from range(20)
            return result

        return slow

    monkeypatch.setattr(candidate, "search", then_pausing(candidate.search))
    monkeypatch.setattr(feasibility, "search", then_pausing(feasibility.search))
    monkeypatch.setattr(pacing, "_ROUND", 5)
    for steps in range(30):
        world = World()
        world.add_node("a", CPU=2)
        world.add_node("b", GPU=1)
        # Its second node is offered in a round without a sync, in which the attempt goes on.
        holder = world.create(cpu(1) + gpu(1))
        world.autostep = False
        waiting = world.create(cpu(2))
        for _ in range(steps):
            world.step()
        world.remove(holder)
        world.settle()
        assert waiting.state == "CREATED"
