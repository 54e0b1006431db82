"""Every operation of the daemon, as a future of the schema's own messages."""

import copy
import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar, Unpack

from google.protobuf.message import Message

from gcs_client import closing
from gcs_client.events import EventFilters, events_request
from gcs_client.explanations import Explanation
from gcs_client.futures import in_thread, then
from gcs_client.log_feed import LogFeed
from gcs_client.pages import collect
from gcs_client.quotas import Moment, QuotaChanges, update_request, usage_request
from gcs_common.model import limits
from gcs_common.model.arguments import count, flag, number, text
from gcs_common.model.errors import (
    GcsError,
    InvalidArgument,
    PermissionDenied,
    SerializationError,
    Unavailable,
    quote,
)
from gcs_common.model.requirements import DEFAULT_NAMESPACE, parse_namespace
from gcs_common.model.specs import build_nodes
from gcs_common.transport import retries
from gcs_common.transport.calls import Download, Unary, same
from gcs_common.transport.connection import RECONNECT_BACKOFF, Connection
from gcs_common.transport.feed import Feed
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Token
from gcs_common.work import runs
from gcs_protos.v1 import autoscaler_service_pb2 as autoscaler_pb
from gcs_protos.v1 import backup_service_pb2 as backup_pb
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1 import node_service_pb2 as node_pb
from gcs_protos.v1 import quota_service_pb2 as quota_pb
from gcs_protos.v1 import run_service_pb2 as run_pb
from gcs_protos.v1 import token_service_pb2 as token_pb
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport, AutoscalerStatus
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.event_service_pb2 import ListEventsResponse
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.job_pb2 import JobRecord
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.quota_pb2 import Quota, TeamStatus
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec
from gcs_protos.v1.token_service_pb2 import TokenInfo
from gcs_protos.v1.work_pb2 import RunSpec

R = TypeVar("R", bound=Message)
T = TypeVar("T")

ROLES = {name.lower().replace("_", "-"): role for name, role in TokenInfo.Role.items() if role}
"""The roles of tokens, by the names that users write."""

_CONNECT_SECONDS = 10.0
_POLL_SECONDS = 0.25


class Api:
    """For tools, which read records and make many calls at once. It connects on first use.

    A future's callbacks run on the connection's thread, and must not block.
    """

    def __init__(
        self,
        target: Target,
        namespace: str = DEFAULT_NAMESPACE,
        timeout: float = limits.RETRY_SECONDS,
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= limits.RETRY_SECONDS:
            raise InvalidArgument(
                f"timeout: is {quote(timeout)}, must be above 0 and at most {limits.RETRY_SECONDS}"
            )
        self.target: Target = target
        self.namespace: str = parse_namespace(text(namespace, "namespace"))
        self._timeout = timeout
        self._lock = threading.RLock()
        self._connected: Connection | None = None
        self._request_ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())

    def open(
        self, patience: float = _CONNECT_SECONDS, waiting: Callable[[], object] = lambda: None
    ) -> None:
        """Wait until the daemon has proved itself and accepted the token.

        Failed attempts are repeated for `patience` seconds. One that has not failed has reached a
        daemon that is busy, and gets as long as any call. `waiting` is called now and then.
        """
        connection, began, outdated = self._connection, time.monotonic(), None
        try:
            while not wait([connection.opened], min(_POLL_SECONDS, self._timeout)).done:
                connection.check_usable()
                waited, failure = time.monotonic() - began, connection.last_error
                if waited < patience - RECONNECT_BACKOFF.longest - _POLL_SECONDS:
                    outdated = failure
                if waited >= self._timeout or (waited >= patience and failure is not outdated):
                    cause = failure or f"{self.target.addresses[0]} does not answer"
                    if self.target.addresses[0].is_loopback:
                        raise Unavailable(f"{cause}. Is the daemon running? `gcs up` starts one")
                    raise Unavailable(
                        f"{cause}. Is the daemon running? Other machines can reach it only if its "
                        "--listen allows that, and no firewall is in the way"
                    )
                waiting()
            connection.opened.result()
        except BaseException:
            connection.close()
            raise
        closing.pending.setdefault(self, self.close)

    def close(self) -> None:
        """Disconnect. Open calls, and later ones, fail with `ClientClosed`."""
        closing.pending.pop(self, None)
        if self._connected is not None:
            self._connected.close()

    @property
    def outage(self) -> GcsError | None:
        """Why the daemon cannot be reached, while it cannot."""
        return self._connection.last_error

    def call(self, request: Message, response_type: type[R]) -> Future[R]:
        """Make any unary call. It may be repeated as it is, so give a write a `request_id`."""
        return self._convert(request, response_type, same)

    def create_groups(self, specs: Sequence[PlacementGroupSpec]) -> Future[list[Record]]:
        """Create groups, all or none, which stay until they are removed."""
        request = pb.CreatePlacementGroupsRequest(namespace=self.namespace, groups=specs)
        return self._write(request, pb.CreatePlacementGroupsResponse, lambda r: list(r.groups))

    def get_group(self, name_or_id: str, *, abbreviated: bool = False) -> Future[Record]:
        """Fetch a group's record. If `abbreviated`, the start of an id will do."""
        request = pb.GetPlacementGroupRequest(
            name_or_id=text(name_or_id, "group"), namespace=self.namespace, abbreviated=abbreviated
        )
        return self._convert(request, pb.GetPlacementGroupResponse, lambda r: r.group)

    def list_groups(self, *, all_namespaces: bool = False) -> Future[list[Record]]:
        """Fetch the records of live groups, oldest first."""
        request = pb.ListPlacementGroupsRequest(
            namespace=self.namespace, all_namespaces=all_namespaces
        )
        return collect(self.call, request, pb.ListPlacementGroupsResponse, lambda r: r.groups)

    def watch_groups(
        self,
        group_id: str = "",
        *,
        all_namespaces: bool = False,
        after_revision: int = 0,
        reopen: bool = False,
    ) -> Feed[pb.WatchPlacementGroupsResponse]:
        """Follow one group, or all. A break in the connection is raised, unless `reopen` is set."""
        request = pb.WatchPlacementGroupsRequest(
            placement_group_id=group_id,
            namespace=self.namespace,
            all_namespaces=all_namespaces,
            after_revision=after_revision,
        )
        retry = retries.while_token_is_good if reopen else retries.never
        return self._connection.stream(request, pb.WatchPlacementGroupsResponse, retry)

    def remove_groups(self, ids: Iterable[str]) -> Future[pb.RemovePlacementGroupsResponse]:
        """Remove groups in one commit."""
        request = pb.RemovePlacementGroupsRequest(placement_group_ids=ids)
        return self._write(request, pb.RemovePlacementGroupsResponse, same)

    def pause_group(self, group_id: str) -> Future[Record]:
        """Have a group give its resources back, and keep its request."""
        request = pb.PausePlacementGroupRequest(placement_group_id=group_id)
        return self._write(request, pb.PausePlacementGroupResponse, lambda r: r.group)

    def resume_group(self, group_id: str) -> Future[Record]:
        """Let a paused group ask for resources again."""
        request = pb.ResumePlacementGroupRequest(placement_group_id=group_id)
        return self._write(request, pb.ResumePlacementGroupResponse, lambda r: r.group)

    def explain_group(self, group_id: str) -> Future[Explanation]:
        """Ask why a group has the option it has, or none."""
        request = pb.ExplainPlacementGroupRequest(name_or_id=group_id)
        return self._convert(request, pb.ExplainPlacementGroupResponse, _explanation)

    def plan(
        self, spec: PlacementGroupSpec, hypothetical_nodes: object = ()
    ) -> Future[Explanation]:
        """Ask what a group would get, and change nothing."""
        nodes = build_nodes(hypothetical_nodes, "hypothetical_nodes")
        request = pb.PlanRequest(group=spec, namespace=self.namespace, hypothetical_nodes=nodes)
        return self._convert(request, pb.PlanResponse, _explanation)

    def group_token(self, group_id: str) -> Future[Token]:
        """Fetch the token with which a group's nodes are called."""

        def token(response: pb.GetPlacementGroupResponse) -> Token:
            if not response.secret:
                raise PermissionDenied(f"this token may not run work in the group {group_id}")
            return replace(self.target.token, secret=response.secret)

        request = pb.GetPlacementGroupRequest(name_or_id=group_id)
        return then(self.call(request, pb.GetPlacementGroupResponse), token)

    def submit_job(
        self,
        request: run_pb.SubmitJobRequest,
        *,
        workdir: runs.Path | None = None,
        attached: bool = False,
    ) -> Future[JobRecord]:
        """Submit a job, after a snapshot of `workdir`. An `attached` one ends with its client."""
        request = copy.deepcopy(request)
        request.namespace = request.namespace or self.namespace

        def submit() -> Future[JobRecord]:
            if attached:
                request.lease_id = self._lease_id()
            return self._write(request, run_pb.SubmitJobResponse, lambda r: r.job)

        def send_and_submit(folder: runs.Path) -> JobRecord:
            sent = self.send_workdir(folder, request.placement_group_id)
            request.spec.cwd.snapshot_id = sent.result()
            return submit().result()

        return submit() if workdir is None else in_thread(partial(send_and_submit, workdir))

    def send_workdir(self, folder: runs.Path, group_id: str = "") -> Future[str]:
        """Send a snapshot of a folder, which is kept while a group lives. The result is its id."""
        from gcs_client.workdir import send_folder  # Few programs need what it imports.

        path = runs.as_path(folder, "workdir")
        return in_thread(partial(send_folder, self.call, path, self.namespace, group_id))

    def start_run(
        self, group_id: str, spec: RunSpec, *, remove_group: bool = False
    ) -> Future[run_pb.StartRunResponse]:
        """Submit a job to an idle group, and perhaps have the group removed afterwards."""
        request = run_pb.StartRunRequest(
            placement_group_id=group_id,
            spec=spec,
            remove_group=remove_group,
        )
        return self._write(request, run_pb.StartRunResponse, same)

    def rerun_job(self, name_or_id: str) -> Future[JobRecord]:
        """Submit a job again."""
        request = run_pb.RerunJobRequest(
            name_or_id=text(name_or_id, "job"), namespace=self.namespace
        )
        return self._write(request, run_pb.RerunJobResponse, lambda r: r.job)

    def get_job(self, name_or_id: str) -> Future[JobRecord]:
        """Fetch a job's record."""
        request = run_pb.GetJobRequest(name_or_id=text(name_or_id, "job"), namespace=self.namespace)
        return self._convert(request, run_pb.GetJobResponse, lambda r: r.job)

    def list_jobs(
        self,
        *,
        states: str | Iterable[str] = (),
        since: float | None = None,
        array_id: str = "",
        namespace: str | None = None,
        all_namespaces: bool = False,
        limit: int | None = None,
    ) -> Future[list[JobRecord]]:
        """Fetch the jobs that have not ended, newest first, and then the others, by their ends."""
        request = run_pb.ListJobsRequest(
            namespace=self.namespace if namespace is None else text(namespace, "namespace"),
            all_namespaces=all_namespaces,
            states=map(_job_state, [states] if isinstance(states, str) else states),
            since_seconds=None if since is None else number(since, "since"),
            array_id=array_id,
            page_size=0 if limit is None else count(limit, "limit"),
        )
        pages = collect(self.call, request, run_pb.ListJobsResponse, lambda r: r.jobs, limit)
        return then(pages, lambda jobs: list({job.job_id: job for job in jobs}.values())[:limit])

    def wait_job(self, name_or_id: str, *, until_started: bool = False) -> Future[JobRecord]:
        """Wait until a job has ended, or started, through any absence of the daemon."""
        request = run_pb.WaitJobRequest(
            name_or_id=text(name_or_id, "job"),
            namespace=self.namespace,
            until_started=until_started,
        )
        return self._start(Unary(request, run_pb.WaitJobResponse, lambda r: r.job, math.inf))

    def cancel_job(self, job_id: str, *, kill: bool = False) -> Future[JobRecord]:
        """Stop a job, with notice or else at once."""
        request = run_pb.CancelJobRequest(job_id=text(job_id, "job_id"), kill=flag(kill, "kill"))
        return self._write(request, run_pb.CancelJobResponse, lambda r: r.job)

    def signal_job(self, job_id: str, signal: int | str) -> Future[run_pb.SignalJobResponse]:
        """Send a signal to a job's running ranks."""
        name = runs.parse_signal(signal, "signal").name
        request = run_pb.SignalJobRequest(job_id=text(job_id, "job_id"), signal=name)
        return self._write(request, run_pb.SignalJobResponse, same)

    def read_run_log(
        self,
        name_or_id: str,
        *,
        follow: bool = False,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        pace: bool = False,
    ) -> Feed[run_pb.ReadRunLogResponse]:
        """A job's output, which is fetched as it is read. It rides out a restart of the daemon."""
        request = run_pb.ReadRunLogRequest(
            name_or_id=text(name_or_id, "name_or_id"),
            namespace=self.namespace,
            follow=follow,
            one_page=True,
            pace=pace,
        )
        for name, value in (("rank", rank), ("attempt", attempt), ("tail", tail)):
            if value is not None:
                setattr(request, name, count(value, name))
        return LogFeed(self._connection, request, self._timeout)

    def list_nodes(self) -> Future[list[Node]]:
        """Fetch the live nodes, and those that died lately."""
        request = node_pb.ListNodesRequest()
        return collect(self.call, request, node_pb.ListNodesResponse, lambda r: r.nodes)

    def drain_node(
        self,
        node_id: str,
        deadline_seconds: float | None = None,
        *,
        only_if_idle: bool = False,
        only_if_movable: bool = False,
    ) -> Future[Node]:
        """Stop new placements on a node, and move its groups away by a deadline."""
        request = node_pb.DrainNodeRequest(node_id=text(node_id, "node_id"))
        if deadline_seconds is not None:
            request.deadline_seconds = number(deadline_seconds, "deadline_seconds")
        request.only_if_idle = flag(only_if_idle, "only_if_idle")
        request.only_if_movable = flag(only_if_movable, "only_if_movable")
        return self._write(request, node_pb.DrainNodeResponse, lambda r: r.node)

    def undrain_node(self, node_id: str) -> Future[Node]:
        """Take a drained node back into use."""
        request = node_pb.UndrainNodeRequest(node_id=text(node_id, "node_id"))
        return self._write(request, node_pb.UndrainNodeResponse, lambda r: r.node)

    def cordon_node(self, node_id: str) -> Future[Node]:
        """Stop new placements on a node, and leave its groups where they are."""
        request = node_pb.CordonNodeRequest(node_id=text(node_id, "node_id"))
        return self._write(request, node_pb.CordonNodeResponse, lambda r: r.node)

    def uncordon_node(self, node_id: str) -> Future[Node]:
        """Let a cordoned node take bundles again."""
        request = node_pb.UncordonNodeRequest(node_id=text(node_id, "node_id"))
        return self._write(request, node_pb.UncordonNodeResponse, lambda r: r.node)

    def enable_gpu(self, node_id: str, gpu: int) -> Future[Node]:
        """Take a withdrawn GPU back into use, by its position on its node."""
        request = node_pb.EnableGpuRequest(node_id=text(node_id, "node_id"), gpu=count(gpu, "gpu"))
        return self._write(request, node_pb.EnableGpuResponse, lambda r: r.node)

    def enable_node(self, node_id: str) -> Future[Node]:
        """Forget the failures for which a node is avoided."""
        request = node_pb.EnableNodeRequest(node_id=text(node_id, "node_id"))
        return self._write(request, node_pb.EnableNodeResponse, lambda r: r.node)

    def list_demand(self) -> Future[list[GangResourceRequest]]:
        """Fetch every waiting group, in queue order."""
        request = autoscaler_pb.GetPendingGangResourceRequestsRequest()
        response_type = autoscaler_pb.GetPendingGangResourceRequestsResponse
        return collect(self.call, request, response_type, lambda r: r.requests)

    def poll_cluster(
        self, known_version: int = 0, wait_seconds: float = 0
    ) -> Future[autoscaler_pb.PollClusterResponse]:
        """Fetch one view of demand and nodes. One with `known_version` is unchanged, and empty."""
        request = autoscaler_pb.PollClusterRequest(
            known_version=known_version, wait_seconds=wait_seconds
        )
        return self._download(request, autoscaler_pb.PollClusterResponse, wait_seconds)

    def report_autoscaler(
        self, report: AutoscalerReport, ttl_seconds: float | None = None
    ) -> Future[autoscaler_pb.ReportAutoscalerResponse]:
        """Replace an autoscaler's report."""
        request = autoscaler_pb.ReportAutoscalerRequest(report=report, ttl_seconds=ttl_seconds)
        return self.call(request, autoscaler_pb.ReportAutoscalerResponse)

    def list_autoscalers(self) -> Future[list[AutoscalerStatus]]:
        """Fetch the reports that have not expired."""
        request = autoscaler_pb.ListAutoscalersRequest()
        return collect(
            self.call, request, autoscaler_pb.ListAutoscalersResponse, lambda r: r.autoscalers
        )

    def set_quotas(
        self, quotas: Iterable[Quota] = (), remove: Iterable[str] = (), validate_only: bool = False
    ) -> Future[quota_pb.SetQuotasResponse]:
        """Replace the whole quotas of some teams, and remove those of others, all or none."""
        names = [text(namespace, "namespace") for namespace in remove]
        request = quota_pb.SetQuotasRequest(
            quotas=quotas, remove=names, validate_only=validate_only
        )
        return self._write(request, quota_pb.SetQuotasResponse, same)

    def update_quota(
        self, namespace: str, **changes: Unpack[QuotaChanges]
    ) -> Future[quota_pb.UpdateQuotaResponse]:
        """Change parts of a team's quota."""
        return self._write(update_request(namespace, changes), quota_pb.UpdateQuotaResponse, same)

    def list_teams(self) -> Future[list[TeamStatus]]:
        """Fetch where each team that has a quota or a group stands."""
        request = quota_pb.ListTeamsRequest()
        return collect(self.call, request, quota_pb.ListTeamsResponse, lambda r: r.teams)

    def list_usage(
        self,
        since: Moment = None,
        until: Moment = None,
        *,
        by: str | Sequence[str] = "namespace",
        namespace: str | None = None,
    ) -> Future[list[quota_pb.UsageRecord]]:
        """Fetch the resource-hours of a period."""
        request = usage_request(since, until, by, namespace)
        return collect(self.call, request, quota_pb.ListUsageResponse, lambda r: r.records)

    def list_events(
        self, *, limit: int | None = None, **filters: Unpack[EventFilters]
    ) -> Future[list[ClusterEvent]]:
        """Fetch the events that pass some filters, latest first."""
        request = events_request(filters, limit)
        pages = collect(self.call, request, ListEventsResponse, lambda r: r.events, limit)
        return then(pages, lambda events: events[:limit])

    def create_token(self, name: str, role: str, *, namespace: str | None = None) -> Future[str]:
        """Make a token with one of the `ROLES`."""
        if (known := ROLES.get(text(role, "role").lower().replace("_", "-"))) is None:
            raise InvalidArgument(f"role: is {quote(role)}, must be one of {', '.join(ROLES)}")
        if namespace is None:
            namespace = self.namespace if known == TokenInfo.USER else ""
        request = token_pb.CreateTokenRequest(
            name=text(name, "name"), role=known, namespace=text(namespace, "namespace")
        )
        return self._write(request, token_pb.CreateTokenResponse, lambda r: r.token)

    def list_tokens(self) -> Future[list[TokenInfo]]:
        """Fetch the tokens that are good, without their secrets."""
        request = token_pb.ListTokensRequest()
        return collect(self.call, request, token_pb.ListTokensResponse, lambda r: r.tokens)

    def revoke_token(self, name: str) -> Future[token_pb.RevokeTokenResponse]:
        """Void a token."""
        request = token_pb.RevokeTokenRequest(name=text(name, "name"))
        return self._write(request, token_pb.RevokeTokenResponse, same)

    def take_backup(self) -> Future[backup_pb.TakeBackupResponse]:
        """Fetch the cluster's whole state, with its keys."""
        return self._download(backup_pb.TakeBackupRequest(), backup_pb.TakeBackupResponse)

    def list_quarantined_nodes(self) -> Future[list[backup_pb.QuarantinedNode]]:
        """Fetch the nodes that a restore put in quarantine."""
        request = backup_pb.ListQuarantinedNodesRequest()
        return collect(
            self.call, request, backup_pb.ListQuarantinedNodesResponse, lambda r: r.nodes
        )

    def release_nodes(self, node_ids: Iterable[str]) -> Future[backup_pb.ReleaseNodesResponse]:
        """Take nodes out of quarantine."""
        request = backup_pb.ReleaseNodesRequest(node_ids=node_ids)
        return self._write(request, backup_pb.ReleaseNodesResponse, same)

    def __reduce__(self) -> NoReturn:
        raise SerializationError(
            "a client cannot be pickled, since it holds a token and a lease. "
            "Pass a group's handle, or call connect() in the other process"
        )

    @property
    def _connection(self) -> Connection:
        if (connection := self._connected) is None:
            with self._lock:
                connection = self._connected = self._connected or Connection(self.target)
        return connection

    def _lease_id(self) -> str:
        raise InvalidArgument("attached: needs a lease, which only the `api` of a client has")

    def _write(self, request: Any, response_type: type[R], fn: Callable[[R], T]) -> Future[T]:
        """As `_convert`, under a new id by which it takes effect once, however often it is sent."""
        request.request_id = next(self._request_ids)
        return self._convert(request, response_type, fn)

    def _convert(self, request: Message, response_type: type[R], fn: Callable[[R], T]) -> Future[T]:
        """As `call`, and apply `fn` to the response before any later message is handled."""
        return self._start(Unary(request, response_type, fn, self._timeout))

    def _download(self, request: Message, response_type: type[R], wait: float = 0) -> Future[R]:
        return self._start(Download(request, response_type, wait + self._timeout))

    def _start(self, call: Unary[R, T]) -> Future[T]:
        self._connection.start(call)
        return call.future


def _explanation(response: pb.ExplainPlacementGroupResponse | pb.PlanResponse) -> Explanation:
    return Explanation.from_proto(response.explanation)


def _job_state(name: str) -> JobRecord.State.ValueType:
    states = {known: state for known, state in JobRecord.State.items() if state}
    if (state := states.get(text(name, "state").upper())) is None:
        raise InvalidArgument(f"state: is {quote(name)}, must be one of {', '.join(states)}")
    return state
