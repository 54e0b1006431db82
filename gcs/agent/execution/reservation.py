"""Keeps a stream of small tasks from passing a larger one for ever."""

import asyncio
import time
from collections.abc import Callable, Mapping

from gcs.agent.execution.bundle import LocalBundle
from gcs_common.model.quantities import Resources

_FIRST_SECONDS = 2.0


class BundleReservation:
    """Reserves a bundle for a waiting task, once only later tasks are in its way there.

    One of those may itself be waiting for a task that is held back, so a reservation expires. The
    next lasts twice as long, and in the end outlasts the tasks of any stream.
    """

    def __init__(
        self, needs: Mapping[LocalBundle, Resources], on_expiry: Callable[[], object]
    ) -> None:
        self._needs = needs
        self._on_expiry = on_expiry
        self._since = 0.0
        self._seconds = _FIRST_SECONDS
        self._reserved: tuple[LocalBundle, asyncio.TimerHandle] | None = None

    def restart(self) -> None:
        """Let go, and count as passing only what starts from now on."""
        if self._reserved is not None:
            self._reserved[1].cancel()
        self._reserved, self._since, self._seconds = None, time.monotonic(), _FIRST_SECONDS

    def keeps(self, bundle: LocalBundle) -> bool:
        """Whether a later task, for which this bundle has room, must wait. It may reserve it."""
        if self._reserved is None:
            needs = self._needs.get(bundle)
            if needs is None or not bundle.would_have_room(needs, self._since):
                return False
            expiry = asyncio.get_running_loop().call_later(self._seconds, self._expire)
            self._reserved = bundle, expiry
        return self._reserved[0] is bundle

    def _expire(self) -> None:
        self._reserved, self._since = None, time.monotonic()
        self._seconds *= 2
        self._on_expiry()
