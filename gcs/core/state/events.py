"""What transitions emit. Histories, the cluster's log and the metrics are made from these."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from gcs.core.state.spec import GroupSpec, Phase
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.group_pb2 import Notice


class NodeName(NamedTuple):
    """What people call a node."""

    id: str
    name: str


class NodeEvent(NamedTuple):
    """Something that happened to a node. All other events here are those of a group."""

    node: NodeName
    kind: ClusterEvent.Kind.ValueType
    detail: str
    by: str


class Created(NamedTuple):
    """It is new."""


class Assigned(NamedTuple):
    """It was given a whole option, or else bundles in place of some that it lacked."""

    option_index: int
    bundle_count: int
    whole: bool
    victims: tuple[GroupSpec, ...]
    passed_over: tuple[str, ...]
    borrowed: bool
    nodes: tuple[NodeName, ...]


class Confirmed(NamedTuple):
    """The last of its nodes confirmed an assignment."""

    option_index: int
    whole: bool
    waited: float


class Fault(Enum):
    """How nodes can lose a group its bundles."""

    DIED = auto()
    REFUSED = auto()
    TIMED_OUT = auto()
    BAD_GPU = auto()


class Lost(NamedTuple):
    """A fault of some nodes took bundles from it."""

    option_index: int
    bundle_count: int
    fault: Fault
    nodes: tuple[NodeName, ...]
    detail: str


class Claim(Enum):
    """By what right a group evicts one of another team."""

    ORDER = auto()
    GUARANTEE = auto()
    LOAN = auto()


class Released(NamedTuple):
    """It gave up bundles, once its work had stopped or its notice had run out."""

    option_index: int
    bundle_count: int
    reason: Notice.Reason.ValueType
    evictor: GroupSpec | None
    claim: Claim
    nodes: tuple[NodeName, ...]
    """Those that were drained, or on which its job had failed."""
    drained_by: str
    vacated: tuple[NodeName, ...]
    """Those that the bundles were on."""


class Lapsed(NamedTuple):
    """Its reservation made no progress for so many seconds."""

    seconds: float


class Thawed(NamedTuple):
    """A node that was out of touch had frozen its work for so many seconds."""

    nodes: tuple[NodeName, ...]
    seconds: float


class Paused(NamedTuple):
    """Someone asked it to pause."""

    by: str


class Resumed(NamedTuple):
    """Someone asked it to resume."""

    by: str


class Removed(NamedTuple):
    """It is gone for good."""

    cause: str
    by: str
    nodes: tuple[NodeName, ...]


Event: TypeAlias = (
    Created | Assigned | Confirmed | Lost | Released | Lapsed | Thawed | Paused | Resumed | Removed
)


class GroupChange(NamedTuple):
    """A group that has changed. The scheduler has forgotten one that is REMOVED."""

    spec: GroupSpec
    phase: Phase
    record: bytes
    events: Sequence[Event]
