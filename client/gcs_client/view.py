"""The local picture of one group, which the daemon keeps current by pushing changes."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

from gcs_client.snapshots import Option, Placement, options_of, placement_of
from gcs_common.errors import GroupRemoved
from gcs_common.model.errors import GcsError
from gcs_common.model.requirements import Requirements, parse_requirements
from gcs_protos.v1.group_pb2 import PlacementGroupTableData

Listener: TypeAlias = Callable[["GroupView"], object]
"""Called after each change, in order, with the view locked; it must not block."""


class GroupView:
    """What all of a session's handles to one group share."""

    def __init__(self, record: PlacementGroupTableData) -> None:
        self.id = record.placement_group_id
        self.record = record
        self.secret = ""
        """Empty until the daemon has told it; listings do not."""
        self.followed = False
        """Whether a stream brings changes to this view."""
        self.fresh = False
        """Whether that stream has caught up, or cannot for now. Listeners wait for this."""
        self.error: GcsError | None = None
        """Why there will be no further placement."""
        self.lock = threading.RLock()
        self._placement: Placement | None = None
        self._listeners: dict[Listener, None] = {}

    @cached_property
    def requirements(self) -> Requirements:
        """The options and policy, in exact units."""
        return parse_requirements(self.record)

    @cached_property
    def options(self) -> tuple[Option, ...]:
        """The options, as users read them."""
        return options_of(self.requirements)

    @property
    def active_option_index(self) -> int | None:
        """The index of the chosen option, if there is one."""
        record = self.record
        return record.active_option_index if record.HasField("active_option_index") else None

    @property
    def placement(self) -> Placement | None:
        """The placement, while it is complete and confirmed."""
        with self.lock:
            if self.record.state != PlacementGroupTableData.CREATED:
                return None
            if self._placement is None or self._placement.epoch != self.record.epoch:
                self._placement = placement_of(self.record, self.options)
            return self._placement

    def subscribe(self, listener: Listener) -> None:
        """Call a listener with the view as it is, once that is fresh, and after each change."""
        with self.lock:
            self._listeners[listener] = None
            if self.fresh:
                listener(self)

    def unsubscribe(self, listener: Listener) -> None:
        """Stop calling a listener. It takes no lock, so a finalizer may call it."""
        self._listeners.pop(listener, None)

    def update(self, record: PlacementGroupTableData) -> None:
        """Take a record, unless a later one has been seen."""
        with self.lock:
            if record.revision < self.record.revision or isinstance(self.error, GroupRemoved):
                return
            self.record = record
            if record.state == PlacementGroupTableData.REMOVED:
                self.end(GroupRemoved(self.id, record.removal_cause))
            else:
                self._notify()

    def freshen(self) -> None:
        """Mark the view as the best that can be had."""
        with self.lock:
            if not self.fresh:
                self.fresh = True
                self._notify()

    def assume_removed(self, cause: str) -> None:
        """Record a removal that the daemon will not report."""
        known = self.record
        self.update(
            PlacementGroupTableData(
                placement_group_id=self.id,
                name=known.name,
                namespace=known.namespace,
                scheduling_strategy=known.scheduling_strategy,
                policy=known.policy,
                epoch=known.epoch,
                revision=known.revision,
                state=PlacementGroupTableData.REMOVED,
                removal_cause=cause,
            )
        )

    def end(self, error: GcsError) -> None:
        """Tell listeners that no placement will follow."""
        with self.lock:
            if self.error is None:
                self.error = error
                self.fresh = True
                self._notify()

    def _notify(self) -> None:
        if self.fresh:
            for listener in list(self._listeners):
                listener(self)
