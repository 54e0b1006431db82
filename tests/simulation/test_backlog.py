"""A few seeds of the simulation of long jobs, and proof that it can fail."""

import pytest

from gcs.core.policy import backfill
from gcs.core.queue.reserver import Reserver
from tests.simulation.backlog import Backlog


def test_every_group_that_could_fit_is_placed_and_no_capacity_idles_in_vain():
    unseen = {"reservation", "loans", "kept off"}
    for seed in range(20):
        unseen -= Backlog(seed).run(hours=6).seen
        if seed >= 1 and not unseen:
            break
    assert not unseen


def never_lends(around):
    return lambda *arguments: around(*arguments)[:1]


PLANTED = {
    "nothing is reserved": (Reserver, "_could_starve", lambda _: lambda *_: False, "starves"),
    "nothing is lent": (backfill, "around", never_lends, "idles"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug, monkeypatch):
    owner, name, spoil, symptom = PLANTED[bug]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(20):
            Backlog(seed).run()
