"""What the sync and asyncio handles to a group have in common: all that does not wait."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeGuard, TypeVar
from weakref import WeakValueDictionary

from gcs_client.explanations import Explanation
from gcs_client.futures import completed, in_thread, then
from gcs_client.session import ClientSession
from gcs_client.snapshots import Option, Placement, SnapshotView
from gcs_client.submission import Needs
from gcs_client.target import Target, Token
from gcs_common.model.arguments import Amounts, count, number, text
from gcs_common.model.errors import GroupRemoved, InvalidArgument, PermissionDenied, quote
from gcs_common.transport.feed import Feed
from gcs_common.transport.retries import Reminder
from gcs_common.work import runs
from gcs_common.work.view import GroupView
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.work_pb2 import Folder, RunSpec

# What runs work is imported on first use, since most commands and many programs run none.
if TYPE_CHECKING:
    from gcs_client.work.executor import Executor
    from gcs_client.work.gang import GangRun

log = logging.getLogger("gcs_client")

T = TypeVar("T")
H = TypeVar("H", bound="GroupHandle")

_FIRST_REPORT = 5.0


class GroupHandle:
    """A placement group, as seen from this process. It can be pickled and sent to another."""

    def __init__(self, session: ClientSession, view: SnapshotView) -> None:
        self._session = session
        self._view = view

    @property
    def id(self) -> str:
        """The group's id."""
        return self._view.id

    @property
    def name(self) -> str:
        """The group's name, or an empty string."""
        return self._view.record.name

    @property
    def options(self) -> tuple[Option, ...]:
        """Every option, best first."""
        return self._view.options

    @property
    def active_option_index(self) -> int | None:
        """The index of the chosen option, or None while there is none."""
        record = self._current().record
        return record.active_option_index if record.HasField("active_option_index") else None

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        """The resources of each bundle: the active option's once placed, the primary's before."""
        option = self.options[self.active_option_index or 0]
        return [dict(bundle.resources) for bundle in option.bundles]

    @property
    def bundle_count(self) -> int:
        """The length of `bundle_specs`."""
        return len(self.options[self.active_option_index or 0].bundles)

    def placement(self) -> Placement | None:
        """The placement, or None unless it is complete and every node has confirmed it."""
        return self._current().placement

    def has_notice(self) -> bool:
        """Whether work should save itself now, before a move. It makes no call to the daemon."""
        return self._current().record.HasField("notice")

    def validate_submission(self, resources: Amounts, bundle_index: int | None = None) -> None:
        """Raise `ValueError` unless, in some option, that bundle holds these resources."""
        Needs.parse(resources, bundle_index).fitting_options(self._view.requirements.options)

    def executor(
        self,
        resources: Amounts | None = None,
        bundle_index: int | None = None,
        max_retries: int = 0,
        *,
        workdir: runs.Path | None = None,
    ) -> "Executor":
        """A `concurrent.futures.Executor` that talks straight to the nodes.

        Each task takes `resources`: by default one CPU, or the whole of a bundle that has less.
        It is run again, up to `max_retries` times, if its node, worker or bundle is lost. With
        `workdir`, tasks start in a snapshot of that folder, and import from it.
        """
        from gcs_client.work.dispatch import TaskDispatcher
        from gcs_client.work.executor import Executor

        needs = Needs.parse({} if resources is None else resources, bundle_index)
        retries = count(max_retries, "max_retries")
        follow = partial(self._session.follow, self._view)
        follow()
        folder = runs.current_folder() if workdir is None else Folder(required=True)
        token = self._prepare(folder, workdir)
        dispatcher = TaskDispatcher(
            self._view, token, folder, workdir, needs, retries, self._log_wait
        )
        return Executor(dispatcher, follow)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GroupHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup(id={self.id!r}" + f", name={self.name!r}" * bool(self.name) + ")"

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        record = PlacementGroupTableData()
        record.CopyFrom(self._view.record)
        record.ClearField("lease_id")
        access = replace(self._session.target, token=self._token().result())
        return _unpickle, (type(self), access, record.SerializeToString())

    def _token(self) -> Future[Token]:
        """The group's own token, for nodes and pickles. After a listing it takes a call."""

        def token(view: GroupView) -> Token:
            if not view.secret:
                raise PermissionDenied(f"this token may not run work in {self!r}")
            return replace(self._session.target.token, secret=view.secret)

        view = self._view
        return then(completed(view) if view.secret else self._session.get(self.id), token)

    def _prepare(self, folder: Folder, workdir: runs.Path | None) -> Future[Token]:
        """The group's token, once any `workdir` has been sent and `folder` names its snapshot."""
        if workdir is None:
            return self._token()
        sent, token = self._session.send_workdir(workdir, self.id), self._token()

        def prepared() -> Token:
            folder.snapshot_id = sent.result()
            return token.result()

        return in_thread(prepared)

    def _gang(self, spec: RunSpec, token: Token, workdir: runs.Path | None) -> "GangRun":
        """A run in this group, which this process drives."""
        from gcs_client.work.gang import GangRun

        self._session.follow(self._view)
        return GangRun(self._view, token, spec, workdir, self._log_wait)

    def _current(self) -> SnapshotView:
        """The view, which is kept current from now on."""
        self._session.follow(self._view)
        return self._view

    def _is_ready(self) -> bool:
        """Whether a wait would end at once."""
        view = self._current()
        return view.fresh and not view.error and view.record.state == view.record.CREATED

    def _ready(self, future: Future[Placement]) -> Future[Placement]:
        """Have a future complete with the present placement, or the next."""
        view = self._view

        def settle() -> None:
            if view.error is None and view.placement is None:
                return
            view.unsubscribe(settle)
            if not future.set_running_or_notify_cancel():
                return
            if view.error is not None:
                future.set_exception(view.error)
            elif view.placement is not None:
                future.set_result(view.placement)

        self._session.follow(self._view)
        self._view.subscribe(settle)
        if not future.done():
            Future.add_done_callback(future, lambda _: self._view.unsubscribe(settle))
        return future

    def _placements(self, read: Callable[[Feed[Placement]], T]) -> T:
        """Feed each placement once to an iterator that `read` makes, for as long as that lasts."""
        feed: Feed[Placement] = Feed()
        view, epoch = self._view, None

        def forward() -> None:
            nonlocal epoch
            if view.error is not None:
                feed.put(None if isinstance(view.error, GroupRemoved) else view.error)
            elif (placement := view.placement) is not None and placement.epoch != epoch:
                epoch = placement.epoch
                feed.put(placement)

        self._session.follow(view)
        view.subscribe(forward)
        weakref.finalize(iterator := read(feed), view.unsubscribe, forward)
        return iterator

    def _wait_spans(self, timeout: float | None) -> Iterator[float]:
        """Cut a wait into spans, and log between them why it lasts."""
        seconds = math.inf if timeout is None else number(timeout, "timeout_seconds")
        if not seconds >= 0:
            raise InvalidArgument(f"timeout_seconds: is {quote(timeout)}, must be 0 or more")
        reminder = Reminder(_FIRST_REPORT)
        deadline = reminder.began + seconds
        while reminder.due < deadline:
            yield max(reminder.due - time.monotonic(), 0)
            if reminder.take():
                self._log_wait()
        yield max(deadline - time.monotonic(), 0)

    def _timeout(self, seconds: float | None) -> TimeoutError:
        return TimeoutError(f"{self!r} was not placed within {seconds} s")

    def _log_wait(self) -> None:
        """Say why the group has no placement yet, without waiting for the answer."""

        def report(answer: Future[Explanation]) -> None:
            if answer.exception() is None and self._view.placement is None:
                log.warning("still waiting for %r. %s", self, answer.result())

        if outage := self._session.outage:
            log.warning("still waiting for %r: %s", self, outage)
        else:
            self._session.explain_group(self.id).add_done_callback(report)


def came_from(group: GroupHandle | str, session: ClientSession) -> TypeGuard[GroupHandle]:
    """Whether a group is given as a handle that this session made."""
    return isinstance(group, GroupHandle) and group._session is session


def ids_of(groups: Iterable[GroupHandle | str]) -> list[str]:
    """The ids of groups that are given as handles or as ids."""
    if isinstance(groups, str) or not hasattr(groups, "__iter__"):
        raise InvalidArgument(f"groups: is {quote(groups)}, must be a list")
    return [g.id if isinstance(g, GroupHandle) else text(g, "group") for g in groups]


_unpickled: WeakValueDictionary[tuple[int, Target], GroupHandle] = WeakValueDictionary()
_unpickling = threading.Lock()


def _unpickle(kind: type[H], access: Target, encoded: bytes) -> H:
    """Rebuild a handle. All handles to a group in a process share one view and one watch."""
    record = PlacementGroupTableData.FromString(encoded)
    key = (os.getpid(), access)
    with _unpickling:
        if (first := _unpickled.get(key)) is None:
            first = _unpickled[key] = _guest(access, record)
    first._view.update(record)
    return kind(first._session, first._view)


def _guest(access: Target, record: PlacementGroupTableData) -> GroupHandle:
    """A handle on a session of its own, which lasts as long as the group does."""
    session = ClientSession(access, record.namespace)
    handle = GroupHandle(session, session.view_of(record, access.token.secret))

    def disconnect() -> None:
        if handle._view.error is not None:
            handle._session.disconnect()

    handle._view.subscribe(disconnect)
    return handle
