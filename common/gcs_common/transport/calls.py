"""The calls that a `Connection` carries."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from google.protobuf.message import Message

from gcs_common.model.errors import GcsError
from gcs_common.transport import retries

R = TypeVar("R", bound=Message)
T = TypeVar("T")


class ClientCall(Generic[R]):
    """One RPC, which is repeated as `retry` allows for up to `timeout` seconds.

    Its methods run on the connection's thread, so they must not block.
    """

    def __init__(
        self,
        request: Message,
        response_type: type[R],
        retry: retries.RetryPolicy = retries.never,
        timeout: float = math.inf,
    ) -> None:
        self.request = request
        self.response_type = response_type
        self.sent = False
        """Whether a server may have seen the request."""
        self._retry, self._timeout = retry, timeout
        # The monotonic clock stands still while a laptop sleeps, and the daemon's does not.
        self._since = time.time()

    @property
    def overdue(self) -> bool:
        """Whether it is too late to repeat the call, since its outcome may have been forgotten."""
        return time.time() >= self._since + self._timeout

    def may_repeat(self, error: GcsError) -> bool:
        """Whether to make the call again after this failure."""
        return self._retry(error) and not self.overdue

    def received(self, response: R) -> None:
        """Take the next response."""

    def interrupted(self, error: GcsError) -> None:
        """Learn that the connection failed, or the server was overloaded. A repeat may follow."""

    def ended(self, error: GcsError | None) -> None:
        """Learn that the call is over. This is not called for a call that was cancelled."""


class Unary(ClientCall[R], Generic[R, T]):
    """A call that is safe to repeat, with a future of its converted response."""

    def __init__(
        self, request: Message, response_type: type[R], convert: Callable[[R], T], timeout: float
    ) -> None:
        super().__init__(request, response_type, retries.if_transient, timeout)
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._convert = convert

    def received(self, response: R) -> None:
        self.future.set_result(self._convert(response))

    def ended(self, error: GcsError | None) -> None:
        if error is not None and not self.future.done():
            self.future.set_exception(error)


class Download(Unary[R, R]):
    """A read whose response comes in parts. It starts again if it is cut off."""

    def __init__(self, request: Message, response_type: type[R], timeout: float) -> None:
        super().__init__(request, response_type, same, timeout)
        self._whole: R | None = None

    def received(self, response: R) -> None:
        if self._whole is None:
            self._whole = response
        else:
            self._whole.MergeFrom(response)

    def interrupted(self, error: GcsError) -> None:
        self._whole = None

    def ended(self, error: GcsError | None) -> None:
        if error is None:
            self.future.set_result(self._whole or self.response_type())
        super().ended(error)


def _ignore(_: object) -> None:
    pass


class Stream(ClientCall[R]):
    """A call that reports to callbacks. Its `timeout` counts from its latest response."""

    def __init__(
        self,
        request: Message,
        response_type: type[R],
        retry: retries.RetryPolicy = retries.never,
        timeout: float = math.inf,
        *,
        on_response: Callable[[R], object] = _ignore,
        on_interruption: Callable[[GcsError], object] = _ignore,
        on_end: Callable[[GcsError | None], object] = _ignore,
    ) -> None:
        super().__init__(request, response_type, retry, timeout)
        self._on_response = on_response
        self._on_interruption = on_interruption
        self._on_end = on_end

    def received(self, response: R) -> None:
        self._since = time.time()
        self._on_response(response)

    def interrupted(self, error: GcsError) -> None:
        self._on_interruption(error)

    def ended(self, error: GcsError | None) -> None:
        self._on_end(error)


def same(response: T) -> T:
    """The conversion that leaves a response as it is."""
    return response
