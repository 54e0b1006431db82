"""What the sync and asyncio clients share. Each operation is a future, for which they only wait."""

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar
from weakref import WeakValueDictionary

from google.protobuf.message import Message

from gcs_client import closing
from gcs_client.api import Api
from gcs_client.burst import burst
from gcs_client.futures import then
from gcs_client.snapshots import SnapshotView
from gcs_client.watches import Lease, Watch
from gcs_common.model import limits
from gcs_common.model.arguments import text
from gcs_common.model.errors import ClientClosed, GcsError, PermissionDenied
from gcs_common.transport.calls import Unary, same
from gcs_common.transport.target import Target
from gcs_common.work.view import GroupView
from gcs_protos.v1 import group_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

log = logging.getLogger("gcs_client")

R = TypeVar("R", bound=Message)
T = TypeVar("T")

_CLOSE_SECONDS = 10.0


class ClientSession(Api):
    """Adds the state behind a client and its handles: a lease, and one view of each group."""

    def __init__(
        self, target: Target, namespace: str, timeout: float = limits.RETRY_SECONDS
    ) -> None:
        super().__init__(target, namespace, timeout)
        self._lease: Lease | None = None
        self._closing = False
        self._held: Callable[[], object] | None = None
        self._views: WeakValueDictionary[str, SnapshotView] = WeakValueDictionary()

    def end(self) -> None:
        """End the lease, which removes its groups, and close."""
        if self._connected is None or self._connected.inherited:
            return
        with self._lock:
            self.flush()
            lease, self._lease, self._closing = self._lease, None, True
        try:
            if lease is not None:
                request = pb.EndLeaseRequest(lease_id=lease.id)
                ended = self._write(request, pb.EndLeaseResponse, same)
                ended.result(min(self._timeout, _CLOSE_SECONDS))
        except PermissionDenied:
            pass  # A token that may not end a lease could not hold one either.
        except (GcsError, TimeoutError):
            log.warning("could not reach the daemon; this client's groups end with its lease")
        finally:
            self.close()

    def disconnect(self) -> None:
        """Give up the connection and its threads. A later call opens another."""
        with self._lock:
            connection, self._connected = self._connected, None
        if connection is not None:
            connection.close(wait=False)

    def abort(self) -> None:
        """Close without waiting, even if no connection has been made yet."""
        self._connection.close(wait=False)

    def ordered(self) -> threading.RLock:
        """The lock under which calls are put in order."""
        self._connection.check_usable()  # First, since a fork may have inherited the lock held.
        return self._lock

    def hold(self, send: Callable[[], object]) -> None:
        """Keep back a call until `flush`, or until any other is made. The caller has the lock."""
        self.flush()
        self._held = send

    def flush(self) -> None:
        """Make the call that has been kept back, if there is one."""
        if self._held is not None and not self._connection.inherited:
            with self._lock:
                send, self._held = self._held, None
                if send is not None:
                    send()

    def create(self, specs: Sequence[PlacementGroupSpec]) -> Future[list[SnapshotView]]:
        """Create groups, all or none."""

        def adopt(response: pb.CreatePlacementGroupsResponse) -> list[SnapshotView]:
            views = list(map(self.view_of, response.groups, response.secrets))
            for view in views:
                if lease is not None and view.record.lease_id:
                    lease.adopt(view)
            return views

        # Sent under the lock, so that it cannot reach the daemon after the end of its lease.
        with self.ordered():
            lease = None if all(spec.detached for spec in specs) else self._hold_lease()
            request = pb.CreatePlacementGroupsRequest(
                namespace=self.namespace,
                lease_id=lease.id if lease else "",
                groups=specs,
                next_step=burst.next_step(),
            )
            return self._write(request, pb.CreatePlacementGroupsResponse, adopt)

    def abandon(self, creation: Future[list[SnapshotView]], place: slice = slice(None)) -> None:
        """Remove groups whose creator stopped waiting, since nobody has a handle to them."""

        def remove(_: object) -> None:
            if creation.exception() is None:
                self.remove_groups(view.id for view in creation.result()[place])

        creation.add_done_callback(remove)

    def get(self, name_or_id: str) -> Future[SnapshotView]:
        """Fetch a group's record and secret."""
        return self._convert(
            pb.GetPlacementGroupRequest(
                name_or_id=text(name_or_id, "name_or_id"), namespace=self.namespace
            ),
            pb.GetPlacementGroupResponse,
            lambda response: self.view_of(response.group, response.secret),
        )

    def list_views(self) -> Future[list[SnapshotView]]:
        """Fetch the live groups of the namespace."""
        return then(self.list_groups(), lambda records: list(map(self.view_of, records)))

    def follow(self, view: GroupView) -> None:
        """See to it that changes are pushed to a view."""
        burst.end()
        if self._connected is not None and self._connected.inherited:
            self._connected.check_usable()
        if view.followed:
            return
        with view.lock:
            if not view.followed and view.error is None:
                self._connection.start(Watch(view))
            view.followed = True

    def view_of(self, record: PlacementGroupTableData, secret: str = "") -> SnapshotView:
        """The session's one view of a group, brought up to date with a record."""
        view = self._views.get(record.placement_group_id)
        if view is None:
            view = self._views[record.placement_group_id] = SnapshotView(record)
        view.secret = secret or view.secret
        view.update(record)
        return view

    def _lease_id(self) -> str:
        with self.ordered():
            return self._hold_lease().id

    def _hold_lease(self) -> Lease:
        if self._closing:
            raise ClientClosed("the client is closed")
        if self._lease is None:
            self._lease = Lease(secrets.token_hex(16), self._refresh)
            self._connection.start(self._lease)
            closing.pending[self] = self.end
        return self._lease

    def _refresh(self, view: GroupView) -> None:
        view.followed = False
        try:
            self.follow(view)
        except ClientClosed as error:
            view.end(error)

    def _start(self, call: Unary[R, T]) -> Future[T]:
        self.flush()
        return super()._start(call)
