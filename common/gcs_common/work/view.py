"""The local picture of one group, which the daemon keeps current by pushing changes."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

from gcs_common.model.errors import GcsError, GroupRemoved
from gcs_common.model.requirements import Requirements, parse_requirements
from gcs_protos.v1.group_pb2 import PlacementGroupTableData

Listener: TypeAlias = Callable[[], object]
"""Called after each change, in order, with the view locked; it must not block."""


class GroupView:
    """A group's latest record, and those who listen for the next. It is thread-safe."""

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
        self._listeners: dict[Listener, None] = {}

    @cached_property
    def requirements(self) -> Requirements:
        """The options and policy, in exact units."""
        return parse_requirements(self.record)

    def subscribe(self, listener: Listener) -> None:
        """Call a listener once the view is fresh, and after each change."""
        with self.lock:
            self._listeners[listener] = None
            if self.fresh:
                listener()

    def unsubscribe(self, listener: Listener) -> None:
        """Stop calling a listener. It takes no lock, so a finalizer may call it."""
        self._listeners.pop(listener, None)

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        """Block until the view is fresh and a condition holds, and return False on a timeout."""
        met = threading.Event()

        def check() -> None:
            if condition():
                met.set()

        self.subscribe(check)
        try:
            return met.wait(timeout)
        finally:
            self.unsubscribe(check)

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
                listener()
