"""Lets the writes that a loop's tasks make at one moment share a request."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from gcs_protos.errors import AlreadyExists, InvalidArgument, PermissionDenied

Item = TypeVar("Item")
Result = TypeVar("Result")

# Enough to spread the cost of a request, and few enough that the daemon starts on the first
# while the tasks make the next.
_ITEMS = 50


class _Request(Generic[Item, Result]):
    def __init__(self, send: Callable[[Sequence[Item]], Future[Result]]) -> None:
        self.send = send
        self.items: list[Item] = []
        self.outcome: Future[Result] | None = None
        self.answered = asyncio.Event()

    def depart(self) -> Future[Result]:
        """Send it, unless that has been done."""
        if self.outcome is None:
            try:
                self.outcome = self.send(self.items)
            except Exception as error:
                self.outcome = Future()
                self.outcome.set_exception(error)
            asyncio.wrap_future(self.outcome).add_done_callback(self._arrive)
        return self.outcome

    def _arrive(self, answer: asyncio.Future[Result]) -> None:
        answer.exception()  # Or asyncio would log that nobody had looked.
        self.answered.set()


class Sharing:
    """The request that is being filled on each loop. It leaves before the loop next sleeps."""

    def __init__(self) -> None:
        self._filling: dict[asyncio.AbstractEventLoop, _Request[Any, Any]] = {}

    async def write(
        self,
        send: Callable[[Sequence[Item]], Future[Result]],
        items: Sequence[Item],
        abandon: Callable[[Future[Result], slice], object] | None = None,
    ) -> tuple[Result, slice]:
        """Have `send` called with these items among others. Returns its result, and their place.

        `abandon` is given the same two if the caller is cancelled.
        """
        request = self._request_for(send, len(items))
        while True:
            place = slice(len(request.items), len(request.items) + len(items))
            request.items += items
            try:
                if len(request.items) >= _ITEMS:
                    request.depart()
                    time.sleep(0)  # Lets the connection's thread have the interpreter.
                await request.answered.wait()
                return request.depart().result(), place
            except asyncio.CancelledError:
                if abandon is not None:
                    abandon(request.depart(), place)
                raise
            except (InvalidArgument, AlreadyExists, PermissionDenied):
                if len(request.items) == len(items):
                    raise
            # A refused request has changed nothing, and the fault may be another caller's.
            request = _Request(send)
            asyncio.get_running_loop().call_soon(request.depart)

    def _request_for(
        self, send: Callable[[Sequence[Item]], Future[Result]], count: int
    ) -> _Request[Item, Result]:
        loop = asyncio.get_running_loop()
        if (request := self._filling.get(loop)) is None:
            loop.call_soon(lambda: self._filling.pop(loop).depart())
        elif not request.outcome and request.send == send and len(request.items) + count <= _ITEMS:
            return request
        else:
            request.depart()
        request = self._filling[loop] = _Request(send)
        return request
