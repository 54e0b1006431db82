"""A few seeds of the simulation, and proof that it replays and that it can fail."""

import os
import subprocess
import sys

import pytest

from gcs.agent.link import assignments as agent_ledger
from gcs.core import cycle
from gcs.core.lifecycle.reconciler import Reconciler
from gcs.core.queue.unschedulable import Unschedulable
from gcs.core.state import transitions
from gcs.core.state.group import RequestKind
from gcs.core.state.reservations import Reservations
from gcs.server.engine.state import DaemonState
from tests.simulation.simulation import Simulation


def test_nothing_goes_wrong_while_every_fault_and_policy_is_in_play():
    unseen = {"UPGRADE", "DRAIN", "EVICTION", "OVERDUE_REPAIR", "PAUSE", "RESCHEDULING"}
    unseen |= {"TIME_LIMIT", "reservation", "loans"}
    unseen |= {fault.__name__ for fault in Simulation(0).faults()}
    for seed in range(100):
        unseen -= Simulation(seed).run().seen
        if seed >= 10 and not unseen:
            break
    assert not unseen


@pytest.mark.parametrize("kind", [[], ["--jobs"]], ids=["groups", "jobs"])
def test_a_seed_replays_exactly_whatever_the_order_of_sets(request, kind):
    command = [sys.executable, "-m", "tests.simulation", "--seed=1", "--events=1", "--verbose"]
    first, second = (
        subprocess.check_output(
            [*command, *kind],
            cwd=request.config.rootpath,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        ).splitlines()
        for hash_seed in "12"
    )
    assert len(first) > 300 and first == second


def never_syncs(save):
    return lambda state, group: state.changes.groups.setdefault(group, [])


def takes_one_for_all(confirm):
    return lambda reconciler, group, node, _: confirm(reconciler, group, node, {node: None})


def gives_no_grace(give_notice):
    def give(state, group, reason):
        give_notice(state, group, reason)
        group.cache.still_running = set()

    return give


def skips_repairs(candidates):
    return lambda state, r: [] if r.kind is RequestKind.REPAIR else candidates(state, r)


def returns(value):
    return lambda original: lambda *_: value


PLANTED = {
    "a write is not synced": (transitions, "save", never_syncs, "not synced"),
    "a retry is applied again": (
        DaemonState,
        "remember",
        returns(None),
        "is taken|took effect twice",
    ),
    "one confirmation will do": (Reconciler, "_confirm", takes_one_for_all, "before every node"),
    "a lost release is not made up": (agent_ledger, "_kept", returns(None), "overcommit|disagree"),
    "a reservation is not given back": (
        Reservations,
        "_give_back",
        returns(None),
        "leaked|move had reserved",
    ),
    "work gets no grace": (transitions, "give_notice", gives_no_grace, "cut short"),
    "freed capacity wakes nobody": (Unschedulable, "offer", returns(None), "never woken"),
    # The checks after each step use the scheduler's own attempts, so only the oracle can see this.
    "repairs never begin": (cycle, "candidates_to_try", skips_repairs, "is not placed"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug, monkeypatch):
    owner, name, spoil, symptom = PLANTED[bug]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(100):
            Simulation(seed).run()


def test_a_retry_that_waits_out_a_long_stall_takes_effect_once():
    simulation = Simulation(0)
    simulation.lateness = 0
    with simulation.started():
        client, timeline = simulation.clients[0], simulation.timeline
        timeline.run_for(1)
        client.create(1)
        (request,) = [c.request for c in client.line._calls.values() if hasattr(c, "future")]
        timeline.run_for(1)
        simulation.daemon.process.freeze(stall := 2 * simulation.settings.outcome_retention)
        timeline.run_for(1)
        client.call(request, (answers := []).append)
        timeline.run_for(stall)
    assert [group.placement_group_id for group in answers[0].groups] == [
        *simulation.synced_records()
    ]
