"""The `concurrent.futures.Executor` of a placement group."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager
from itertools import islice
from numbers import Integral
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, cast

from gcs_client.work.dispatch import TaskDispatcher
from gcs_common.model.arguments import wrong_type
from gcs_common.model.errors import GcsError, SerializationError
from gcs_common.work import pickling, timers

T = TypeVar("T")

_SMALL_FUNCTION_BYTES = 8 << 10
"""Up to this size, a copy in each task costs less than a further word with each node."""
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
        if not isinstance(fn, _Mapped):
            return self._dispatcher.submit(
                _attempt(pickling.dump_call, fn, args, kwargs), _kind(fn)
            )
        if isinstance(fn.pickled, SerializationError):
            return self._dispatcher.submit(fn.pickled, fn.kind)
        if fn.pickled.image.size <= _SMALL_FUNCTION_BYTES:
            return self._dispatcher.submit(_attempt(pickling.dump_call, fn.func, args, {}), fn.kind)
        return self._dispatcher.submit(_attempt(pickling.dump_arguments, args), fn.kind, fn.pickled)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """As the built-in `map`, with one task for every `chunksize` items.

        A large function is pickled once and sent to each node once. Each task has its own copy.
        """
        if not isinstance(chunksize, Integral) or chunksize < 1:
            raise wrong_type(chunksize, "a whole number, 1 or more", "chunksize")
        kind = (_kind(fn), chunksize)
        if chunksize == 1:
            return super().map(_Mapped(fn, kind), *iterables, timeout=timeout, **options)
        items = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(items, chunksize)), [])
        return _flatten(super().map(_Mapped(_each(fn), kind), chunks, timeout=timeout, **options))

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


class _Mapped(Generic[T]):
    """The function of a `map`, which the base class passes to `submit` with each item."""

    def __init__(self, fn: Callable[..., T], kind: Hashable) -> None:
        self.func, self.kind = fn, kind
        self.pickled = _attempt(pickling.PickledFunction, fn)

    def __call__(self, *args: Any) -> T:
        return self.func(*args)


def _attempt(dump: Callable[..., T], *arguments: Any) -> T | SerializationError:
    """What cannot be pickled fails its task, and not the call that submits it."""
    try:
        return dump(*arguments)
    except SerializationError as error:
        return error


def _kind(fn: Callable[..., object]) -> Hashable:
    return getattr(fn, "__code__", None) or id(fn)


def _each(fn: Callable[..., Any]) -> Callable[[list[tuple[Any, ...]]], list[Any]]:
    """A function of a chunk. It is pickled by value, so workers import nothing of the client."""

    def result_of(args: tuple[Any, ...]) -> Any:
        if isinstance(result := fn(*args), Coroutine):
            from asyncio import run

            return run(result)
        return result

    return lambda chunk: [result_of(args) for args in chunk]


def _flatten(chunks: Iterator[list[T]]) -> Iterator[T]:
    """Closing this cancels the chunks that have not started, as with any `map`."""
    with closing(cast(Generator[list[T], None, None], chunks)):
        for chunk in chunks:
            yield from chunk
