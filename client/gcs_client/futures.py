"""Chains futures, and makes them safe to hand to users."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

log = logging.getLogger("gcs_client")

T = TypeVar("T")
U = TypeVar("U")
_Callbacks: TypeAlias = SimpleQueue[tuple[Callable[[Future[Any]], object], Future[Any]]]


def completed(result: T) -> Future[T]:
    """A future that is done."""
    future: Future[T] = Future()
    future.set_result(result)
    return future


def then(first: Future[T], fn: Callable[[T], U], into: Future[U] | None = None) -> Future[U]:
    """A future of `fn` of another's result, which fails if either does."""
    second = into or Future()
    second.set_running_or_notify_cancel()

    def settle(_: Future[T]) -> None:
        try:
            result = fn(first.result())
        except Exception as error:
            second.set_exception(error)
        else:
            second.set_result(result)

    first.add_done_callback(settle)
    return second


class UserFuture(Future[T]):
    """Runs its callbacks on a thread apart, so that they may block, or call the client.

    On the connection's own thread, a callback that waited for a reply would wait for ever.
    """

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            callbacks = _callbacks(os.getpid())
            super().add_done_callback(lambda done: callbacks.put((fn, done)))


@cache
def _callbacks(pid: int) -> _Callbacks:
    callbacks: _Callbacks = SimpleQueue()

    def run_next() -> None:
        fn, future = callbacks.get()
        try:
            fn(future)
        except BaseException:  # Even sys.exit() must leave this thread to later callbacks.
            log.exception("a future's callback raised")

    def run() -> None:
        while True:
            run_next()

    threading.Thread(target=run, name="gcs-callbacks", daemon=True).start()
    return callbacks
