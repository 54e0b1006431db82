"""Holds a node's bundles, and clears them of one group's processes before the next may use them."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from gcs.agent.execution.memory import MemoryGuard
from gcs.agent.execution.runtime import Tenant
from gcs.agent.host.gpus import Gpu
from gcs_common.model.errors import FailedPrecondition, Unauthenticated
from gcs_common.transport.trust import digest
from gcs_protos.v1.node_pb2 import Holding
from gcs_protos.v1.work_pb2 import Ending


class BundleHolder:
    """The `Holder` of a real node.

    Until work arrives for a group, holding and releasing are only entries in a table, made on the
    link's thread. After that the group is a `Tenant`, which lives on the event loop.
    """

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._loop = asyncio.get_running_loop()
        self._guard = MemoryGuard()
        self._dying: set[asyncio.Future[Ending]] = set()
        self._lock = threading.Lock()
        self._holdings: dict[str, Holding] = {}
        self._by_secret: dict[bytes, str] = {}
        self._tenants: dict[str, Tenant] = {}
        self._changing = 0
        """The holdings that are on their way through the loop, which later ones must follow."""
        self._unconfirmed: dict[str, Holding] = {}
        self._emptied: Future[None] | None = None

    def hold(self, holding: Holding) -> Future[None] | None:
        """See `Holder`."""
        group_id = holding.placement_group_id
        with self._lock:
            previous = self._holdings.pop(group_id, None)
            if previous is not None:
                self._by_secret.pop(previous.secret_digest, None)
            if holding.bundles:
                self._holdings[group_id] = holding
                self._by_secret[holding.secret_digest] = group_id
            elif self._emptied is not None and not self._holdings:
                self._emptied.set_result(None)
                self._emptied = None
            if not self._changing and group_id not in self._tenants:
                return None
            self._changing += 1
            if previous is None or holding.epoch > previous.epoch:
                self._unconfirmed[group_id] = holding
        return asyncio.run_coroutine_threadsafe(self._change(holding), self._loop)

    def vacate(self, holding: Holding) -> Future[None] | None:
        """See `Holder`."""
        with self._lock:
            tenant = self._tenants.get(holding.placement_group_id)
        if tenant is None:
            return None
        return asyncio.run_coroutine_threadsafe(tenant.vacated(), self._loop)

    def authenticate(self, secret: str) -> str:
        """The id of the group whose secret this is."""
        with self._lock:
            group_id = self._by_secret.get(digest(secret))
        if group_id is None:
            raise Unauthenticated("this node holds no group with that secret")
        return group_id

    def tenant(self, group_id: str) -> Tenant | None:
        """A group's tenant, if work has arrived for it."""
        return self._tenants.get(group_id)

    def admit(self, group_id: str) -> Tenant:
        """The tenant for a group's new work."""
        with self._lock:
            holding = self._holdings.get(group_id)
            if holding is None or group_id in self._unconfirmed:
                raise FailedPrecondition("the node does not hold this group's bundles now")
            if group_id not in self._tenants:
                self._tenants[group_id] = Tenant(holding, self._gpus, self._guard)
            return self._tenants[group_id]

    def emptied(self) -> Future[None] | None:
        """A future of the last group's release, or None if no group is held."""
        with self._lock:
            if self._holdings:
                self._emptied = Future()
                self._emptied.set_running_or_notify_cancel()
            return self._emptied

    async def close(self) -> None:
        """End all work."""
        for group_id in list(self._tenants):
            if ended := self.hold(Holding(placement_group_id=group_id)):
                await asyncio.wrap_future(ended)

    async def _change(self, holding: Holding) -> None:
        group_id = holding.placement_group_id
        with self._lock:
            # The tenant may be newer than this holding, so it follows the latest.
            latest = self._holdings.get(group_id)
            tenant = (self._tenants.get if latest else self._tenants.pop)(group_id, None)
        try:
            for ended in tenant.update(latest or Holding()) if tenant else ():
                self._dying.add(ended)
                ended.add_done_callback(self._dying.discard)
            if self._dying:
                await asyncio.wait(self._dying)
            if tenant and not latest:
                tenant.close()
        finally:
            with self._lock:
                self._changing -= 1
                if self._unconfirmed.get(group_id) is holding:
                    del self._unconfirmed[group_id]
