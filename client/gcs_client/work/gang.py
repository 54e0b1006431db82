"""Drives the job state machine for `group.run`, in the submitter and with no call to the daemon."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from gcs_client.work.imports import describe_imports
from gcs_common.model.errors import GcsError, GroupRemoved, RankFailed, Unauthenticated
from gcs_common.transport.retries import Reminder
from gcs_common.transport.trust import Token
from gcs_common.work import exits, pickling
from gcs_common.work.agents import SharedConnection, agent_target
from gcs_common.work.attempt import rank_name
from gcs_common.work.driver import JobDriver, NodeRanks
from gcs_common.work.machine import JobMachine
from gcs_common.work.nodes import ANSWER_SECONDS
from gcs_common.work.output import UNREAD, OutputPrinter
from gcs_common.work.runs import Path, check_fits
from gcs_common.work.view import GroupView
from gcs_protos.v1.group_pb2 import NodeEndpoint
from gcs_protos.v1.job_pb2 import Cancellation, JobRecord
from gcs_protos.v1.task_service_pb2 import LaunchRanksRequest, LaunchRanksResponse
from gcs_protos.v1.work_pb2 import Ending, RunSpec

log = logging.getLogger("gcs_client")

_Event: TypeAlias = Callable[[float], object]


class GangRun:
    """The `DriverHost` in a client.

    The caller's thread shows the output, and another drives. So neither a slow terminal nor Ctrl-C
    can get in the way of a decision.
    """

    def __init__(
        self,
        view: GroupView,
        token: Token,
        spec: RunSpec,
        workdir: Path | None,
        explain: Callable[[], object],
    ) -> None:
        check_fits(spec, view.requirements.options)
        self._view, self._token, self._explain = view, token, explain
        record = JobRecord(job_id=secrets.token_hex(8), placement_group_id=view.id, spec=spec)
        record.spec.ClearField("function")
        self._machine = JobMachine(record, view.record, ANSWER_SECONDS, time.monotonic())
        imports = describe_imports(workdir, spec.cwd.path) if spec.function else None
        launch = LaunchRanksRequest(spec=spec, setting=imports)
        self._driver = JobDriver(self._machine, launch, token, self)
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._to_show: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._printer = OutputPrinter("rank")
        self._ended: Future[None] = Future()

    def run(self) -> list[Any]:
        """Block until the run has ended, and return each rank's result or exit code."""
        threading.Thread(target=self._drive, name="gcs-run", daemon=True).start()
        try:
            self._show()
        except (KeyboardInterrupt, SystemExit):
            try:
                self.interrupt()
                self._show()
            finally:  # A second Ctrl-C cuts the grace period short.
                self.interrupt(kill=True)
                with suppress(Exception):
                    self._ended.result(ANSWER_SECONDS)
            raise
        self._ended.result()
        return self._results()

    def interrupt(self, kill: bool = False) -> None:
        """From any thread, do what Ctrl-C would."""
        cancellation = Cancellation(cause="the run was interrupted", kill=kill)
        self.post(partial(self._machine.cancel, cancellation))

    def connect(self, node: NodeEndpoint) -> SharedConnection:
        """See `DriverHost`."""
        return SharedConnection(agent_target(self._token, node.agent_id, node.address))

    def post(self, event: _Event, step: bool = True) -> None:
        """See `DriverHost`."""
        self._events.put(event)

    def after_output(self, event: _Event) -> None:
        """See `DriverHost`."""
        self.post(event)

    def take_output(self, ranks: NodeRanks, news: LaunchRanksResponse) -> None:
        """See `DriverHost`."""

        def show() -> None:
            with suppress(*UNREAD):
                for output in news.output:
                    self._printer.write(output)
            if news.acknowledge:
                self.post(lambda _: ranks.consumed(news.cursor))

        self._to_show.put(show)

    def cursor(self, attempt: int, node_id: str) -> int:
        """See `DriverHost`."""
        return 0

    def _show(self) -> None:
        while not (self._ended.done() and self._to_show.empty()):
            if action := self._to_show.get():
                action()
        self._end_lines()

    def _say(self, level: int, text: str) -> None:
        self._end_lines()
        log.log(level, "%s", text)

    def _end_lines(self) -> None:
        with suppress(*UNREAD):
            self._printer.end_lines()

    def _drive(self) -> None:
        view, machine = self._view, self._machine

        def follow() -> None:
            self.post(partial(machine.group_changed, view.record))

        try:
            # A record from a pickle may be old, so give the daemon time to say so.
            view.wait_for(lambda: True, ANSWER_SECONDS)
            view.subscribe(follow)
            with view.lock:
                follow()
            self._step_to_the_end()
        except BaseException as error:
            self._driver.forget()
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
        finally:
            view.unsubscribe(follow)
            self._to_show.put(None)

    def _step_to_the_end(self) -> None:
        machine, waiting, due = self._machine, Reminder(), 0.0
        while not machine.record.end_time:
            with suppress(Empty):
                timeout = max(min(due, waiting.due) - time.monotonic(), 0)
                self._events.get(timeout=timeout)(time.monotonic())
            for _ in range(self._events.qsize()):
                self._events.get()(time.monotonic())
            # A restore voids every token, and must not cost the work that is under way.
            harmless = (GroupRemoved, Unauthenticated) if machine.attempt else (GroupRemoved,)
            if (error := self._view.error) is not None and not isinstance(error, harmless):
                raise error
            step = self._driver.step(time.monotonic())
            for remark in step.remarks:
                self._to_show.put(partial(self._say, remark.level, remark.text))
            self._driver.apply(step)
            due = 0 if step.forget else machine.wake_at
            if machine.attempt:
                waiting.reset()
            elif waiting.take():
                self._explain()

    def _results(self) -> list[Any]:
        record, fault = self._machine.record, self._machine.fault
        if record.state == JobRecord.SUCCEEDED:
            by_rank = (payload for _, payload in sorted(self._machine.results.items()))
            return [0 if record.spec.command else pickling.load_result(each) for each in by_rank]
        if self._view.error and isinstance(fault, Ending) and fault.kind == Ending.RELEASED:
            raise self._view.error
        if not isinstance(fault, Ending):
            raise (
                fault
                if isinstance(fault, GroupRemoved)
                else type(fault or GcsError())(record.reason)
            )
        if fault.kind == Ending.EXITED:
            raise RankFailed(record.reason, fault.rank, fault.exit_code)
        error = exits.error_of(fault, rank_name(record.attempts[-1], fault.rank))
        raise error if fault.kind == Ending.RAISED else type(error)(record.reason)
