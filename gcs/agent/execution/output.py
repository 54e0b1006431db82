"""Keeps the output of a node's ranks, so that a follower can come back for what it missed."""

import asyncio
import itertools
from collections import deque

from gcs_protos.v1.work_pb2 import Output

WINDOW_BYTES = 2 << 20
"""How far writers may get ahead of a follower."""

_KEPT_BYTES = 16 << 20
_BATCH_BYTES = 1 << 18
_ENTRY_BYTES = 256


class OutputBuffer:
    """The latest output, numbered from 0. Writers wait for a slow follower, not an absent one."""

    def __init__(self, patience: float | None = None) -> None:
        """A follower that acknowledges nothing for `patience` seconds counts as absent."""
        self.changed = asyncio.Event()
        self.end = 0
        self._entries: deque[tuple[int, Output]] = deque()
        """Each with the size of all output before it."""
        self._written = 0
        self._taken: int | None = None
        self._room = asyncio.Event()
        self._patience, self._silent = patience, False

    def append(self, output: Output) -> None:
        """Add output."""
        self._entries.append((self._written, output))
        self.end += 1
        self._written += output.ByteSize() + _ENTRY_BYTES
        self._trim()
        self.changed.set()

    async def room(self) -> None:
        """Wait until the follower is not far behind."""
        while self._taken is not None and self._written - self.offset(self._taken) > WINDOW_BYTES:
            self._room.clear()
            try:
                await asyncio.wait_for(self._room.wait(), self._patience)
            except TimeoutError:
                if not self._room.is_set():
                    self.follow(None)
                    self._silent = True

    def follow(self, cursor: int | None) -> None:
        """Keep everything from a cursor on; None means that nobody follows."""
        self._taken, self._silent = cursor, False
        self._trim()
        self._room.set()

    def acknowledge(self, cursor: int) -> None:
        """Learn that the follower has everything before a cursor."""
        if self._taken is not None or self._silent:
            self.follow(max(cursor, self._taken or 0))

    def read(self, cursor: int) -> tuple[list[Output], int]:
        """One message's worth of output from a cursor, and the cursor after it."""
        batch, start = [], self.end - len(self._entries)
        if cursor < start and self._entries:
            lost = b"(some output of this node was dropped while nobody followed it)\n"
            batch.append(Output(rank=self._entries[0][1].rank, stderr=True, lines=lost))
        unread = list(itertools.islice(reversed(self._entries), max(self.end - cursor, 0)))
        limit = self.offset(cursor) + _BATCH_BYTES
        while unread and unread[-1][0] < limit:
            batch.append(unread.pop()[1])
        return batch, self.end - len(unread)

    def offset(self, cursor: int) -> int:
        """The size of all output before a cursor, or before the oldest that is kept."""
        index = max(cursor - self.end, -len(self._entries))
        return self._entries[index][0] if index < 0 else self._written

    def clear(self) -> None:
        """Drop everything."""
        self._entries.clear()

    def _trim(self) -> None:
        unneeded = self.end if self._taken is None else self._taken
        while self.end - len(self._entries) < min(unneeded, self.end):
            if self._written - self._entries[0][0] <= _KEPT_BYTES:
                return
            self._entries.popleft()
