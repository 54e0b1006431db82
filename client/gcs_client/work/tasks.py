"""A task as its submitter sees it: a future, and the attempts to fulfil it."""

import threading
import time
from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import Any

from gcs_client.futures import UserFuture
from gcs_common.work.nodes import ANSWER_SECONDS
from gcs_common.work.pickling import Payload, PickledFunction

_NOTHING = Payload()


class TaskState(Enum):
    """How far a task has got."""

    WAITING = auto()
    SENT = auto()
    """A node has it, and may yet decline it."""
    STARTED = auto()
    OVER = auto()


class TaskFuture(UserFuture[Any]):
    """Its fields are guarded by its dispatcher's lock, on which `answered` is a condition.

    The base class is never told that it runs, since a task that is declined or retried can be
    cancelled again.
    """

    def __init__(
        self,
        number: int,
        kind: Hashable,
        answered: threading.Condition,
        on_over: Callable[["TaskFuture"], object],
    ) -> None:
        super().__init__()
        self.number = number
        self.call = _NOTHING
        self.function: PickledFunction | None = None
        """If it has one, `call` is only the arguments."""
        self.kind = kind
        """Tasks of one kind are expected to take about as long."""
        self.state = TaskState.WAITING
        self.submit_time = time.time()
        self.retries = 0
        self.deferrals = 0
        self.unwanted = False
        """Whether to cancel it if a node declines it."""
        self._answered = answered
        self._on_over = on_over

    def running(self) -> bool:
        return self.state in (TaskState.SENT, TaskState.STARTED)

    def cancel(self) -> bool:
        """Cancel the task unless it has started. That can take a word with its node to know."""
        with self._answered:
            self.unwanted = True
            self._answered.wait_for(lambda: self.state is not TaskState.SENT, ANSWER_SECONDS)
            self.unwanted = False
            if self.state is TaskState.WAITING and super().cancel():
                self.set_running_or_notify_cancel()
                self._finish()
            return self.cancelled()

    def advance(self, state: TaskState) -> None:
        """Record a node's answer."""
        self.state = state
        if self.unwanted:
            if state is TaskState.WAITING:
                self.cancel()
            self._answered.notify_all()

    def settle(self, result: object = None, error: BaseException | None = None) -> None:
        """Fulfil the future, unless it has been."""
        if self.state is not TaskState.OVER:
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)
            self._finish()

    def _finish(self) -> None:
        self.call, self.function = _NOTHING, None
        self.advance(TaskState.OVER)
        self._on_over(self)
