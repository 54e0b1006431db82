"""Seeded cuts of the network, and proof that their checks can fail."""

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
