"""Every operation of the client, as futures. The sync and asyncio APIs only wait for them."""

import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import NoReturn, TypeVar
from weakref import WeakValueDictionary

from google.protobuf.message import Message

from gcs_client import closing
from gcs_client.burst import burst
from gcs_client.explanations import Explanation
from gcs_client.pages import collect
from gcs_client.specs import build_nodes, flag, number, text
from gcs_client.view import GroupView
from gcs_client.watches import Lease, Watch
from gcs_common.errors import ClientClosed, SerializationError
from gcs_common.model import limits
from gcs_common.model.errors import GcsError, InvalidArgument, Unavailable, quote
from gcs_common.model.requirements import parse_namespace
from gcs_common.transport.calls import Unary
from gcs_common.transport.connection import LONGEST_DELAY, Connection
from gcs_common.transport.target import Target
from gcs_protos.v1 import autoscaler_service_pb2 as autoscaler_pb
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1 import node_service_pb2 as node_pb
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

log = logging.getLogger("gcs_client")

R = TypeVar("R", bound=Message)
T = TypeVar("T")

CONNECT_TIMEOUT = 10.0
CLOSE_TIMEOUT = 10.0
_GLANCE = 0.25


def _same(response: T) -> T:
    return response


class Session:
    """One identity at one daemon. It connects on first use."""

    def __init__(
        self, target: Target, namespace: str, timeout: float = limits.RETRY_SECONDS
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= limits.RETRY_SECONDS:
            raise InvalidArgument(
                f"timeout: is {quote(timeout)}, must be above 0 and at most {limits.RETRY_SECONDS}"
            )
        self.target = target
        self.namespace = parse_namespace(text(namespace, "namespace"))
        self._timeout = timeout
        self.lock = threading.RLock()
        self._connection: Connection | None = None
        self._lease: Lease | None = None
        self._closing = False
        self._held: Callable[[], object] | None = None
        self._views: WeakValueDictionary[str, GroupView] = WeakValueDictionary()
        self._request_ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())

    @property
    def connection(self) -> Connection:
        """The line to the daemon."""
        if (connection := self._connection) is None:
            with self.lock:
                connection = self._connection = self._connection or Connection(self.target)
        return connection

    def open(
        self, patience: float = CONNECT_TIMEOUT, waiting: Callable[[], object] = lambda: None
    ) -> None:
        """Wait until the daemon has proved itself and accepted the token.

        Failed attempts are repeated for `patience` seconds. One that has not failed has reached a
        daemon that is busy, and gets as long as any call. `waiting` is called now and then.
        """
        connection, began, outdated = self.connection, time.monotonic(), None
        try:
            while not wait([connection.opened], min(_GLANCE, self._timeout)).done:
                connection.check_usable()
                waited, failure = time.monotonic() - began, connection.last_error
                if waited < patience - LONGEST_DELAY - _GLANCE:
                    outdated = failure
                if waited >= self._timeout or (waited >= patience and failure is not outdated):
                    cause = failure or f"{self.target.addresses[0]} does not answer"
                    raise Unavailable(f"{cause}. Is the daemon running? `gcs up` starts one")
                waiting()
            connection.opened.result()
        except BaseException:
            connection.close()
            raise
        closing.pending[self.close] = None

    def close(self) -> None:
        """End the lease, which removes its groups, and disconnect."""
        closing.pending.pop(self.close, None)
        if self._connection is None or self._connection.inherited:
            return
        with self.lock:
            self.flush()
            lease, self._lease, self._closing = self._lease, None, True
        try:
            if lease is not None:
                request = pb.EndLeaseRequest(request_id=self.request_id(), lease_id=lease.id)
                self.call(request, pb.EndLeaseResponse).result(min(self._timeout, CLOSE_TIMEOUT))
        except (GcsError, TimeoutError):
            log.warning("could not reach the daemon; this client's groups end with its lease")
        finally:
            self._connection.close()

    def disconnect(self) -> None:
        """Give up the connection and its threads. A later call opens another."""
        with self.lock:
            connection, self._connection = self._connection, None
        if connection is not None:
            connection.close(wait=False)

    def __reduce__(self) -> NoReturn:
        raise SerializationError(
            "a client cannot be pickled, since it holds a token and a lease. "
            "Pass a group's handle, or call connect() in the other process"
        )

    def request_id(self) -> str:
        """A new id, under which a write takes effect once however often it is sent."""
        return next(self._request_ids)

    def hold(self, send: Callable[[], object]) -> None:
        """Keep back a call until `flush`, or until any other is made. The caller has the lock."""
        self.flush()
        self._held = send

    def flush(self) -> None:
        """Make the call that has been kept back, if there is one."""
        if self._held is not None and not self.connection.inherited:
            with self.lock:
                send, self._held = self._held, None
                if send is not None:
                    send()

    def call(self, request: Message, response_type: type[R]) -> Future[R]:
        """Make any unary call that is safe to repeat."""
        return self.convert(request, response_type, _same)

    def convert(self, request: Message, response_type: type[R], fn: Callable[[R], T]) -> Future[T]:
        """As `call`, and apply `fn` to the response before any later message is handled."""
        self.flush()
        call = Unary(request, response_type, fn, self._timeout)
        self.connection.start(call)
        return call.future

    def create(self, specs: Sequence[PlacementGroupSpec]) -> Future[list[GroupView]]:
        """Create groups, all or none."""

        def adopt(response: pb.CreatePlacementGroupsResponse) -> list[GroupView]:
            views = list(map(self._view, response.groups, response.secrets))
            for view in views:
                if lease is not None and view.record.lease_id:
                    lease.adopt(view)
            return views

        self.connection.check_usable()  # Before the lock, which a fork may have inherited held.
        # Sent under the lock, so that it cannot reach the daemon after the end of its lease.
        with self.lock:
            lease = None if all(spec.detached for spec in specs) else self._hold_lease()
            request = pb.CreatePlacementGroupsRequest(
                request_id=self.request_id(),
                namespace=self.namespace,
                lease_id=lease.id if lease else "",
                groups=specs,
                next_step=burst.next_step(),
            )
            return self.convert(request, pb.CreatePlacementGroupsResponse, adopt)

    def abandon(self, creation: Future[list[GroupView]], place: slice = slice(None)) -> None:
        """Remove groups whose creator stopped waiting, since nobody has a handle to them."""

        def remove(_: object) -> None:
            if creation.exception() is None:
                self.remove(view.id for view in creation.result()[place])

        creation.add_done_callback(remove)

    def remove(self, ids: Iterable[str]) -> Future[pb.RemovePlacementGroupsResponse]:
        """Remove groups."""
        request = pb.RemovePlacementGroupsRequest(
            request_id=self.request_id(), placement_group_ids=ids
        )
        return self.call(request, pb.RemovePlacementGroupsResponse)

    def get(self, name_or_id: str) -> Future[GroupView]:
        """Fetch a group's record and secret."""
        return self.convert(
            pb.GetPlacementGroupRequest(
                name_or_id=text(name_or_id, "name_or_id"), namespace=self.namespace
            ),
            pb.GetPlacementGroupResponse,
            lambda response: self._view(response.group, response.secret),
        )

    def list_groups(self, all_namespaces: bool = False) -> Future[list[GroupView]]:
        """Fetch the records of live groups."""
        return collect(
            self.call,
            pb.ListPlacementGroupsRequest(namespace=self.namespace, all_namespaces=all_namespaces),
            pb.ListPlacementGroupsResponse,
            lambda page: map(self._view, page.groups),
        )

    def nodes(self) -> Future[list[Node]]:
        """Fetch the records of nodes."""
        request = node_pb.ListNodesRequest()
        return collect(self.call, request, node_pb.ListNodesResponse, lambda page: page.nodes)

    def demand(self) -> Future[list[GangResourceRequest]]:
        """Fetch what is waiting."""
        return collect(
            self.call,
            autoscaler_pb.GetPendingGangResourceRequestsRequest(),
            autoscaler_pb.GetPendingGangResourceRequestsResponse,
            lambda page: page.requests,
        )

    def explain(self, group_id: str) -> Future[Explanation]:
        """Ask where a group stands."""
        request = pb.ExplainPlacementGroupRequest(name_or_id=group_id)
        return self.convert(request, pb.ExplainPlacementGroupResponse, _explanation)

    def plan(self, spec: PlacementGroupSpec, hypothetical: object = ()) -> Future[Explanation]:
        """Ask where a group would stand."""
        nodes = build_nodes(hypothetical, "hypothetical_nodes")
        request = pb.PlanRequest(group=spec, namespace=self.namespace, hypothetical_nodes=nodes)
        return self.convert(request, pb.PlanResponse, _explanation)

    def pause(self, group_id: str) -> Future[GroupView]:
        """Pause a group."""
        return self.convert(
            pb.PausePlacementGroupRequest(
                request_id=self.request_id(), placement_group_id=group_id
            ),
            pb.PausePlacementGroupResponse,
            lambda response: self._view(response.group),
        )

    def resume(self, group_id: str) -> Future[GroupView]:
        """Resume a group."""
        return self.convert(
            pb.ResumePlacementGroupRequest(
                request_id=self.request_id(), placement_group_id=group_id
            ),
            pb.ResumePlacementGroupResponse,
            lambda response: self._view(response.group),
        )

    def drain(self, node_id: str, deadline: float | None, only_if_idle: bool) -> Future[Node]:
        """Drain a node."""
        request = node_pb.DrainNodeRequest(
            request_id=self.request_id(),
            node_id=text(node_id, "node_id"),
            deadline_seconds=None if deadline is None else number(deadline, "deadline_seconds"),
            only_if_idle=flag(only_if_idle, "only_if_idle"),
        )
        return self.convert(request, node_pb.DrainNodeResponse, lambda response: response.node)

    def undrain(self, node_id: str) -> Future[Node]:
        """Take a node back into use."""
        request = node_pb.UndrainNodeRequest(
            request_id=self.request_id(), node_id=text(node_id, "node_id")
        )
        return self.convert(request, node_pb.UndrainNodeResponse, lambda response: response.node)

    def follow(self, view: GroupView) -> None:
        """See to it that changes are pushed to a view."""
        burst.end()
        if self._connection is not None and self._connection.inherited:
            self._connection.check_usable()
        if view.followed:
            return
        with view.lock:
            if not view.followed and view.error is None:
                self._views[view.id] = view
                self.connection.start(Watch(view))
            view.followed = True

    def _hold_lease(self) -> Lease:
        if self._closing:
            raise ClientClosed("the client is closed")
        if self._lease is None:
            self._lease = Lease(secrets.token_hex(16), self._refresh)
            self.connection.start(self._lease)
        return self._lease

    def _refresh(self, view: GroupView) -> None:
        view.followed = False
        try:
            self.follow(view)
        except ClientClosed as error:
            view.end(error)

    def _view(self, record: PlacementGroupTableData, secret: str = "") -> GroupView:
        view = self._views.get(record.placement_group_id)
        if view is None:
            view = self._views[record.placement_group_id] = GroupView(record)
        view.secret = secret or view.secret
        view.update(record)
        return view


def _explanation(response: pb.ExplainPlacementGroupResponse | pb.PlanResponse) -> Explanation:
    return Explanation.from_proto(response.explanation)
