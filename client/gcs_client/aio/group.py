"""The asyncio handle to a placement group."""

import asyncio
from asyncio import wrap_future
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from gcs_client.explanations import Explanation
from gcs_client.handle import GroupHandle
from gcs_client.history import HistoryEvent, history_of
from gcs_client.snapshots import Placement
from gcs_common.work import runs
from gcs_protos.v1.group_pb2 import PlacementGroupTableData

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup as NativeGroup


class PlacementGroup(GroupHandle):
    """As `gcs_client.PlacementGroup`."""

    async def table(self) -> PlacementGroupTableData:
        """Fetch the group's present record."""
        return deepcopy((await wrap_future(self._session.get(self.id))).record)

    def ready(self) -> asyncio.Future[Placement]:
        """A future of the placement. It fails with `GroupRemoved` if the group is removed."""
        return wrap_future(self._ready(Future()))

    async def wait(self, timeout_seconds: float | None = 30) -> bool:
        """Wait until the group is placed, and return False if that takes too long."""
        with suppress(TimeoutError):
            return self._is_ready() or bool(await self._placement_within(timeout_seconds))
        return False

    def placements(self) -> AsyncIterator[Placement]:
        """The present placement, if any, then each new one until the group is removed."""
        return self._placements(aiter)

    async def run(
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
        """As `gcs_client.PlacementGroup.run`. Cancelling it ends the ranks."""
        spec = runs.build_spec(
            command_or_function, per, max_restarts, env, cwd, workdir, notice_signal, stall_timeout
        )
        gang = self._gang(spec, await wrap_future(self._prepare(spec.cwd, workdir)), workdir)
        # A run may last for days, so it does not take one of the loop's few threads.
        thread = ThreadPoolExecutor(1, "gcs-run")
        running = wrap_future(thread.submit(gang.run))
        thread.shutdown(wait=False)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            gang.interrupt()
            with suppress(Exception):
                await running
            raise

    async def ray(self, timeout_seconds: float | None = None) -> "NativeGroup":
        """Wait for a placement, and return the Ray placement group that holds it."""
        return await asyncio.to_thread((await self._placement_within(timeout_seconds)).ray)

    async def explain(self) -> Explanation:
        """Say for each option whether it fits, and what stands in the way."""
        return await wrap_future(self._session.explain_group(self.id))

    async def history(self) -> list[HistoryEvent]:
        """Fetch what the group took and why, what it lost, and who moved or removed it."""
        return history_of((await wrap_future(self._session.get(self.id))).record)

    async def pause(self) -> None:
        """Give the resources back, once running work has had notice, and keep the request."""
        self._view.update(await wrap_future(self._session.pause_group(self.id)))

    async def resume(self) -> None:
        """Let a paused group consider all of its options again."""
        self._view.update(await wrap_future(self._session.resume_group(self.id)))

    async def _placement_within(self, timeout_seconds: float | None) -> Placement:
        ready = self.ready()
        try:
            for span in self._wait_spans(timeout_seconds):
                if (await asyncio.wait([ready], timeout=span))[0]:
                    return ready.result()
            raise self._timeout(timeout_seconds)
        finally:
            ready.cancel()
