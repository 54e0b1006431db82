"""Answers long reads a slice at a time, so that any number of them holds up no other caller."""

from collections import deque
from functools import partial

from gcs.core.slicing import Sliced
from gcs.server.auth.access import Call
from gcs.server.engine.loop import Loop, on_behalf_of


class LongReads:
    """One read is under way at a time, and the connections that have some take turns."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._by_peer: dict[str, deque[tuple[Call, Sliced[None]]]] = {}

    def answer(self, call: Call, work: Sliced[None]) -> None:
        """Queue the work that answers a call. It sees only committed state."""
        if not self._by_peer:
            self._loop.submit(partial(self._loop.start, self._answer_all()))
        self._by_peer.setdefault(call.peer, deque()).append((call, work))

    def _answer_all(self) -> Sliced[None]:
        while self._by_peer:
            # The very first slice runs among events whose changes are not yet committed.
            yield
            peer = next(iter(self._by_peer))
            yield from on_behalf_of(*self._by_peer[peer].popleft())
            if rest := self._by_peer.pop(peer):
                self._by_peer[peer] = rest
