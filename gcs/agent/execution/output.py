"""Keeps the output of a node's ranks, so that a follower can come back for what it missed."""

import asyncio
import itertools
from collections import deque

from gcs_protos.v1.work_pb2 import Output

_KEPT_BYTES = 16 << 20
_BATCH_BYTES = 1 << 18
_ENTRY_BYTES = 256


class OutputBuffer:
    """The latest output, numbered from 0. Writers wait for a slow follower, not an absent one."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.end = 0
        self._entries: deque[Output] = deque()
        self._size = 0
        self._cursor: int | None = None
        self._room = asyncio.Event()

    def append(self, output: Output) -> None:
        """Add output."""
        self._entries.append(output)
        self.end += 1
        self._size += _size(output)
        self._trim()
        self.changed.set()

    async def room(self) -> None:
        """Wait until the follower is not far behind."""
        while self._size > _KEPT_BYTES:
            self._room.clear()
            await self._room.wait()

    def follow(self, cursor: int | None) -> None:
        """Keep everything from a cursor on; None means that nobody follows."""
        self._cursor = cursor
        self._trim()

    def read(self, cursor: int) -> tuple[list[Output], int]:
        """One message's worth of output from a cursor, and the cursor after it."""
        batch, size = [], 0
        if cursor < (start := self.end - len(self._entries)):
            lost = b"(some output of this node was dropped while nobody followed it)\n"
            batch.append(Output(rank=self._entries[0].rank, stderr=True, lines=lost))
            cursor = start
        unread = list(itertools.islice(reversed(self._entries), max(self.end - cursor, 0)))
        while unread and size < _BATCH_BYTES:
            batch.append(unread.pop())
            size += _size(batch[-1])
        self.follow(cursor := self.end - len(unread))
        return batch, cursor

    def _trim(self) -> None:
        unneeded = self.end if self._cursor is None else self._cursor
        while self._size > _KEPT_BYTES and self.end - len(self._entries) < unneeded:
            self._size -= _size(self._entries.popleft())
        self._room.set()


def _size(output: Output) -> int:
    return output.ByteSize() + _ENTRY_BYTES
