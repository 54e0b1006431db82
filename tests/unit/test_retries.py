"""Which failures are repeated, and at what pace."""

from types import SimpleNamespace

import pytest

from gcs_common.model import errors
from gcs_common.transport import retries


@pytest.mark.parametrize(
    ("kind", "transient", "server_lives", "token_is_good"),
    [
        (errors.Unavailable, True, True, True),
        (errors.DaemonFault, True, True, True),
        (errors.Overloaded, True, True, True),
        (errors.ConnectionRefused, True, False, True),
        (errors.Unproven, False, False, True),
        (errors.Unauthenticated, False, False, False),
    ],
)
def test_policies_go_by_the_type_of_an_error(kind, transient, server_lives, token_is_good):
    error = kind("Connection refused")
    assert retries.if_transient(error) == transient
    assert retries.while_server_lives(error) == server_lives
    assert retries.while_token_is_good(error) == token_is_good


def test_a_backoff_stays_within_its_limit_and_its_jitter():
    backoff = retries.Backoff(1, 2, 10, jitter=0.25)
    assert 3 <= backoff.delay(2) <= 4
    assert 7.5 <= backoff.delay(10**6) <= 10


def test_reminders_come_ever_less_often_until_they_are_reset(monkeypatch):
    now = 0
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: now))
    reminder, given = retries.Reminder(), []
    while (now := now + 1) < 400:
        given += [now] * reminder.take()
    assert given == [5, 20, 65, 185, 305]
    reminder.reset()
    assert reminder.due == 405
