"""The `concurrent.futures.Executor` of a placement group."""

import asyncio
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self, TypeVar

from gcs_client.work.dispatch import TaskDispatcher
from gcs_common.model.errors import GcsError, SerializationError
from gcs_common.work import pickling, timers

T = TypeVar("T")

_INTERRUPTIONS = (KeyboardInterrupt, asyncio.CancelledError)


class Executor(futures.Executor):
    """Runs functions in a group's bundles. It is thread-safe, and serves `async with` too."""

    def __init__(self, dispatcher: TaskDispatcher, follow: Callable[[], object]) -> None:
        """`follow` keeps the group's record current, and raises in a forked process."""
        self._dispatcher, self._follow = dispatcher, follow
        weakref.finalize(self, timers.call_later, 0, dispatcher.close).atexit = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        """Run `fn(*args, **kwargs)` once its share of a bundle is free."""
        self._follow()
        call: pickling.Payload | Exception
        try:
            call = pickling.dump_call(fn, args, kwargs)
        except SerializationError as error:
            call = error
        return self._dispatcher.submit(call, getattr(fn, "__code__", None) or id(fn))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. Those that were submitted go on, unless they are cancelled."""
        self._dispatcher.close(cancel_futures)
        if wait:
            self._dispatcher.finished.result()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._leaving(error):
            self.shutdown()

    async def __aenter__(self) -> Self:
        await asyncio.wrap_future(self._dispatcher.token)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._leaving(error):
            await asyncio.wrap_future(self._dispatcher.finished)

    @contextmanager
    def _leaving(self, error: BaseException | None) -> Iterator[None]:
        """Ctrl-C does not reach other machines as it would local workers, so pass it on."""
        if isinstance(error, _INTERRUPTIONS):
            self._interrupt()
        try:
            self._dispatcher.close()
            yield
        except _INTERRUPTIONS:
            self._interrupt()
            raise

    def _interrupt(self) -> None:
        self._dispatcher.close(cancel=True)
        self._dispatcher.abort(GcsError("the submitter was interrupted"))
