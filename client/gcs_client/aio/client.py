"""The asyncio client."""

import asyncio
from asyncio import wrap_future
from collections.abc import Awaitable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, Unpack

from gcs_client.aio.batching import ITEM_BYTES, Batcher
from gcs_client.aio.group import PlacementGroup
from gcs_client.aio.job import Job
from gcs_client.api import Api
from gcs_client.burst import burst
from gcs_client.events import EventFilters
from gcs_client.explanations import Explanation
from gcs_client.handle import GroupHandle, came_from, ids_of
from gcs_client.job import SubmitKeywords, submit
from gcs_client.quotas import Moment, QuotaChanges, warn
from gcs_client.session import ClientSession
from gcs_client.snapshots import SnapshotView
from gcs_common.model import limits
from gcs_common.model.arguments import Amounts
from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_common.model.requirements import DEFAULT_NAMESPACE
from gcs_common.model.specs import Keywords, Spec, build_spec, build_specs
from gcs_common.transport.target import Target
from gcs_common.work.runs import Command
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.quota_pb2 import Quota, TeamStatus
from gcs_protos.v1.quota_service_pb2 import UsageRecord
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from gcs_protos.v1.token_service_pb2 import TokenInfo


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    timeout: float = limits.RETRY_SECONDS,
) -> "Client":
    """As `gcs_client.connect`. Use the result with `await` or with `async with`."""
    return Client(address, token=token, namespace=namespace, timeout=timeout)


class Client:
    """As `gcs_client.Client`, which documents each method."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        namespace: str = DEFAULT_NAMESPACE,
        timeout: float = limits.RETRY_SECONDS,
    ) -> None:
        self._session = ClientSession(Target.discover(address, token), namespace, timeout)
        self.api: Api = self._session
        self._batcher = Batcher(self._session)

    async def placement_group(
        self,
        bundles: Sequence[Amounts],
        strategy: str | None = None,
        name: str = "",
        lifetime: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> PlacementGroup:
        spec = build_spec(
            {"bundles": bundles, "strategy": strategy, "name": name, "lifetime": lifetime}
            | keywords
        )
        if spec.name or spec.ByteSize() > ITEM_BYTES:
            return (await self._create([spec]))[0]
        request, index = self._batcher.add(self._session.create, spec)
        try:
            own = slice(index, index + 1)
            return (await self._adopt(request.result(), request.outcome, own))[0]
        except (InvalidArgument, FailedPrecondition):
            if len(request.items) == 1:
                raise
        # The team's quota or bound refused the request, perhaps for another task's group.
        return (await self._create([spec]))[0]

    async def placement_groups(self, specs: Sequence[Spec]) -> list[PlacementGroup]:
        return await self._create(build_specs(specs))

    async def remove_placement_group(self, group_or_id: GroupHandle | str) -> None:
        if came_from(group_or_id, self._session):
            request, _ = self._batcher.add(self.api.remove_groups, group_or_id.id)
            await request.result()
        else:
            await self.remove_placement_groups([group_or_id])

    async def remove_placement_groups(self, groups: Iterable[GroupHandle | str]) -> None:
        await wrap_future(self.api.remove_groups(ids_of(groups)))

    async def get_placement_group(self, name_or_id: str) -> PlacementGroup:
        return PlacementGroup(self._session, await wrap_future(self._session.get(name_or_id)))

    async def list_placement_groups(self) -> list[PlacementGroup]:
        views = await wrap_future(self._session.list_views())
        return [PlacementGroup(self._session, view) for view in views]

    async def plan(
        self,
        bundles: Sequence[Amounts],
        strategy: str | None = None,
        name: str = "",
        lifetime: str | None = None,
        *,
        hypothetical_nodes: Sequence[Mapping[str, Any]] = (),
        **keywords: Unpack[Keywords],
    ) -> Explanation:
        spec = build_spec(
            {"bundles": bundles, "strategy": strategy, "name": name, "lifetime": lifetime}
            | keywords
        )
        return await wrap_future(self.api.plan(spec, hypothetical_nodes))

    async def submit(
        self,
        command: Command,
        bundles: Sequence[Amounts] | None = None,
        strategy: str | None = None,
        name: str = "",
        **keywords: Unpack[SubmitKeywords],
    ) -> Job:
        group = {"bundles": bundles, "strategy": strategy, "name": name}
        return Job(self.api, await wrap_future(submit(self.api, command, group, keywords)))

    async def get_job(self, name_or_id: str) -> Job:
        return Job(self.api, await wrap_future(self.api.get_job(name_or_id)))

    async def jobs(
        self,
        *,
        state: str | Iterable[str] = (),
        since: float | None = None,
        limit: int | None = None,
    ) -> list[Job]:
        listing = self.api.list_jobs(states=state, since=since, limit=limit)
        return [Job(self.api, record) for record in await wrap_future(listing)]

    async def nodes(self) -> list[Node]:
        return await wrap_future(self.api.list_nodes())

    async def drain_node(
        self, node_id: str, deadline_seconds: float | None = None, *, only_if_idle: bool = False
    ) -> Node:
        return await wrap_future(
            self.api.drain_node(node_id, deadline_seconds, only_if_idle=only_if_idle)
        )

    async def undrain_node(self, node_id: str) -> Node:
        return await wrap_future(self.api.undrain_node(node_id))

    async def cordon_node(self, node_id: str) -> Node:
        return await wrap_future(self.api.cordon_node(node_id))

    async def uncordon_node(self, node_id: str) -> Node:
        return await wrap_future(self.api.uncordon_node(node_id))

    async def enable_gpu(self, node_id: str, gpu: int) -> Node:
        return await wrap_future(self.api.enable_gpu(node_id, gpu))

    async def enable_node(self, node_id: str) -> Node:
        return await wrap_future(self.api.enable_node(node_id))

    async def pending_resource_requests(self) -> list[GangResourceRequest]:
        return await wrap_future(self.api.list_demand())

    async def set_quota(self, namespace: str, **changes: Unpack[QuotaChanges]) -> Quota:
        return warn(await wrap_future(self.api.update_quota(namespace, **changes)))

    async def remove_quota(self, namespace: str) -> None:
        await wrap_future(self.api.set_quotas(remove=[namespace]))

    async def quotas(self) -> list[TeamStatus]:
        return await wrap_future(self.api.list_teams())

    async def usage(
        self,
        since: Moment = None,
        until: Moment = None,
        *,
        by: str | Sequence[str] = "namespace",
        namespace: str | None = None,
    ) -> list[UsageRecord]:
        return await wrap_future(self.api.list_usage(since, until, by=by, namespace=namespace))

    async def events(
        self, *, limit: int | None = None, **filters: Unpack[EventFilters]
    ) -> list[ClusterEvent]:
        return await wrap_future(self.api.list_events(limit=limit, **filters))

    async def create_token(self, name: str, role: str, *, namespace: str | None = None) -> str:
        return await wrap_future(self.api.create_token(name, role, namespace=namespace))

    async def list_tokens(self) -> list[TokenInfo]:
        return await wrap_future(self.api.list_tokens())

    async def revoke_token(self, name: str) -> None:
        await wrap_future(self.api.revoke_token(name))

    async def close(self) -> None:
        await asyncio.to_thread(self._session.end)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.to_thread(self._session.open)
        except asyncio.CancelledError:
            self._session.abort()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _create(self, specs: Sequence[PlacementGroupSpec]) -> list[PlacementGroup]:
        if not specs:
            return []
        creation = self._session.create(specs)
        return await self._adopt(wrap_future(creation), creation, slice(None))

    async def _adopt(
        self,
        answer: Awaitable[list[SnapshotView]],
        creation: Future[list[SnapshotView]],
        place: slice,
    ) -> list[PlacementGroup]:
        """Wait for handles to some of a creation's groups."""
        try:
            views = await answer
        except asyncio.CancelledError:
            self._session.abandon(creation, place)
            raise
        burst.note_creation()
        return [PlacementGroup(self._session, view) for view in views[place]]
