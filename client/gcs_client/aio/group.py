"""The asyncio handle to a placement group."""

import asyncio
import weakref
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
from gcs_client.work import runs
from gcs_common.model.errors import GcsError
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
        if self._is_ready():
            return True
        ready = self.ready()
        try:
            for span in self._wait_spans(timeout_seconds):
                if (await asyncio.wait([ready], timeout=span))[0]:
                    ready.result()
                    return True
            return False
        finally:
            ready.cancel()

    def placements(self) -> AsyncIterator[Placement]:
        """The present placement, if any, then each new one until the group is removed."""
        loop = asyncio.get_running_loop()
        news: asyncio.Queue[Placement | GcsError | None] = asyncio.Queue()

        def put(item: Placement | GcsError | None) -> None:
            with suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
                loop.call_soon_threadsafe(news.put_nowait, item)

        async def iterate() -> AsyncIterator[Placement]:
            while (item := await news.get()) is not None:
                if isinstance(item, GcsError):
                    raise item
                yield item

        iterator = iterate()
        weakref.finalize(iterator, self._view.unsubscribe, self._stream(put))
        return iterator

    async def run(
        self,
        command_or_function: runs.Work,
        *,
        per: str = "bundle",
        max_restarts: int = 0,
        env: Mapping[str, str] | None = None,
        cwd: runs.Path | None = None,
        notice_signal: int | str = "SIGTERM",
    ) -> list[Any]:
        """As `gcs_client.PlacementGroup.run`. Cancelling it ends the ranks."""
        spec = runs.build_spec(command_or_function, per, max_restarts, env, cwd, notice_signal)
        gang = self._gang(spec)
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

    async def ray(self) -> "NativeGroup":
        """Wait for a placement, and return the Ray placement group that holds it."""
        return await asyncio.to_thread((await self.ready()).ray)

    async def explain(self) -> Explanation:
        """Say for each option whether it fits, and what stands in the way."""
        return await wrap_future(self._session.explain(self.id))

    async def history(self) -> list[HistoryEvent]:
        """Fetch what the group took and why, what it lost, and who moved or removed it."""
        return history_of((await wrap_future(self._session.get(self.id))).record)

    async def pause(self) -> None:
        """Give the resources back, once running work has had notice, and keep the request."""
        await wrap_future(self._session.pause(self.id))

    async def resume(self) -> None:
        """Let a paused group consider all of its options again."""
        await wrap_future(self._session.resume(self.id))
