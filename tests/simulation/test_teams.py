"""A few seeds of the simulation of teams, and proof that it can fail."""

import pytest

from gcs.core.policy import backfill, reclaim
from gcs.core.policy.allowance import Allowance, Bound
from gcs.core.state.group import Group
from tests.simulation.streams import owed_gang_waits
from tests.simulation.teams import Lab


def test_limits_hold_and_guarantees_arrive_without_a_cycle_of_evictions():
    unseen = {"at its limit", "GUARANTEE"}
    for seed in range(20):
        unseen -= Lab(seed).run(spells=2).seen
        if not unseen:
            break
    assert not unseen


def test_an_owed_gang_gets_past_streams_only_because_it_lends_to_no_guarantee(monkeypatch):
    assert owed_gang_waits(16) > 0
    around = backfill.around
    monkeypatch.setattr(backfill, "around", lambda *arguments: around(*arguments[:4]))
    with pytest.raises(AssertionError, match="starves"):
        owed_gang_waits(16)


def without_limits(rooms):
    return lambda self, bound: {} if bound is Bound.LIMIT else rooms(self, bound)


def always(answer):
    return lambda _: lambda *_: answer


PLANTED = {
    "limits are ignored": ([(Allowance, "rooms", without_limits)], "passed its limit", 0),
    "nothing is reclaimed": ([(reclaim, "borrowers", always(()))], "is owed", 5),
    "anybody is evicted": (
        [(reclaim, "_level", always(0)), (Group, "must_spare", always(False))],
        "cycle",
        2,
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug, monkeypatch):
    changes, symptom, first_seed = PLANTED[bug]
    for owner, name, spoil in changes:
        monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(first_seed, first_seed + 10):
            Lab(seed).run(spells=2)
