"""Lets the writes that a loop's tasks make at one moment share a request.

A request is refused whole, so only writes that are seldom refused on their own account may share.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

from gcs_client.futures import then
from gcs_client.session import ClientSession
from gcs_common.transport.calls import same

Item = TypeVar("Item")
Result = TypeVar("Result")

# Enough to spread the cost of a request, and few enough that the daemon starts on the first
# while the tasks make the next.
_ITEMS = 50
ITEM_BYTES = 2048
"""The largest item that may share. A request full of these is within every limit."""


class Batch(Generic[Item, Result]):
    """The items of one request, and what became of them."""

    def __init__(self, send: Callable[[Sequence[Item]], Future[Result]]) -> None:
        self.send = send
        self.loop = asyncio.get_running_loop()
        self.items: list[Item] = []
        self.sent = False
        self.outcome: Future[Result] = Future()
        self._answered = asyncio.Event()
        self.outcome.add_done_callback(self._wake)

    async def result(self) -> Result:
        """Wait for the outcome. Cancelling this leaves the request alone."""
        await self._answered.wait()
        return self.outcome.result()

    def dispatch(self) -> None:
        """Send it. This may be called on any thread."""
        self.sent = True
        try:
            then(self.send(self.items), same, into=self.outcome)
        except Exception as error:
            self.outcome.set_exception(error)

    def _wake(self, _: Future[Result]) -> None:
        with suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
            self.loop.call_soon_threadsafe(self._answered.set)


class Batcher:
    """Fills one request at a time. It leaves before any later call, and before the loop sleeps."""

    def __init__(self, session: ClientSession) -> None:
        self._session = session
        self._latest: Batch[Any, Any] | None = None

    def add(
        self, send: Callable[[Sequence[Item]], Future[Result]], item: Item
    ) -> tuple[Batch[Item, Result], int]:
        """Have `send` called with this item among others. Returns its request, and its index."""
        session, loop = self._session, asyncio.get_running_loop()
        with session.ordered():
            request = self._latest
            if request is None or request.sent or (request.send, request.loop) != (send, loop):
                request = self._latest = Batch(send)
                session.hold(request.dispatch)
                loop.call_soon(session.flush)
            index = len(request.items)
            request.items.append(item)
        if index + 1 >= _ITEMS:
            session.flush()
            time.sleep(0)  # Lets the connection's thread have the interpreter.
        return request, index
