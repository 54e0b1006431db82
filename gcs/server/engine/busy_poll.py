"""Keeps the event loop awake for a moment after a commit, when an answer to it is likely."""

import asyncio
import os

from gcs.server.engine import clock
from gcs.server.engine.loop import Observer
from gcs.server.engine.state import Commit


class BusyPoll(Observer):
    """Waking an idle core is slow: without this, a cycle of single calls takes 9-12% longer."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until: float | None = None

    def committed(self, commit: Commit) -> None:
        if commit.groups:
            self.stay_awake()

    def stay_awake(self) -> None:
        """Poll for the set time from now."""
        if self._seconds:
            if self._until is None:
                asyncio.get_running_loop().call_soon(self._poll)
            self._until = clock.now() + self._seconds

    def _poll(self) -> None:
        if self._until is not None and clock.now() < self._until:
            asyncio.get_running_loop().call_soon(self._give_way)
        else:
            self._until = None

    def _give_way(self) -> None:
        os.sched_yield()
        self._poll()
