"""What transitions emit. A group's history and the daemon's metrics are made from these."""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from gcs.core.state.spec import GroupSpec
from gcs_protos.v1.group_pb2 import Notice


class NodeName(NamedTuple):
    """What people call a node."""

    id: str
    name: str


class Created(NamedTuple):
    """It is new."""


class Assigned(NamedTuple):
    """It was given a whole option, or else bundles in place of some that it lacked."""

    option_index: int
    bundle_count: int
    whole: bool
    victims: list[GroupSpec]
    passed_over: tuple[str, ...]
    borrowed: bool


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
    nodes: list[NodeName]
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
    nodes: list[NodeName]
    """Those that were drained, or on which its job had failed."""
    drained_by: str


class Lapsed(NamedTuple):
    """Its reservation made no progress for so many seconds."""

    seconds: float


class Thawed(NamedTuple):
    """A node that was out of touch had frozen its work for so many seconds."""

    nodes: list[NodeName]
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


Event: TypeAlias = (
    Created | Assigned | Confirmed | Lost | Released | Lapsed | Thawed | Paused | Resumed | Removed
)
