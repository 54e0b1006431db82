"""Seeded cuts of the network, and proof that their checks can fail."""

import itertools
import math

import pytest

from gcs.server.liveness.peers import Peers
from tests.simulation.cuts import SHAPES, CutSimulation
from tests.simulation.machines import FencedAgent


def test_in_100_cuts_no_gang_runs_twice_at_once_and_no_work_is_frozen_without_cause():
    unseen = {*SHAPES, "failover", "meanwhile restart", "replaced while frozen", "THAWED"}
    for seed in range(100):
        unseen -= CutSimulation(seed).run().seen
    assert not unseen


def test_without_fencing_a_gang_runs_twice():
    with pytest.raises(AssertionError, match="two incarnations"):
        for seed in range(100):
            CutSimulation(seed, fenced=False).run()


def three_machines():
    """A cluster whose daemon has a machine of its own."""
    every = map(CutSimulation, itertools.count())
    return next(s for s in every if len(s.machines) == 3 and s.home not in s.machines)


def test_most_nodes_are_given_up_at_once_only_after_the_partition_timeout():
    def script(cluster):
        cluster._cut(cluster.machines, ["both ways"])
        cluster._pass(cluster.settings.partition_timeout - 5)
        assert len(cluster.daemon.auditor.nodes) == len(cluster.agents)
        cluster._pass(10)
        assert not cluster.daemon.auditor.nodes
        for record in cluster._live().values():
            assert "may be running still" in record.history[-1].cause
        for agent in cluster.agents:  # They turn out to have been switched off.
            agent.process.kill()
        cluster.agents, cluster.ranks, cluster._sizes = [], {}, []

    three_machines().run(script)


def drain_a_node_that_rightly_runs_on(cluster):
    busy = cluster._busy_agent()
    left = next(machine for machine in cluster.machines if machine is not busy.machine)
    cluster._cut([machine for machine in cluster.machines if machine is not left], ["both ways"])
    cluster._pass(20)
    cluster._see("meanwhile drain")
    cluster._drain(busy)
    cluster._pass(70)


def test_a_job_that_is_drained_off_a_silent_node_waits_until_that_has_heard(monkeypatch):
    three_machines().run(drain_a_node_that_rightly_runs_on)
    monkeypatch.setattr(Peers, "informed_until", lambda *_: math.inf)
    with pytest.raises(AssertionError, match="two incarnations"):
        three_machines().run(drain_a_node_that_rightly_runs_on)


@pytest.mark.parametrize("machines", [1, 3])
def test_a_connection_that_silently_dies_is_replaced_before_work_is_frozen(machines):
    def script(cluster):
        cluster.spared = cluster.agents
        cluster._busy_agent().line.stream.forget()

    every = map(CutSimulation, itertools.count())
    for cluster in itertools.islice((s for s in every if len(s.machines) == machines), 4):
        cluster.run(script)


async def no_answer(*_):
    return None


def late(agent):
    return agent.machine.clock() - agent.deadline - 4


PLANTED = {
    "work freezes late": (FencedAgent, "frozen_for", property(late), "two incarnations"),
    "the daemon heeds no peers": (Peers, "may_be_running", lambda *_: False, "two inc|restarted"),
    "peers never answer": (FencedAgent, "ask", no_answer, "frozen without cause"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug, monkeypatch):
    *where, symptom = PLANTED[bug]
    monkeypatch.setattr(*where)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(100):
            CutSimulation(seed).run()
