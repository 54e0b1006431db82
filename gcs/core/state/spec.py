"""What a group asked for, and the phases of its life. Both may leave the core."""

from enum import IntEnum
from typing import NamedTuple

from gcs_common.model.requirements import OptionSpec, Requirements
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record


class GroupSpec(NamedTuple):
    """A request for a group. Scheduling never changes it."""

    id: str
    sequence: int
    name: str
    namespace: str
    lease_id: str
    requirements: Requirements
    owner: str = ""
    array_id: str = ""
    by_user: bool = False

    @property
    def full_owner(self) -> tuple[str, str]:
        """Its namespace and owner."""
        return self.namespace, self.owner

    @property
    def options(self) -> tuple[OptionSpec, ...]:
        """What it may be given."""
        return self.requirements.options_for_users if self.by_user else self.requirements.options


class Phase(IntEnum):
    """Where a group is in its life; `state` in its record."""

    PENDING = Record.PENDING
    PREPARED = Record.PREPARED
    CREATED = Record.CREATED
    RESCHEDULING = Record.RESCHEDULING
    PAUSED = Record.PAUSED
    REMOVED = Record.REMOVED
