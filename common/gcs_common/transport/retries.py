"""When a call is made again, and how long anything waits before it tries or speaks again."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from gcs_common.model.errors import ConnectionRefused, GcsError, Unauthenticated, Unproven

RetryPolicy: TypeAlias = Callable[[GcsError], bool]
"""Says whether to send a call again after its connection failed, or the server was overloaded."""


def never(error: GcsError) -> bool:
    """For a call that is not safe to repeat, or whose request goes out of date."""
    return False


def always(error: GcsError) -> bool:
    """For a call that its owner cancels once the daemon has given the server up."""
    return True


def if_transient(error: GcsError) -> bool:
    """For a call that is safe to repeat."""
    return error.retryable


def while_server_lives(error: GcsError) -> bool:
    """For a call that matters only to one process, which is dead once its port refuses."""
    return error.retryable and not isinstance(error, ConnectionRefused)


def while_token_is_good(error: GcsError) -> bool:
    """For a stream that outlasts any outage, even one in which a stranger has the port."""
    return isinstance(error, Unproven) or not isinstance(error, Unauthenticated)


class Backoff(NamedTuple):
    """Delays that grow by a factor, up to a limit."""

    first: float
    factor: float
    longest: float
    jitter: float = 0
    """The largest part that is cut off a delay at random, so that peers do not act in step."""

    def delay(self, earlier: int) -> float:
        """The delay that follows so many others."""
        full = min(self.first * self.factor ** min(earlier, 64), self.longest)
        return full * (1 - self.jitter * random.random())


class Reminder:
    """Says when to log that something is still waiting: after `first` seconds, then less often."""

    def __init__(self, first: float = 5.0) -> None:
        self._backoff = Backoff(first, 3, 120.0)
        self.reset()

    def reset(self) -> None:
        """Begin a new wait."""
        self._given = 0
        self.began = time.monotonic()
        self.due = self.began + self._backoff.first

    def take(self) -> bool:
        """Whether a reminder is due. If so, the next is set."""
        if (now := time.monotonic()) < self.due:
            return False
        self._given += 1
        self.due = now + self._backoff.delay(self._given)
        return True
