"""Holds an executor's tasks until a node has room, and decides what follows each failure."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial

from gcs_client.submission import Needs
from gcs_client.work.routes import Attempt, Route
from gcs_client.work.routing import Routing, has_room
from gcs_client.work.tasks import TaskFuture, TaskState
from gcs_common.model.errors import GcsError, NodeLost, TryAgain, Unauthenticated
from gcs_common.transport.retries import Backoff, Reminder
from gcs_common.transport.trust import Token
from gcs_common.work import timers
from gcs_common.work.nodes import ANSWER_SECONDS, UNREACHABLE_SECONDS
from gcs_common.work.pickling import PART_BYTES, Payload, PickledFunction
from gcs_common.work.runs import Path
from gcs_common.work.view import GroupView
from gcs_protos.v1.work_pb2 import Ending, Folder

log = logging.getLogger("gcs_client")

_AHEAD_SECONDS = 0.01
"""How much work is sent ahead to each worker, so that it does not wait for the network."""
_MOST_AHEAD = 128
_KINDS = 1024
_TRY_AGAIN_BACKOFF = Backoff(0.05, 2, 5.0, jitter=0.25)
_DEFERRALS_PER_REPORT = 12
_CHECK_SECONDS = 1.0
_FIRST_REPORT = 2.0


class TaskDispatcher:
    """The working part of an executor. No call to the daemon is made for any task."""

    def __init__(
        self,
        view: GroupView,
        token: Future[Token],
        cwd: Folder,
        workdir: Path | None,
        needs: Needs,
        max_retries: int,
        explain: Callable[[], object],
    ) -> None:
        self.lock = threading.RLock()
        self.finished: Future[None] = Future()
        """Done once it is closed and no task is left."""
        self.finished.set_running_or_notify_cancel()
        self._view = view
        self._max_retries = max_retries
        self._explain = explain
        self._routing = Routing(self, view, token, cwd, workdir, needs)
        self._answered = threading.Condition(self.lock)
        self._numbers = itertools.count()
        self._tasks: set[TaskFuture] = set()
        self._waiting: list[tuple[int, TaskFuture]] = []
        self._released: dict[Attempt, Exception] = {}
        """Attempts whose bundle was released, until the daemon's news says why."""
        self._seconds: dict[Hashable, float] = {}
        self._closed = False
        self._error: GcsError | None = None
        self._refusal_logged: GcsError | None = None
        self._checking = False
        self._reachable = 0.0
        self._stall = Reminder(_FIRST_REPORT)
        self.token = token
        token.add_done_callback(self._start)

    def submit(
        self, call: Payload | Exception, kind: Hashable, function: PickledFunction | None = None
    ) -> TaskFuture:
        """Take a pickled call or a function's arguments, or why they could not be pickled."""
        with self.lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            task = TaskFuture(next(self._numbers), kind, self._answered, self._forget)
            self._tasks.add(task)
            if isinstance(call, Exception):
                task.settle(error=call)
            else:
                task.call, task.function = call, function
                self._enqueue(task)
            return task

    def close(self, cancel: bool = False) -> None:
        """Take no more tasks, and perhaps cancel those that have not started."""
        with self.lock:
            self._closed = True
            for task in list(self._tasks) if cancel else ():
                task.unwanted = True
                task.advance(task.state)
            self._finish_if_idle()

    def abort(self, error: GcsError) -> None:
        """Fail every task, now and from now on, and end those that run."""
        with self.lock:
            self._error = self._error or error
            self._routing.close(error)
            self._waiting.clear()
            self._released.clear()
            for task in list(self._tasks):
                task.settle(error=error)

    def fill(self, only: Route | None = None) -> None:
        """Send waiting tasks, oldest first, for as long as there is room."""
        while self._waiting:
            task = self._waiting[0][1]
            if task.state is TaskState.WAITING:
                depth = self._depth(task)
                route = only or self._routing.pick(depth)
                if route is None or not has_room(route, depth):
                    break
                if task.function is not None and route.functions.lacks(task.function):
                    if self._routing.coming_slots() >= len(self._waiting):
                        break
                    route.send_function(task.function)
                    continue
                route.send(task, depth > 1, self._routing.epoch)
                self._stall.reset()
            heapq.heappop(self._waiting)
        if self._waiting and not self._checking:
            self._checking = True
            self._reachable = time.monotonic()
            self._stall.reset()
            timers.call_later(_CHECK_SECONDS, self._check)

    def declined(self, task: TaskFuture) -> None:
        """See `Sender`."""
        self._seconds.pop(task.kind, None)
        task.advance(TaskState.WAITING)
        self._enqueue(task)

    def returned(self, task: TaskFuture, result: object, seconds: float) -> None:
        """See `Sender`."""
        if len(self._seconds) > _KINDS:
            self._seconds.clear()
        usual = self._seconds.get(task.kind, seconds)
        self._seconds[task.kind] = usual + (seconds - usual) / 8
        task.settle(result)

    def failed(self, attempt: Attempt, error: Exception, ending: Ending | None) -> None:
        """See `Sender`."""
        task = attempt.task
        task.advance(TaskState.STARTED)
        if isinstance(error, TryAgain) and ending is not None:
            self._defer(task, error)
            return
        if ending is not None:
            self._routing.report_death(ending.rank, f"the task of rank {ending.rank} failed")
        else:
            rank = attempt.node.claims[0].bundle_index
            self._routing.report_death(rank, f"the node of rank {rank} was lost")
        if ending and ending.kind == Ending.RELEASED and attempt.epoch == self._routing.epoch:
            self._released[attempt] = error
            timers.call_later(ANSWER_SECONDS, partial(self._resolve, attempt))
        elif ending and ending.kind == Ending.RAISED:
            task.settle(error=error)
        else:
            self._retry(task, error)

    def _start(self, token: Future[Token]) -> None:
        """Begin to follow the group, now that its nodes can be called."""
        if isinstance(error := token.exception(), GcsError):
            self.abort(error)
            return
        self._view.subscribe(self._follow)
        if self.finished.done():
            self._view.unsubscribe(self._follow)
        elif not self._view.fresh:
            timers.call_later(ANSWER_SECONDS, self._view.freshen)

    def _enqueue(self, task: TaskFuture) -> None:
        if task.state is not TaskState.WAITING:
            return
        if error := self._error or self._routing.refusal:
            if error is not self._error and error is not self._refusal_logged:
                self._refusal_logged = error
                log.warning("%s", error)
            task.settle(error=error)
            return
        heapq.heappush(self._waiting, (task.number, task))
        first = self._waiting[0][1]
        # With more tasks behind it, a function may be worth sending to a further node.
        if first is task or first.state is not TaskState.WAITING or first.function is not None:
            self.fill()

    def _depth(self, task: TaskFuture) -> int:
        """How many such tasks each worker may be given at once."""
        if (seconds := self._seconds.get(task.kind)) is None:
            return 1
        ahead = min(_AHEAD_SECONDS / (seconds + 1e-9), PART_BYTES / task.call.size, _MOST_AHEAD)
        return max(int(ahead), 1)

    def _retry(self, task: TaskFuture, error: Exception) -> None:
        if isinstance(error, GcsError) and error.retryable and task.retries < self._max_retries:
            task.retries += 1
            task.submit_time = time.time()
            self.declined(task)
        else:
            task.settle(error=error)

    def _defer(self, task: TaskFuture, error: TryAgain) -> None:
        def enqueue() -> None:
            with self.lock:
                self._enqueue(task)

        delay = _TRY_AGAIN_BACKOFF.delay(task.deferrals)
        task.deferrals += 1
        if task.deferrals % _DEFERRALS_PER_REPORT == 0:
            log.warning("a task has raised TryAgain %d times: %s", task.deferrals, error)
        task.advance(TaskState.WAITING)
        timers.call_later(delay, enqueue)

    def _resolve(self, attempt: Attempt) -> None:
        with self.lock:
            if error := self._released.pop(attempt, None):
                self._retry(attempt.task, error)

    def _follow(self) -> None:
        view = self._view
        if isinstance(view.error, Unauthenticated):
            # A restore voids every token, and must not cost the work that is under way.
            with self.lock:
                self._error = self._error or view.error
                self._refuse_waiting()
            return
        if view.error is not None:
            self.abort(view.error)
            return
        with self.lock:
            if self.finished.done() or self._error:
                return
            self._routing.follow(view.record)
            for attempt in [a for a in self._released if a.epoch != self._routing.epoch]:
                self._resolve(attempt)
            if self._routing.refusal is not None:
                self._refuse_waiting()
            self.fill()

    def _check(self) -> None:
        """While tasks wait and none runs, say why, and give up on nodes that cannot be reached."""
        with self.lock:
            self.fill()
            self._checking = bool(self._waiting)
            if not self._waiting:
                return
            timers.call_later(_CHECK_SECONDS, self._check)
            now, routes = time.monotonic(), self._routing.routes.values()
            if not (trouble := self._routing.trouble()):
                self._reachable = now
            elif now - self._reachable > UNREACHABLE_SECONDS:
                for _, task in self._take_waiting():
                    task.settle(error=NodeLost(trouble))
            if any(route.attempts or route.functions.sending for route in routes):
                self._stall.reset()
            if not self._waiting or not self._stall.take():
                return
            placed = any(route.slots for route in routes)
        self._report(now - self._stall.began, trouble, placed)

    def _report(self, stalled: float, trouble: str | None, placed: bool) -> None:
        record = self._view.record
        if trouble:
            cause = trouble
        elif not placed:
            cause = f"the group is {record.State.Name(record.state)}, and has no bundle for them"
        elif record.HasField("notice"):
            cause = "the group is about to move or pause"
        else:
            cause = "other work is using the bundles"
        name = record.name or record.placement_group_id
        log.warning("tasks for group %s have been waiting for %.0f s: %s", name, stalled, cause)
        if not placed:
            self._explain()

    def _refuse_waiting(self) -> None:
        for _, task in self._take_waiting():
            self._enqueue(task)

    def _take_waiting(self) -> list[tuple[int, TaskFuture]]:
        waiting, self._waiting = self._waiting, []
        return waiting

    def _forget(self, task: TaskFuture) -> None:
        self._tasks.discard(task)
        self._finish_if_idle()

    def _finish_if_idle(self) -> None:
        if self._closed and not self._tasks and not self.finished.done():
            self.finished.set_result(None)
            self._view.unsubscribe(self._follow)
            self._waiting.clear()
            self._routing.close(GcsError("the executor was shut down"))
