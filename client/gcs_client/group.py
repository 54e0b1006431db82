"""The blocking handle to a placement group."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from gcs_client.explanations import Explanation
from gcs_client.futures import UserFuture
from gcs_client.handle import GroupHandle
from gcs_client.history import HistoryEvent, history_of
from gcs_client.snapshots import Placement, SnapshotView
from gcs_common.transport.trust import Token
from gcs_common.work import runs
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.work_pb2 import Folder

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
        """Wait until the group is placed, and return False if that takes too long.

        A wait that lasts logs why, to the logger `gcs_client`.
        """
        with suppress(TimeoutError):
            return self._is_ready() or bool(self._placement_within(timeout_seconds))
        return False

    def placements(self) -> Iterator[Placement]:
        """The present placement, if any, then each new one until the group is removed."""
        return self._placements(iter)

    def run(
        self,
        command_or_function: runs.Work,
        *,
        per: str = "bundle",
        max_restarts: int = 0,
        env: Mapping[str, str] | None = None,
        cwd: runs.Path | None = None,
        workdir: runs.Path | None = None,
        notice_signal: int | str = "SIGTERM",
        stall_timeout: float | None = None,
    ) -> list[Any]:
        """Run one process for each bundle, or each GPU, with the variables that torchrun sets.

        Returns each rank's result, or for a command its exit code of 0. The first rank that fails
        stops the rest, and its exception or `RankFailed` is raised. Before that, the gang is
        launched again up to `max_restarts` times; after giving way to a notice, always.
        """
        spec = runs.build_spec(
            command_or_function, per, max_restarts, env, cwd, workdir, notice_signal, stall_timeout
        )
        return self._gang(spec, self._prepare(spec.cwd, workdir).result(), workdir).run()

    def ray(self, timeout_seconds: float | None = None) -> "NativeGroup":
        """Wait for a placement, and return the Ray placement group that holds it."""
        return self._placement_within(timeout_seconds).ray()

    def explain(self) -> Explanation:
        """Say for each option whether it fits, and what stands in the way."""
        return self._session.explain_group(self.id).result()

    def history(self) -> list[HistoryEvent]:
        """Fetch what the group took and why, what it lost, and who moved or removed it."""
        return history_of(self._session.get(self.id).result().record)

    def pause(self) -> None:
        """Give the resources back, once running work has had notice, and keep the request."""
        self._view.update(self._session.pause_group(self.id).result())

    def resume(self) -> None:
        """Let a paused group consider all of its options again."""
        self._view.update(self._session.resume_group(self.id).result())

    def _placement_within(self, timeout_seconds: float | None) -> Placement:
        ready = self._ready(Future())
        try:
            for span in self._wait_spans(timeout_seconds):
                with suppress(TimeoutError):
                    return ready.result(span)
            raise self._timeout(timeout_seconds)
        finally:
            ready.cancel()

    def _prepare(self, folder: Folder, workdir: runs.Path | None) -> Future[Token]:
        token = super()._prepare(folder, workdir)
        token.result()  # So that `executor` itself raises a refusal.
        return token

    def _current(self) -> SnapshotView:
        view = super()._current()
        if not view.fresh:
            # A record from a listing or a pickle may be old, so give the daemon time to say so.
            view.wait_for(lambda: True, _FIRST_NEWS_TIMEOUT)
            view.freshen()
        return view
