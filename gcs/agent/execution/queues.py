"""Runs the tasks of one submitter, each in a share of a bundle and on a warm worker.

Tasks wait with their submitter, where they can be cancelled or sent to another node and are safe
from the loss of this one. So a task whose share is not free is declined, and its queue waits for a
turn: a share that is held for a moment while the submitter is asked to send a task again. Only
brief tasks wait here, which keeps a worker fed.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from gcs.agent.execution import environment
from gcs.agent.execution.bundle import LocalBundle, Share
from gcs.agent.execution.files import roster_file
from gcs.agent.execution.process import has_failed, not_started
from gcs.agent.execution.reservation import BundleReservation
from gcs.agent.execution.runtime import GroupRuntime, Submission
from gcs.agent.execution.task import DECLINED, TaskRun
from gcs.agent.execution.workers import Worker
from gcs.rpc import Call
from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_common.model.quantities import parse_resources
from gcs_common.work import shares
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Ending

_TICK = 0.02
_SHORTEST_TURN = 0.1
_LONGEST_TURN = 1.6
_GATHER_SECONDS = 0.002


class TaskQueue:
    """Tasks of one shape, for some of a group's bundles."""

    def __init__(
        self, runtime: GroupRuntime, call: Call[Any], request: pb.OpenQueueRequest
    ) -> None:
        asked = parse_resources(request.resources, "resources")
        self.bundles = runtime.bundles_at(request.bundles)
        self._needs = {bundle: shares.taken(asked, bundle.resources) for bundle in self.bundles}
        for bundle, needs in self._needs.items():
            if not shares.slots(needs, bundle.resources):
                raise InvalidArgument(f"resources: are more than bundle {bundle.index} has")
        self._runtime = runtime
        self._call = call
        self._request = request
        setting = request.setting
        self._folder = runtime.task_folder(request.cwd, setting.roster.token)
        self._roster = roster_file(setting.roster)
        origin = (*setting.python_path, setting.edit_time, setting.python_version, self._folder)
        self._worker_keys = {
            bundle: (environment.thread_count(needs), origin)
            for bundle, needs in self._needs.items()
        }
        """A worker is reused only if it was started with the same threads, code and folder."""
        self._loop = asyncio.get_running_loop()
        self._tasks: deque[TaskRun] = deque()
        self._reservation = BundleReservation(self._needs, runtime.dispatch)
        self._running = 0
        self._unannounced: set[TaskRun] = set()
        """Running tasks whose submitter has yet to be told that they have started."""
        self._answers: list[tuple[TaskRun, Ending]] = []
        self._progressed = False
        self._tick: asyncio.TimerHandle | None = None
        self._wants_turn = False
        self._turn_seconds = _SHORTEST_TURN
        self._turn: tuple[Share, asyncio.TimerHandle] | None = None
        if replaced := runtime.submissions.get(request.queue_id):
            replaced.evict()
        runtime.submissions[request.queue_id] = self
        call.on_close(self._folder.use())
        call.on_close(self._close)
        call.send(b"")

    def submit(self, call: Call[Any], request: pb.RunTaskRequest) -> None:
        """Start a task, keep it for a moment, or decline it."""
        if self._wants_turn:
            call.finish(DECLINED)
            return
        task = TaskRun(call, request)
        if share := self._use_turn():
            self._turn_seconds = _SHORTEST_TURN
            self._start(task, share)
        else:
            self._tasks.append(task)
            if len(self._tasks) == 1:
                self._reservation.restart()
                self._runtime.wait(self)
                self._runtime.dispatch()
            if self._tasks and (request.remaining or not request.brief):
                self._decline()
        if self._tick is None:
            self._tick = self._loop.call_later(_TICK, self._on_tick)

    def advance(self, ahead: Sequence[Submission]) -> bool:
        """Start the next task, or hold a share while the submitter is told of its turn."""
        if not self._folder.ready:
            return False
        free = [bundle for bundle, needs in self._needs.items() if bundle.has_room(needs)]
        if not (free := [b for b in free if not any(other.keeps(b) for other in ahead)]):
            return False
        bundle = free[0] if len(free) == 1 else min(free, key=lambda b: shares.tightness(b.free))
        share = bundle.take(self._needs[bundle])
        task = self._tasks.popleft() if self._tasks else None
        self._runtime.stop_waiting(self)
        self._reservation.restart()
        if self._tasks:
            self._runtime.wait(self)
        if task is not None:
            self._start(task, share)
        else:
            self._wants_turn = False
            self._turn = (share, self._loop.call_later(self._turn_seconds, self._waive_turn))
            self._call.send(b"")
        return True

    def keeps(self, bundle: LocalBundle) -> bool:
        """See `Submission`."""
        return self._reservation.keeps(bundle)

    def notice_changed(self) -> None:
        """Give up a turn, which would let a task start under notice."""
        self._waive_turn()

    def evict(self) -> None:
        """Close the queue. Tasks that have started go on, unless their own bundle is gone."""
        self._call.fail(FailedPrecondition("the queue's bundles have changed"))

    def _start(self, task: TaskRun, share: Share) -> None:
        bundle, key, began = share.bundle, self._worker_keys[share.bundle], time.monotonic()
        task.rank = bundle.index
        function = self._runtime.functions.get(task.request.function_id)
        if task.request.function_id and (function is None or function.remaining):
            # It went with a broken connection, which its submitter knows by now.
            bundle.give_back(share)
            task.call.finish(DECLINED)
            self._call.send(b"")
            self._loop.call_soon(self._runtime.dispatch)
            return
        try:
            worker = bundle.take_worker(key, share) or self._spawn(share)
        except Exception as error:
            bundle.give_back(share)
            task.answer(not_started(error))
            return

        def finish(status: Ending) -> None:
            status.seconds = time.monotonic() - began
            if has_failed(status):
                self._runtime.on_failure().look()
            if function is not None:
                function.release()
            self._unannounced.discard(task)
            self._running -= 1
            if not worker.killed:
                bundle.keep_worker(worker, key, share.devices)
            bundle.give_back(share)
            self._runtime.finished()
            self._answer(task, status)
            self._free_roster()

        self._running += 1
        self._runtime.running += 1
        self._progressed = True
        self._unannounced.add(task)
        if upload_id := task.request.upload_id:
            self._runtime.uploads[upload_id] = task
            task.call.on_close(lambda: self._runtime.uploads.pop(upload_id, None))
        task.start(worker, self._roster.fileno(), function.use() if function else 0, finish)

    def _answer(self, task: TaskRun, status: Ending) -> None:
        """A message costs more than a brief task, so while more wait, answers travel together."""
        self._answers.append((task, status))
        if not self._tasks:
            self._send_answers()
        elif len(self._answers) == 1:
            self._loop.call_later(_GATHER_SECONDS, self._send_answers)

    def _send_answers(self) -> None:
        answers, self._answers = self._answers, []
        for task, status in answers:
            task.answer(status)

    def _spawn(self, share: Share) -> Worker:
        runtime, setting, bundle = self._runtime, self._request.setting, share.bundle
        environment.check_python(setting)
        variables = (
            environment.thread_limits(environment.thread_count(share.resources))
            | environment.identity(runtime.assignment, setting, bundle.index, bundle.epoch)
            | environment.devices(runtime.gpus, share.devices, share.devices)
            | runtime.task_variables(self._roster)
        )
        worker = runtime.workers.take(variables, self._folder.path(), setting.python_path)
        worker.when_ended(self._folder.use())
        runtime.admit(worker, share)
        return worker

    def _on_tick(self) -> None:
        while self._unannounced:
            self._unannounced.pop().call.send(b"")
        if self._tasks and not self._progressed:
            self._decline()
        self._progressed = False
        self._tick = self._loop.call_later(_TICK, self._on_tick) if self._tasks else None

    def _decline(self) -> None:
        """Send back the tasks that wait. The queue keeps its place among those that wait."""
        while self._tasks:
            self._tasks.popleft().call.finish(DECLINED)
        self._wants_turn = True

    def _use_turn(self) -> Share | None:
        if self._turn is None:
            return None
        (share, expiry), self._turn = self._turn, None
        expiry.cancel()
        return share

    def _waive_turn(self) -> None:
        if share := self._use_turn():
            # A distant submitter would otherwise miss every turn.
            self._turn_seconds = min(2 * self._turn_seconds, _LONGEST_TURN)
            share.bundle.give_back(share)
            self._loop.call_soon(self._runtime.dispatch)

    def _close(self) -> None:
        del self._runtime.submissions[self._request.queue_id]
        self._runtime.stop_waiting(self)
        self._reservation.restart()
        self._decline()
        self._waive_turn()
        self._loop.call_soon(self._runtime.dispatch)
        self._free_roster()

    def _free_roster(self) -> None:
        if self._call.closed and not self._running:
            self._roster.close()
