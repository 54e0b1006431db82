"""The calls that a `Connection` carries, and what each does when the connection breaks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from google.protobuf.message import Message

from gcs_common.model.errors import GcsError

R = TypeVar("R", bound=Message)
T = TypeVar("T")


class Call(ABC, Generic[R]):
    """One RPC. Its methods run on the connection's thread, so they must not block."""

    def __init__(self, request: Message, response_type: type[R]) -> None:
        self.request = request
        self.response_type = response_type
        self.sent = False
        """Whether a server may have seen the request."""

    @property
    def overdue(self) -> bool:
        """Whether it is too late to repeat the call, since its outcome may have been forgotten."""
        return False

    @abstractmethod
    def received(self, response: R) -> None:
        """Take the next response."""

    @abstractmethod
    def interrupted(self, error: GcsError) -> bool:
        """Say whether to make the call again, now that a connection or an attempt has failed."""

    @abstractmethod
    def ended(self, error: GcsError | None) -> None:
        """Learn that the call is over. This is not called for a call that was cancelled."""


class Unary(Call[R], Generic[R, T]):
    """A call that is safe to repeat, and is repeated until `timeout` seconds have passed."""

    def __init__(
        self, request: Message, response_type: type[R], convert: Callable[[R], T], timeout: float
    ) -> None:
        super().__init__(request, response_type)
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._convert = convert
        # The monotonic clock stands still while a laptop sleeps, and the daemon's does not.
        self._deadline = time.time() + timeout

    @property
    def overdue(self) -> bool:
        return time.time() >= self._deadline

    def received(self, response: R) -> None:
        self.future.set_result(self._convert(response))

    def interrupted(self, error: GcsError) -> bool:
        return error.retryable and not self.overdue

    def ended(self, error: GcsError | None) -> None:
        if error is not None and not self.future.done():
            self.future.set_exception(error)
