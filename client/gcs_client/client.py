"""The blocking client."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

from gcs_client.api import Api
from gcs_client.burst import burst
from gcs_client.events import EventFilters
from gcs_client.explanations import Explanation
from gcs_client.group import PlacementGroup
from gcs_client.handle import GroupHandle, ids_of
from gcs_client.job import Job, SubmitKeywords, submit
from gcs_client.quotas import Moment, QuotaChanges, warn
from gcs_client.session import ClientSession
from gcs_common.model import limits
from gcs_common.model.arguments import Amounts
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
    """Connect to a daemon: the one given, the one in `GCS_ADDRESS`, or else the local one.

    While the daemon is away a call is repeated for `timeout` seconds, and takes effect once.
    """
    client = Client(address, token=token, namespace=namespace, timeout=timeout)
    client.api.open()
    return client


class Client:
    """A thread-safe connection to a daemon. Its groups last until it closes, unless detached.

    `connect` makes one and checks the connection. One that is made directly connects at first use.
    """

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
        """The daemon's operations as futures of its records, on this client's connection."""

    def placement_group(
        self,
        bundles: Sequence[Amounts],
        strategy: str | None = None,
        name: str = "",
        lifetime: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> PlacementGroup:
        """Ask for a gang of bundles, or else for the first of `fallback_options` that fits.

        Each bundle is a dict from resource name to amount. `strategy` is PACK, the default, SPREAD,
        STRICT_PACK or STRICT_SPREAD. A `name` is unique among the live groups of the namespace.
        With `lifetime="detached"` the group outlives this client.

        Returns once the request, and the scheduler's first answer, are durable.
        """
        spec = build_spec(
            {"bundles": bundles, "strategy": strategy, "name": name, "lifetime": lifetime}
            | keywords
        )
        return self._create([spec])[0]

    def placement_groups(self, specs: Sequence[Spec]) -> list[PlacementGroup]:
        """Create all of these groups or none.

        A spec is a dict of `placement_group`'s arguments, or a `PlacementGroupSpec` message.
        """
        return self._create(build_specs(specs))

    def remove_placement_group(self, group_or_id: GroupHandle | str) -> None:
        """Remove a group and free its bundles. Removing it again does nothing."""
        self.remove_placement_groups([group_or_id])

    def remove_placement_groups(self, groups: Iterable[GroupHandle | str]) -> None:
        """Remove several groups in one commit."""
        self.api.remove_groups(ids_of(groups)).result()

    def get_placement_group(self, name_or_id: str) -> PlacementGroup:
        """A handle to a group. A removed one answers to its id for an hour. Raises `NotFound`."""
        return PlacementGroup(self._session, self._session.get(name_or_id).result())

    def list_placement_groups(self) -> list[PlacementGroup]:
        """Handles to the live groups of this client's namespace, oldest first."""
        return [PlacementGroup(self._session, view) for view in self._session.list_views().result()]

    def plan(
        self,
        bundles: Sequence[Amounts],
        strategy: str | None = None,
        name: str = "",
        lifetime: str | None = None,
        *,
        hypothetical_nodes: Sequence[Mapping[str, Any]] = (),
        **keywords: Unpack[Keywords],
    ) -> Explanation:
        """Say what `placement_group` would get with these arguments, and change nothing.

        `hypothetical_nodes`, dicts of `resources` and `labels`, count beside the real ones.
        """
        spec = build_spec(
            {"bundles": bundles, "strategy": strategy, "name": name, "lifetime": lifetime}
            | keywords
        )
        return self.api.plan(spec, hypothetical_nodes).result()

    def submit(
        self,
        command: Command,
        bundles: Sequence[Amounts] | None = None,
        strategy: str | None = None,
        name: str = "",
        **keywords: Unpack[SubmitKeywords],
    ) -> Job:
        """Have the daemon run a command as a gang, in a group of its own: by default one CPU.

        It takes the arguments of `placement_group` and of `run`. The job outlives this client.
        """
        group = {"bundles": bundles, "strategy": strategy, "name": name}
        return Job(self.api, submit(self.api, command, group, keywords).result())

    def get_job(self, name_or_id: str) -> Job:
        """A handle to a job; of several with a name, the latest. Raises `NotFound`."""
        return Job(self.api, self.api.get_job(name_or_id).result())

    def jobs(
        self,
        *,
        state: str | Iterable[str] = (),
        since: float | None = None,
        limit: int | None = None,
    ) -> list[Job]:
        """The namespace's jobs, latest first, less any that ended over `since` seconds ago."""
        listing = self.api.list_jobs(states=state, since=since, limit=limit)
        return [Job(self.api, record) for record in listing.result()]

    def nodes(self) -> list[Node]:
        """The live nodes, and those that died lately."""
        return self.api.list_nodes().result()

    def drain_node(
        self, node_id: str, deadline_seconds: float | None = None, *, only_if_idle: bool = False
    ) -> Node:
        """Stop new placements on a node, and move its groups away, with notice, by a deadline."""
        return self.api.drain_node(node_id, deadline_seconds, only_if_idle=only_if_idle).result()

    def undrain_node(self, node_id: str) -> Node:
        """Take a drained node back into use."""
        return self.api.undrain_node(node_id).result()

    def cordon_node(self, node_id: str) -> Node:
        """Stop new placements on a node, and leave its groups where they are."""
        return self.api.cordon_node(node_id).result()

    def uncordon_node(self, node_id: str) -> Node:
        """Let a cordoned node take bundles again."""
        return self.api.uncordon_node(node_id).result()

    def enable_gpu(self, node_id: str, gpu: int) -> Node:
        """Take a withdrawn GPU back into use, by its position on its node."""
        return self.api.enable_gpu(node_id, gpu).result()

    def enable_node(self, node_id: str) -> Node:
        """Forget the failures for which a node is avoided."""
        return self.api.enable_node(node_id).result()

    def pending_resource_requests(self) -> list[GangResourceRequest]:
        """Every waiting group in queue order, with all of its options."""
        return self.api.list_demand().result()

    def set_quota(self, namespace: str, **changes: Unpack[QuotaChanges]) -> Quota:
        """Change what is given of a team's quota, keep the rest, and return the whole.

        None drops a field, or one key of it. A key that no node has is logged as a warning.
        """
        return warn(self.api.update_quota(namespace, **changes).result())

    def remove_quota(self, namespace: str) -> None:
        """Leave a team with no quota. Raises `NotFound`."""
        self.api.set_quotas(remove=[namespace]).result()

    def quotas(self) -> list[TeamStatus]:
        """Each team that has a quota or a group, with what it holds and waits for."""
        return self.api.list_teams().result()

    def usage(
        self,
        since: Moment = None,
        until: Moment = None,
        *,
        by: str | Sequence[str] = "namespace",
        namespace: str | None = None,
    ) -> list[UsageRecord]:
        """The resource-hours of a period, by any of namespace, owner and model.

        A time is a datetime, a date or Unix seconds.
        """
        return self.api.list_usage(since, until, by=by, namespace=namespace).result()

    def events(
        self, *, limit: int | None = None, **filters: Unpack[EventFilters]
    ) -> list[ClusterEvent]:
        """What has happened to groups, jobs, nodes and quotas in any namespace, latest first."""
        return self.api.list_events(limit=limit, **filters).result()

    def create_token(self, name: str, role: str, *, namespace: str | None = None) -> str:
        """Make a token, which cannot be shown again.

        `role` is admin, node, bridge, autoscaler, read-only, or user. A user's is for `namespace`,
        or this client's.
        """
        return self.api.create_token(name, role, namespace=namespace).result()

    def list_tokens(self) -> list[TokenInfo]:
        """The tokens that are good, oldest first, without their secrets."""
        return self.api.list_tokens().result()

    def revoke_token(self, name: str) -> None:
        """Void a token, and end its open calls. Raises `NotFound`."""
        self.api.revoke_token(name).result()

    def close(self) -> None:
        """Remove this client's groups, except detached ones, and disconnect."""
        self._session.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _create(self, specs: Sequence[PlacementGroupSpec]) -> list[PlacementGroup]:
        if not specs:
            return []
        creation = self._session.create(specs)
        try:
            views = creation.result()
        except KeyboardInterrupt:
            self._session.abandon(creation)
            raise
        burst.note_creation()
        return [PlacementGroup(self._session, view) for view in views]
