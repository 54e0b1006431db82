"""Passes a stream's items from the connection's thread to a reader."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from gcs_common.model.errors import GcsError

T = TypeVar("T")


class Feed(Generic[T]):
    """Items for one reader, who takes them with `for`, `async for` or `get`."""

    def __init__(self) -> None:
        self.close: Callable[[], object] = lambda: None
        """Stops whatever fills the feed. A loop that ends calls this."""
        self._items: SimpleQueue[T | GcsError | None] = SimpleQueue()
        self._wake: Callable[[], object] = lambda: None

    def put(self, item: T | GcsError | None) -> None:
        """Add an item. An error ends the feed and is raised to the reader; None ends it well."""
        self._items.put(item)
        with suppress(RuntimeError):  # The reader's event loop has closed.
            self._wake()

    def get(self, timeout: float | None = None) -> T | None:
        """The next item, or None at the end. Raises `TimeoutError` if none comes in time."""
        try:
            item = self._items.get(timeout=timeout)
        except Empty:
            raise TimeoutError from None
        if isinstance(item, GcsError):
            raise item
        return item

    def __iter__(self) -> Iterator[T]:
        try:
            while (item := self.get()) is not None:
                yield item
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[T]:
        arrived = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        try:
            while True:
                while self._items.empty():
                    await arrived.wait()
                    arrived.clear()
                if (item := self.get()) is None:
                    return
                yield item
        finally:
            self.close()
