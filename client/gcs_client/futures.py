"""Chains futures, and makes them safe to hand to users."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from threading import Thread
from typing import TypeVar

from gcs_common.work.timers import call_later

T = TypeVar("T")
U = TypeVar("U")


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


def in_thread(fn: Callable[[], T]) -> Future[T]:
    """A future of a call that may block for long. It does not delay the program's exit."""
    start: Future[None] = Future()
    future = then(start, lambda _: fn())
    Thread(target=start.set_result, args=[None], name="gcs-call", daemon=True).start()
    return future


class UserFuture(Future[T]):
    """Runs its callbacks on a thread apart, so that they may block, or call the client.

    On the connection's own thread, a callback that waited for a reply would wait for ever.
    """

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda f: call_later(0, partial(fn, f), "gcs-callbacks"))
