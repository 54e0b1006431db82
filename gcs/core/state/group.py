"""A group: what it asked for, its stored status, and what is worked out from the two."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from gcs.core.placement import Slot
from gcs.core.state.booking import UNBOOKED, Booking
from gcs.core.state.node import NodeInfo
from gcs.core.state.placement import GroupPlacement, Held, LoanId
from gcs.core.state.provisioning import UNREPORTED, ProvisioningStatus
from gcs.core.state.spec import GroupSpec, Phase
from gcs_protos.v1.group_pb2 import Notice

Reason: TypeAlias = Notice.Reason.ValueType


class Proposal(NamedTuple):
    """Slots, by bundle index, that would make a group whole. Bundles left out stay put."""

    option_index: int
    slots: dict[int, Slot]
    passed_over: tuple[str, ...] = ()
    victims: tuple["Group", ...] = ()
    overruled: tuple["Group", ...] = ()
    """Lower groups whose planned moves have reserved some of the capacity."""
    loans: tuple[LoanId, ...] = ()


class Move(NamedTuple):
    """A group's next placement. The table of reservations keeps its capacity."""

    reason: Reason
    proposal: Proposal
    victims: dict["Group", None]
    """Those of the proposal's victims that have yet to leave."""


class ReservedSlots(NamedTuple):
    """Where capacity is kept for a waiting group; see `gcs.v1.Reservation`."""

    option_index: int
    slots: dict[int, Slot]
    progress_time: float


class WorkFailure(NamedTuple):
    """That a group's job failed on a node; see `gcs.v1.WorkFailure`."""

    node_id: str
    option_index: int
    time: float
    repeats: int
    early: bool
    cleared: bool = False


class Leaver(NamedTuple):
    """A group that could make room by leaving, and the price of that."""

    group: "Group"
    level: tuple[float, ...]
    """Nobody of a higher level leaves if those of lower levels would do."""
    cost: int
    claim: bool = False
    """It would give up only what its planned move has reserved."""

    def order(self) -> tuple[tuple[float, ...], int]:
        """The key by which leavers are given."""
        return self.level, self.cost


class Position(NamedTuple):
    """Where a request waits: a queue, and a place in it that lasts while it waits."""

    queue: str
    order: tuple[float, ...]
    claimant: "Group | None" = None
    """The group, if its team's guarantee may put it before the other queues."""


class RequestKind(Enum):
    """Why a group asks for bundles."""

    NEW = auto()
    REPAIR = auto()
    DRAIN = auto()
    UPGRADE = auto()
    RESTART = auto()


class PendingRequest(NamedTuple):
    """The placements that a group would take now."""

    group: "Group"
    kind: RequestKind
    position: Position
    allowed: tuple[int, ...]
    """The options that it would take whole, counting its own bundles as free."""
    fixed: tuple[Slot | None, ...] = ()
    """If not empty, it first tries to keep these slots and fill the others."""
    ready: bool = True
    """False during a short wait, in which it is demand but is not attempted."""
    moving: bool = False
    """It has planned a move that costs others their bundles, and would prefer free capacity."""
    reserving: bool = False
    """It has a reservation, and may evict those who have borrowed from it."""
    quota_version: int = 0
    """Makes it a new request when its team's quota changes."""

    @property
    def overdue(self) -> bool:
        """Whether this is a repair that has run out of time."""
        return self.kind is RequestKind.REPAIR and bool(self.allowed)

    @property
    def is_optional(self) -> bool:
        """Whether the group can do without, and so takes only what is free."""
        return self.kind in (RequestKind.UPGRADE, RequestKind.RESTART)

    def as_borrower(self) -> "PendingRequest":
        """The request as it stands in the order for what is beyond its team's guarantee."""
        return self._replace(position=self.position._replace(claimant=None))

    def is_current(self) -> bool:
        """Whether its group still asks for this."""
        return self.group.cache.request is self


@dataclass(slots=True)
class GroupStatus:
    """What is stored of a group's life. Fields mean the same as in `PlacementGroupTableData`."""

    create_time: float
    waiting_since: float
    patient_since: float
    phase: Phase = Phase.PENDING
    epoch: int = 0
    placement: GroupPlacement | None = None
    move: Move | None = None
    notice: Notice | None = None
    last_notice_id: int = 0
    recent_upgrades: int = 0
    next_upgrade_time: float = 0.0
    infeasible: bool = False
    displaced: bool = False
    pause_requested: bool = False
    removal_cause: str = ""
    reservation: ReservedSlots | None = None
    lapsed_reservations: int = 0
    lapse_time: float = 0.0
    held_seconds: float = 0.0
    held_since: float = 0.0
    failures: tuple[WorkFailure, ...] = ()
    restart_by: float = 0.0

    @property
    def starving_since(self) -> float:
        """When it began to wait, or its last reservation lapsed."""
        return max(self.waiting_since, self.lapse_time)


@dataclass(slots=True)
class GroupCache:
    """What is not stored, but worked out again after a restart."""

    answered: bool = False
    """Whether the scheduler has given its first answer since the creation or resume."""
    request: PendingRequest | None = None
    provisioning: ProvisioningStatus = UNREPORTED
    evictor: "Group | None" = None
    """The group whose move counts on this one leaving."""
    reclaims: int = 0
    """How often it has set out to evict groups of other teams."""
    evicted: dict[str, int] | None = None
    """Its victims since it last lost bundles to anything but eviction, with their `reclaims`."""
    unconfirmed: dict[NodeInfo, None] | None = None
    """While PREPARED, the nodes that have yet to confirm."""
    confirm_by: float = 0.0
    still_running: set[NodeInfo] | None = None
    """While under notice, the nodes on which its work may still run."""
    lost_node: bool = False
    """Whether its placement still names a node that has died."""
    booking: Booking = UNBOOKED
    plan_due: bool = False
    """Whether its next attempt, if that fails, is to look for a reservation."""
    planned_version: int = 0
    """Which version of the cluster it last looked at for one."""
    encoded_spec: bytes = b""
    encoded_demand: tuple[bytes, bytes, float, tuple[int, ...]] | None = None
    """The lasting parts of this request's `GangResourceRequest`, its start and its options."""


class Group:
    """One placement group. Only `transitions` changes its status."""

    __slots__ = ("cache", "history", "id", "options", "policy", "spec", "status")

    def __init__(self, spec: GroupSpec, status: GroupStatus) -> None:
        self.spec, self.status, self.cache = spec, status, GroupCache()
        self.id, self.options = spec.id, spec.options
        self.policy = spec.requirements.policy
        self.history = b""
        """Its past events, encoded as a part of its record."""

    @property
    def nodes(self) -> Collection[NodeInfo]:
        """The nodes on which it has bundles."""
        return placement.nodes if (placement := self.status.placement) else ()

    @property
    def divisible(self) -> bool:
        """Whether its policy and its nodes let it keep some bundles while it loses others."""
        return self.policy.repair_timeout > 0 and not any(n.record.whole_loss for n in self.nodes)

    @property
    def failed_on(self) -> frozenset[str]:
        """The ids of the nodes on which its job has failed."""
        return frozenset(failure.node_id for failure in self.status.failures)

    def held(self, indexes: Collection[int] | None = None) -> Held:
        """The bundles that it has now, among `indexes` or all."""
        return placement.held(indexes) if (placement := self.status.placement) else []

    def held_on(self, node: NodeInfo) -> Held:
        """The bundles that it has on one node."""
        placement = self.status.placement
        return placement.held(placement.nodes.get(node, ())) if placement else []

    def expires_at(self, start: float) -> float:
        """When its time limit ends; or would end, if it waits now and were placed at `start`."""
        if (limit := self.policy.time_limit) is None:
            return math.inf
        status = self.status
        return (status.held_since if status.placement else start) + (limit - status.held_seconds)

    @property
    def loan_id(self) -> LoanId:
        """Marks those who borrow from its reservation during this wait."""
        return self.spec.sequence, self.status.epoch

    def must_spare(self, other: "Group") -> bool:
        """Whether it has evicted another group before, which then evicted other teams to return.

        Any circle of evictions has such a step, so no circle goes round twice.
        """
        reclaims = other.cache.reclaims
        return (self.cache.evicted or {}).get(other.id, reclaims) < reclaims

    def last_assigned(self) -> list[int]:
        """The indexes of the bundles that a PREPARED group waits to have confirmed."""
        status = self.status
        assert status.placement
        return [i for i, epoch in enumerate(status.placement.epochs) if epoch == status.epoch]

    def stays_in_place(self, proposal: Proposal) -> bool:
        """Whether a proposal keeps some of its bundles where they are."""
        return len(proposal.slots) < len(self.options[proposal.option_index].bundles)

    def replaced_by(self, proposal: Proposal) -> list[int]:
        """The indexes of the bundles that it would give up for a proposal."""
        slots = self.status.placement.slots if self.status.placement else []
        indexes = proposal.slots if self.stays_in_place(proposal) else range(len(slots))
        return [index for index in indexes if slots and slots[index]]
