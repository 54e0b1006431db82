"""The gang barrier, among ranks and among tasks."""

import os
import signal
import subprocess
import sys

import pytest

import gcs_client
from gcs_client import BarrierBroken, BarrierTimeout
from tests.integration.working import node_of
from tests.waiting import eventually

CPU = {"CPU": 1}


def as_tasks(group, function):
    with group.executor() as pool:
        tasks = [pool.submit(function) for _ in range(group.bundle_count)]
    return [task.exception() or task.result() for task in tasks]


@pytest.mark.parametrize("launch", [as_tasks, gcs_client.PlacementGroup.run])
def test_nobody_passes_a_round_before_all_have_entered_it(place, marks, launch):
    def rounds():
        rank = gcs_client.context().rank
        for n in range(20):
            marks.set(f"{n}-{rank}")
            gcs_client.barrier()
            assert all(marks.has(f"{n}-{other}") for other in range(3))
        return rank

    assert sorted(launch(place([CPU] * 3, "SPREAD"), rounds)) == [0, 1, 2]


def test_a_stuck_barrier_names_who_is_missing_and_so_does_its_timeout(place, marks, capsys):
    def straggle():
        gcs_client.barrier()
        if gcs_client.context().rank == 1:
            marks.wait("timed-out")
            return gcs_client.barrier()
        try:
            return gcs_client.barrier(timeout=0.5, log_interval=0.1)
        except BarrierTimeout as error:
            marks.set("timed-out")
            gcs_client.barrier()
            return error

    group = place([CPU] * 2, "STRICT_SPREAD")
    error, _ = group.run(straggle)
    assert isinstance(error, TimeoutError)
    assert (error.round, error.arrived, error.missing) == (1, (0,), (1,))
    names = {node.node_id: node.name for node in group.table().endpoints}
    here, there = (f"{b.node_id[:8]} ({names[b.node_id]})" for b in group.placement().bundles)
    for text in (str(error), capsys.readouterr().err):
        assert "round 1 has lasted" in text
        assert f"Missing: rank 1 on node {there}. Arrived: rank 0 on node {here}" in text


def test_a_rank_that_ends_breaks_the_barrier_for_those_who_come_later_too(place, marks):
    def leave_early():
        rank = gcs_client.context().rank
        if rank == 2:
            marks.wait("broken-0")
        try:
            return rank == 1 or gcs_client.barrier()
        except BarrierBroken as error:
            marks.set(f"broken-{rank}")
            return str(error)

    first, _, last = place([CPU] * 3, "SPREAD").run(leave_early)
    assert all("broken: rank 1 on node" in text for text in (first, last))


@pytest.mark.parametrize("die", [lambda: os._exit(1), lambda: 1 / 0])
def test_a_dead_task_breaks_the_barrier_but_not_for_the_next_tasks(place, marks, die):
    def gang():
        rank = gcs_client.context().rank
        marks.set(rank)
        if rank == 1:
            marks.wait(0), marks.wait(2)
            die()
        gcs_client.barrier()

    group = place([CPU] * 3, "SPREAD")
    assert [type(result) for result in as_tasks(group, gang)].count(BarrierBroken) == 2
    assert as_tasks(group, gcs_client.barrier) == [None] * 3


def test_a_task_that_dies_while_it_waits_breaks_the_barrier(place, marks, capsys):
    group = place([CPU] * 3, "SPREAD")

    def enter():
        marks.set(gcs_client.context().rank)
        gcs_client.barrier(log_interval=0.05)

    tasks = [group.executor(bundle_index=rank).submit(enter) for rank in (0, 1)]
    eventually(lambda: "s ago, rank 1" in capsys.readouterr().err)
    os.kill(marks.wait(1), signal.SIGKILL)
    assert [type(task.exception()) for task in tasks] == [BarrierBroken, gcs_client.WorkerCrashed]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_breaks_the_barrier(gcs_cluster, client, marks, lost):
    nodes = gcs_cluster.add_nodes(2, CPU)
    group = client.placement_group([CPU] * 2)
    absent = group.executor(bundle_index=lost).submit(marks.hold, "absent")
    waiter = group.executor(bundle_index=1 - lost).submit(
        lambda: (marks.set("waiter"), gcs_client.barrier())
    )
    marks.wait("absent"), marks.wait("waiter")
    node_of(group, nodes, lost).kill()
    assert type(waiter.exception()) is BarrierBroken
    assert type(absent.exception()) is gcs_client.NodeLost


def test_a_subprocess_of_a_task_on_a_warm_worker_finds_the_barrier(place):
    group = place([{"CPU": 1}])
    command = [sys.executable, "-c", "import gcs_client; gcs_client.barrier()"]
    with group.executor() as later:
        with group.executor() as earlier:
            assert earlier.submit(os.getpid).result() == later.submit(os.getpid).result()
        assert later.submit(subprocess.call, command).result() == 0
