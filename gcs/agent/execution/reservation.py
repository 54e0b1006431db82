"""Keeps a stream of small tasks from passing a larger one for ever."""

import asyncio
import time
from collections.abc import Callable, Mapping

from gcs.agent.execution.bundle import Bundle
from gcs_common.model.quantities import Resources

_FIRST_SECONDS = 2.0


class Reservation:
    """A waiting task's hold on one bundle, once only tasks that passed it are in its way there.

    One of those may be waiting for a task that is held back, so a hold lapses. The next lasts
    twice as long, and in the end outlasts the tasks of any stream.
    """

    def __init__(self, needs: Mapping[Bundle, Resources], on_lapse: Callable[[], object]) -> None:
        self._needs = needs
        self._on_lapse = on_lapse
        self._since = 0.0
        self._seconds = _FIRST_SECONDS
        self._hold: tuple[Bundle, asyncio.TimerHandle] | None = None

    def restart(self) -> None:
        """Let go, and count as passing only what starts from now on."""
        if self._hold is not None:
            self._hold[1].cancel()
        self._hold, self._since, self._seconds = None, time.monotonic(), _FIRST_SECONDS

    def keeps(self, bundle: Bundle) -> bool:
        """Whether a later task, for which this bundle has room, must wait. It may start a hold."""
        if self._hold is None:
            needs = self._needs.get(bundle)
            if needs is None or not bundle.would_have_room(needs, self._since):
                return False
            self._hold = bundle, asyncio.get_running_loop().call_later(self._seconds, self._lapse)
        return self._hold[0] is bundle

    def _lapse(self) -> None:
        self._hold, self._since = None, time.monotonic()
        self._seconds *= 2
        self._on_lapse()
