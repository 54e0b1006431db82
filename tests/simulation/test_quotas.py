"""A few short seeds with quotas, and proof that they can fail."""

import pytest

from gcs.core.policy.allowance import Allowance
from gcs.server.engine.usage import UsageLedger
from tests.simulation.quotas import QuotaSimulation

ACTIONS = 100


def test_limits_hold_and_usage_is_exact_through_crashes():
    unseen = {"reclaimed", "crash", "fail_commit", "freeze", "kill_agent"}
    for seed in range(20):
        unseen -= QuotaSimulation(seed).run(ACTIONS).seen
        if seed >= 2 and not unseen:
            break
    assert not unseen


def stores_late(load):
    """Each point goes with a later commit than its change, so that a crash may part them."""

    def start(ledger, rows, put, now):
        def put_late(*row):
            if late:
                put(*late.pop())
            late.append(row)

        late = []
        load(ledger, rows, put_late, now)

    return start


PLANTED = {
    "usage is stored late": (UsageLedger, "__init__", stores_late, "usage of .* is wrong"),
    "limits are ignored": (Allowance, "rooms", lambda _: lambda *_: {}, "has passed its"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug, monkeypatch):
    owner, name, spoil, symptom = PLANTED[bug]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(20):
            QuotaSimulation(seed).run(ACTIONS)
