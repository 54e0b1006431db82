"""The blocking handle to a placement group."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from gcs_client.explanations import Explanation
from gcs_client.futures import UserFuture
from gcs_client.handle import GroupHandle
from gcs_client.history import HistoryEvent, history_of
from gcs_client.snapshots import Placement
from gcs_client.view import GroupView
from gcs_client.work import runs
from gcs_common.model.errors import GcsError
from gcs_protos.v1.group_pb2 import PlacementGroupTableData

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup as NativeGroup

_FIRST_NEWS_TIMEOUT = 2.0


class PlacementGroup(GroupHandle):
    """A gang of bundles that is reserved whole, in one of its options."""

    def table(self) -> PlacementGroupTableData:
        """Fetch the group's present record."""
        return deepcopy(self._session.get(self.id).result().record)

    def ready(self) -> Future[Placement]:
        """A future of the placement. It fails with `GroupRemoved` if the group is removed."""
        return self._ready(UserFuture())

    def wait(self, timeout_seconds: float | None = 30) -> bool:
        """Wait until the group is placed, and return False if that takes too long."""
        with suppress(TimeoutError):
            return self._is_ready() or bool(self._placement_within(timeout_seconds))
        return False

    def placements(self) -> Iterator[Placement]:
        """The present placement, if any, then each new one until the group is removed."""
        news: SimpleQueue[Placement | GcsError | None] = SimpleQueue()

        def iterate() -> Iterator[Placement]:
            while (item := news.get()) is not None:
                if isinstance(item, GcsError):
                    raise item
                yield item

        iterator = iterate()
        weakref.finalize(iterator, self._view.unsubscribe, self._stream(news.put))
        return iterator

    def run(
        self,
        command_or_function: runs.Work,
        *,
        per: str = "bundle",
        max_restarts: int = 0,
        env: Mapping[str, str] | None = None,
        cwd: runs.Path | None = None,
        notice_signal: int | str = "SIGTERM",
    ) -> list[Any]:
        """Run one process for each bundle, or each GPU, with the variables that torchrun sets.

        Returns each rank's result, or for a command its exit code of 0. The first rank that fails
        stops the rest, and its exception or `RankFailed` is raised. After a loss the gang is
        launched again, up to `max_restarts` times; after giving way to a notice, always.
        """
        spec = runs.build_spec(command_or_function, per, max_restarts, env, cwd, notice_signal)
        return self._gang(spec).run()

    def ray(self, timeout_seconds: float | None = None) -> "NativeGroup":
        """Wait for a placement, and return the Ray placement group that holds it."""
        return self._placement_within(timeout_seconds).ray()

    def explain(self) -> Explanation:
        """Say for each option whether it fits, and what stands in the way."""
        return self._session.explain(self.id).result()

    def history(self) -> list[HistoryEvent]:
        """Fetch what the group took and why, what it lost, and who moved or removed it."""
        return history_of(self._session.get(self.id).result().record)

    def pause(self) -> None:
        """Give the resources back, once running work has had notice, and keep the request."""
        self._session.pause(self.id).result()

    def resume(self) -> None:
        """Let a paused group consider all of its options again."""
        self._session.resume(self.id).result()

    def _placement_within(self, timeout_seconds: float | None) -> Placement:
        ready = self._ready(Future())
        try:
            for span in self._wait_spans(timeout_seconds):
                with suppress(TimeoutError):
                    return ready.result(span)
            raise TimeoutError(f"{self!r} was not placed within {timeout_seconds} s")
        finally:
            ready.cancel()

    def _current(self) -> GroupView:
        view = super()._current()
        if not view.fresh:
            # A record from a listing or a pickle may be old, so give the daemon time to say so.
            heard = threading.Event()

            def hear(_: GroupView) -> None:
                heard.set()

            view.subscribe(hear)
            heard.wait(_FIRST_NEWS_TIMEOUT)
            view.unsubscribe(hear)
            view.freshen()
        return view
