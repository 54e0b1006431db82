"""A few seeds in which jobs run, and proof that they can fail."""

import pytest

from gcs.server.jobs.runner import JobRunner
from gcs.server.jobs.table import JobTable
from gcs_common.work import machine
from gcs_common.work.attempt import AttemptTracker
from gcs_protos.v1.job_pb2 import JobAttempt
from tests.simulation.jobs import JobSimulation


def test_records_tell_the_truth_while_every_fault_is_in_play():
    unseen = {f"attempt {name}" for name, number in JobAttempt.Outcome.items() if number}
    unseen |= {fault.__name__ for fault in JobSimulation(0).faults()}
    for seed in range(100):
        unseen -= JobSimulation(seed).run().seen
        if seed >= 3 and not unseen:
            break
    assert not unseen


def never_syncs(save):
    return lambda table, stored, sync=True: save(table, stored, sync=not stored.record.attempts)


PLANTED = {
    "an attempt is not synced": (JobTable, "save", never_syncs, "before its attempt was synced"),
    "an unknown ending is free": (
        machine,
        "_COSTLY",
        lambda costly: costly[:1],
        "restart too many",
    ),
    "a lost node goes unremarked": (
        AttemptTracker,
        "_account_for",
        lambda _: lambda *_: None,
        "not reported|made up|denied",
    ),
    "output is read from its start": (JobRunner, "cursor", lambda _: lambda *_: 0, "out of order"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug, monkeypatch):
    owner, name, spoil, symptom = PLANTED[bug]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(100):
            JobSimulation(seed).run()
