"""The streams that keep views current: one for all groups of a lease, or one for a single group."""

from collections.abc import Callable

from gcs_common.model.errors import GcsError, NotFound
from gcs_common.transport import retries
from gcs_common.transport.calls import ClientCall
from gcs_common.work.view import GroupView
from gcs_protos.v1 import group_service_pb2 as pb


class Watch(ClientCall[pb.WatchPlacementGroupsResponse]):
    """Follows one group until it is removed."""

    def __init__(self, view: GroupView) -> None:
        request = pb.WatchPlacementGroupsRequest(placement_group_id=view.id)
        super().__init__(request, pb.WatchPlacementGroupsResponse, retries.while_token_is_good)
        self._view = view

    def received(self, response: pb.WatchPlacementGroupsResponse) -> None:
        for record in response.groups:
            self._view.update(record)
        self._view.freshen()

    def interrupted(self, error: GcsError) -> None:
        self._view.freshen()

    def ended(self, error: GcsError | None) -> None:
        if isinstance(error, NotFound):
            self._view.assume_removed("the daemon no longer has a record of it")
        elif error is not None:
            self._view.end(error)


class Lease(ClientCall[pb.HoldLeaseResponse]):
    """Keeps a lease alive, and follows its groups."""

    def __init__(self, lease_id: str, refresh: Callable[[GroupView], object]) -> None:
        request = pb.HoldLeaseRequest(lease_id=lease_id)
        super().__init__(request, pb.HoldLeaseResponse, retries.while_token_is_good)
        self.id = lease_id
        self._views: dict[str, GroupView] = {}
        self._refresh = refresh
        self._unheard: set[str] = set()

    def adopt(self, view: GroupView) -> None:
        """Follow a group that has just been created under this lease."""
        view.followed = True
        view.freshen()
        if view.error is None:
            self._views[view.id] = view

    def received(self, response: pb.HoldLeaseResponse) -> None:
        for record in response.groups:
            if view := self._views.get(record.placement_group_id):
                self._unheard.discard(view.id)
                view.update(record)
                if view.error is not None:
                    del self._views[view.id]
        # Groups that the opening list leaves out were removed while the stream was down.
        while response.caught_up and self._unheard:
            self._refresh(self._views.pop(self._unheard.pop()))

    def interrupted(self, error: GcsError) -> None:
        self._unheard = set(self._views)

    def ended(self, error: GcsError | None) -> None:
        for view in self._views.values():
            view.end(error or GcsError("the client's lease was taken over"))
