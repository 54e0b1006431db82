"""Elects the leader: the holder of an advisory lock, which PostgreSQL frees if it falls silent."""

import math
import threading
import time

from gcs.store.base import Standby, StoreError
from gcs.store.session import DatabaseUrl, PostgresSession

LEASE = 0.5
"""Seconds for which a leader trusts its last renewal. A new leader waits as long to serve."""

# Renewal stops if `check` is not called for this long. Loading a large state takes a while.
_NEGLECT_SECONDS = 60.0
_TRY_LOCK = "SELECT pg_try_advisory_lock('gcs_term'::regclass::oid::int, 1)"


class LeaderLock:
    """The lock, on a session of its own. Once it is taken, a thread renews its lease."""

    def __init__(self, database: DatabaseUrl, timeout: float) -> None:
        self._session = PostgresSession(
            database, f"SET idle_session_timeout = {int(timeout * 1000)}"
        )
        self._timeout = timeout
        self._trusted_until = -math.inf
        self._last_check = math.inf
        self._ended = threading.Event()

    def take(self) -> None:
        """Take the lock and keep it, or raise `Standby`."""
        if self._session.run(_TRY_LOCK, timeout=self._timeout) != [(True,)]:
            raise Standby("this daemon is a standby, and another leads")
        self._last_check = _now()
        threading.Thread(target=self._keep, name="gcs-leadership", daemon=True).start()

    def check(self) -> None:
        """Raise `StoreError` if a successor could be serving."""
        self._last_check = _now()
        # One renewal is enough however slow it is, since it began after the caller's request.
        if self._last_check >= self._trusted_until:
            self._renew()

    def end(self) -> None:
        """Give up the lock."""
        self._ended.set()
        self._session.close()

    def _renew(self) -> None:
        asked = _now()
        try:
            self._session.run("SELECT", timeout=self._timeout)
        except StoreError as error:
            self._trusted_until = -math.inf
            raise StoreError(f"this daemon no longer leads: {error}") from None
        self._trusted_until = asked + LEASE

    def _keep(self) -> None:
        """Renew the lease while the event loop is busy, but not once it seems stuck."""
        while not self._ended.wait(LEASE / 3) and _now() - self._last_check < _NEGLECT_SECONDS:
            try:
                self._renew()
            except StoreError:
                return


def _now() -> float:
    """Unlike `time.monotonic`, this counts the time for which the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
