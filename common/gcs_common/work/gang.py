"""Supervises a run: launches its gang on each placement in turn, until it has finished or failed.

The same code runs in the submitter, and for a detached run in the daemon.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from gcs_common.model.errors import (
    ClientClosed,
    GcsError,
    InfeasibleOnActiveOption,
    InvalidArgument,
    RankFailed,
    Unauthenticated,
)
from gcs_common.transport.retries import Reminder
from gcs_common.transport.trust import Token
from gcs_common.work import exits, pickling
from gcs_common.work.exits import succeeded
from gcs_common.work.launch import GangLaunch, Wake
from gcs_common.work.nodes import ANSWER_SECONDS
from gcs_common.work.output import show_output
from gcs_common.work.runs import check_fits, ranks_of
from gcs_common.work.view import GroupView
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.group_pb2 import Notice, PlacementGroupTableData
from gcs_protos.v1.work_pb2 import Ending, RunProgress, RunSpec

log = logging.getLogger("gcs_client")

_POLL_SECONDS = 0.5
_CLEANUP_SECONDS = 7.0


class RunObserver:
    """Follows a run. This one shows it in the submitter's own output and log."""

    def __init__(self, explain: Callable[[], object] = lambda: None) -> None:
        self._explain = explain

    def say(self, level: int, text: str) -> None:
        """Take a remark of the supervisor's."""
        log.log(level, "%s", text)

    def waiting(self) -> None:
        """Learn that the group has been without a placement for a while."""
        self._explain()

    def progressed(self, progress: RunProgress) -> None:
        """Learn of a launch before it begins, and of its end before its nodes forget it."""

    def cursor(self, node_id: str) -> int:
        """How much of a node's output for this launch has been taken before."""
        return 0

    def news(self, node_id: str, news: pb.LaunchRanksResponse) -> None:
        """Take a node's output, on the connection's thread."""
        for output in news.output:
            show_output(output, "rank")

    def ended(self, error: Exception | None) -> None:
        """Learn how the run ended, while its nodes still know."""


class Interrupted(GcsError):
    """`GangSupervisor.interrupt` was called."""


class GangSupervisor:
    """One run in one group. With `progress` it is detached: the ranks outlast this supervisor."""

    def __init__(
        self,
        view: GroupView,
        token: Token,
        spec: RunSpec,
        observer: RunObserver,
        progress: RunProgress | None = None,
    ) -> None:
        self._view = view
        self._token = token
        self._spec = spec
        self._observer = observer
        self._detached = progress is not None
        self._progress = progress or RunProgress(run_id=secrets.token_hex(8))
        self._wake: Wake = SimpleQueue()
        self._interrupted = threading.Event()
        self._launch: GangLaunch | None = None

    def run(self) -> list[Any]:
        """Block until the run has ended, and return each rank's result or exit code."""
        self._view.subscribe(self._on_change)
        forget = not self._detached
        try:
            results = self._supervise()
        except (KeyboardInterrupt, SystemExit, Interrupted):
            self._wind_down()
            raise
        except Exception as error:
            if not isinstance(error, ClientClosed):
                self._observer.ended(error)
                forget = True
            raise
        else:
            self._observer.ended(None)
            forget = True
            return results
        finally:
            self._view.unsubscribe(self._on_change)
            self._close_launch(forget)

    def interrupt(self) -> None:
        """From another thread, do what Ctrl-C would."""
        self._interrupted.set()
        self._wake.put(None)

    def _supervise(self) -> list[Any]:
        progress = self._progress
        self._check()
        check_fits(self._spec, self._view.requirements.options)
        record = self._view.record
        # Ranks that an earlier supervisor left are followed at once, even if they are under notice.
        if not progress.HasField("epoch") or record.state != record.CREATED:
            record = self._await_placement()
        if progress.HasField("epoch") and progress.epoch != record.epoch:
            self._restart(GcsError("the group moved while nobody supervised the run"))
            self._next_launch()
            record = self._await_placement()
        while True:
            launch = self._begin(record)
            self._follow(launch)
            if loss := launch.loss:
                # The daemon's news says whether the group was removed, and where it is now.
                self._await_change(record.epoch)
                if isinstance(loss, InvalidArgument):
                    raise loss
                if launch.cost_work:
                    self._restart(loss)
            elif any(ending.gave_way for ending in launch.endings.values()):
                is_last = self._view.record.notice.reason == Notice.TIME_LIMIT
                why = "its time limit" if is_last else "a notice, and will go on"
                self._observer.say(logging.INFO, f"the gang gave way to {why}")
            else:
                return self._results(launch)
            self._next_launch()
            record = self._await_placement()

    def _next_launch(self) -> None:
        self._progress.launch += 1
        self._progress.ClearField("epoch")
        self._observer.progressed(self._progress)
        self._close_launch(forget=True)

    def _restart(self, loss: Exception) -> None:
        spent, allowed = self._progress.restarts, self._spec.max_restarts
        if spent >= allowed:
            raise type(loss)(f"{loss}; no restart is left (max_restarts is {allowed})")
        self._progress.restarts += 1
        self._observer.say(logging.WARNING, f"{loss}; restart {spent + 1} of {allowed} will follow")

    def _begin(self, record: PlacementGroupTableData) -> GangLaunch:
        progress, index = self._progress, record.active_option_index
        if not (ranks := ranks_of(self._spec, self._view.requirements.options[index])):
            raise InfeasibleOnActiveOption(
                f"the run needs GPUs, and the active option {index} has none"
            )
        verb = "still running" if progress.HasField("epoch") else "running"
        progress.epoch = record.epoch
        self._observer.progressed(progress)
        shared = pb.LaunchRanksRequest(
            run_id=progress.run_id, launch=progress.launch, spec=self._spec, detached=self._detached
        )
        launch = self._launch = GangLaunch(
            record, self._token, ranks, shared, self._wake, self._observer.news
        )
        for part in launch.parts:
            part.request.cursor = self._observer.cursor(part.node_id)
        sizes = f"world size {len(launch.node_ids)}, nodes {len(launch.parts)}"
        self._observer.say(logging.INFO, f"{verb} on option {index} ({sizes})")
        return launch

    def _follow(self, launch: GangLaunch) -> None:
        reminder = Reminder()
        while not launch.step(self._view.record):
            # A restore voids every token, and must not cost the work that is under way.
            with suppress(Unauthenticated):
                self._check()
            self._sleep()
            stuck = (p for p in launch.parts if p.connection and not p.over)
            part = next((p for p in stuck if p.trouble or not p.master_port), None)
            if part is None:
                reminder.reset()
            elif reminder.take():
                cause = part.trouble or "other work is using its bundles"
                self._observer.say(logging.WARNING, f"waiting for node {part.node_id}: {cause}")

    def _results(self, launch: GangLaunch) -> list[Any]:
        is_command = bool(self._spec.command)
        for ending in launch.endings.values():
            origin = launch.name(ending.rank)
            if ending.kind == Ending.EXITED and (ending.exit_code or not is_command):
                message = f"{origin} {exits.describe_exit(ending.exit_code)}"
                raise RankFailed(message, ending.rank, ending.exit_code)
            if not succeeded(ending):
                raise exits.error_of(ending, origin)
        by_rank = (ending for _, ending in sorted(launch.endings.items()))
        return [0 if is_command else pickling.load_result(ending.payload) for ending in by_rank]

    def _await_placement(self) -> PlacementGroupTableData:
        reminder = Reminder()
        while True:
            record = self._view.record
            # A record from a pickle may be old, so give the daemon time to say so.
            trusted = self._view.fresh or time.monotonic() - reminder.began > ANSWER_SECONDS
            if trusted and record.state == record.CREATED and not record.HasField("notice"):
                self._check()
                return record
            self._pause()
            if reminder.take():
                self._observer.waiting()

    def _await_change(self, epoch: int) -> None:
        deadline = time.monotonic() + ANSWER_SECONDS
        while self._view.record.epoch == epoch and time.monotonic() < deadline:
            self._pause()
        self._check()

    def _wind_down(self) -> None:
        """Let the ranks clean up, and show what they write. Another Ctrl-C cuts this short."""
        if (launch := self._launch) is not None:
            launch.stop(urgent=True)
            deadline = time.monotonic() + _CLEANUP_SECONDS
            while not launch.step(self._view.record) and time.monotonic() < deadline:
                self._sleep()

    def _close_launch(self, forget: bool) -> None:
        launch, self._launch = self._launch, None
        if launch is not None:
            launch.close(forget)

    def _pause(self) -> None:
        self._check()
        self._sleep()

    def _sleep(self) -> None:
        with suppress(Empty):
            self._wake.get(timeout=_POLL_SECONDS)
            while True:
                self._wake.get_nowait()

    def _check(self) -> None:
        if self._interrupted.is_set():
            raise Interrupted("the run was interrupted")
        if self._view.error is not None:
            raise self._view.error

    def _on_change(self) -> None:
        self._wake.put(None)
