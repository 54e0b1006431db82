"""A group, its placement and its next placement, and how they are written in its record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from gcs.core.node import Node
from gcs.core.outlook import UNREPORTED
from gcs.core.placement import Slot
from gcs_common.model.requirements import Bundle, Option, Requirements
from gcs_protos.v1.group_pb2 import (
    BundleGrant,
    Notice,
    PlacementGroupTableData,
    PlannedBundle,
    PlannedMove,
)

if TYPE_CHECKING:
    from gcs.core.wants import Want

Record: TypeAlias = PlacementGroupTableData
State: TypeAlias = PlacementGroupTableData.State.ValueType
Reason: TypeAlias = Notice.Reason.ValueType
Held: TypeAlias = list[tuple[Bundle, Slot]]

PENDING, PREPARED, CREATED = Record.PENDING, Record.PREPARED, Record.CREATED
RESCHEDULING, PAUSED, REMOVED = Record.RESCHEDULING, Record.PAUSED, Record.REMOVED

LAST_OF_PRIORITY = 1 << 64
"""Added to a rank, puts it behind every other rank of the same priority."""


def rank_of(priority: int, sequence: int) -> int:
    """One number that orders groups by priority, then by creation. Lower goes first."""
    return -priority * 2 * LAST_OF_PRIORITY + sequence


class NewGroup(NamedTuple):
    """A request for a group."""

    id: str
    sequence: int
    name: str
    namespace: str
    lease_id: str
    requirements: Requirements


class Proposal(NamedTuple):
    """Slots, by bundle index, that would make a group whole. Bundles left out stay put."""

    option_index: int
    slots: dict[int, Slot]
    passed_over: tuple[str, ...] = ()
    victims: tuple["Group", ...] = ()


class Placement:
    """Where the bundles of a group's active option are. A lost bundle has no slot."""

    __slots__ = (
        "_encoded",
        "epochs",
        "missing",
        "option",
        "option_index",
        "passed_over",
        "shares",
        "slots",
        "time",
    )

    def __init__(self, option_index: int, option: Option, passed_over: tuple[str, ...]) -> None:
        self.option_index = option_index
        self.option = option
        self.passed_over = passed_over
        self.missing = len(option.bundles)
        self.slots: list[Slot | None] = [None] * self.missing
        self.epochs = [0] * self.missing
        self.shares: dict[Node, list[int]] = {}
        """The indexes of the bundles on each node."""
        self.time = 0.0
        self._encoded = b""

    def put(self, index: int, slot: Slot, node: Node, epoch: int) -> None:
        """Fill an empty slot."""
        self.slots[index] = slot
        self.epochs[index] = epoch
        self.shares.setdefault(node, []).append(index)
        self.missing -= 1
        self._encoded = b""

    def clear(self, indexes: Iterable[int]) -> list[Node]:
        """Empty some slots, and return the nodes that they were on."""
        node_ids = set()
        for index in indexes:
            if slot := self.slots[index]:
                node_ids.add(slot.node_id)
                self.slots[index], self.epochs[index] = None, 0
                self.missing += 1
        nodes = [node for node in self.shares if node.id in node_ids]
        for node in nodes:
            self.shares[node] = [index for index in self.shares[node] if self.slots[index]]
            if not self.shares[node]:
                del self.shares[node]
        self._encoded = b""
        return nodes

    def held(self, indexes: Iterable[int] | None = None) -> Held:
        """The bundles that have a slot, among `indexes` or all."""
        bundles, slots = self.option.bundles, self.slots
        chosen = range(len(slots)) if indexes is None else indexes
        return [(bundles[index], slot) for index in chosen if (slot := slots[index])]

    def on(self, nodes: Iterable[Node]) -> list[int]:
        """The indexes of the bundles on some of its nodes."""
        return [index for node in nodes for index in self.shares[node]]

    def encode(self, group_id: str) -> bytes:
        """Its part of the group's record."""
        if not self._encoded:
            record = Record(active_option_index=self.option_index, place_time=self.time)
            if self.passed_over:
                record.passed_over.extend(self.passed_over)
            add, grants = record.bundles.add, []
            for index, slot in enumerate(self.slots):
                bundle = add()
                bundle_id = bundle.bundle_id
                bundle_id.placement_group_id = group_id
                bundle_id.bundle_index = index
                if slot:
                    bundle.node_id = slot.node_id
                grants.append(_encode_grant(self.epochs[index], slot.devices if slot else ()))
            endpoints = sorted([node.endpoint for node in self.shares])
            self._encoded = b"".join([record.SerializeToString(), *grants, *endpoints])
        return self._encoded


@lru_cache(maxsize=4096)
def _encode_grant(epoch: int, devices: tuple[int, ...]) -> bytes:
    return Record(grants=[BundleGrant(epoch=epoch, devices=devices)]).SerializeToString()


@dataclass(eq=False)
class Claim:
    """A group's next placement, which nobody else may take."""

    reason: Reason
    proposal: Proposal
    victims: dict["Group", None]
    """Those of the proposal's victims that have yet to leave."""
    nodes: list[Node]
    """Every node of the next placement."""
    reserved: Mapping[Slot, Bundle] = field(default_factory=dict)
    """What it has taken from the cluster: its needs, less what those who will leave still hold."""

    def to_proto(self) -> PlannedMove:
        """Its part of the group's record."""
        return PlannedMove(
            reason=self.reason,
            option_index=self.proposal.option_index,
            bundles=[
                PlannedBundle(bundle_index=index, node_id=slot.node_id, devices=slot.devices)
                for index, slot in self.proposal.slots.items()
            ],
            evicted_group_ids=[victim.id for victim in self.victims],
            passed_over=self.proposal.passed_over,
        )


class Group:
    """One placement group. Attributes named as in `PlacementGroupTableData` mean the same."""

    __slots__ = (
        "_identity",
        "answered",
        "awaited",
        "claim",
        "cleared_time",
        "confirm_by",
        "create_time",
        "demand",
        "displaced",
        "epoch",
        "evictor",
        "history",
        "id",
        "infeasible",
        "last_notice_id",
        "lease_id",
        "name",
        "namespace",
        "next_upgrade_time",
        "notice",
        "outlook",
        "patient_since",
        "pause_requested",
        "placement",
        "policy",
        "rank",
        "recent_upgrades",
        "removal_cause",
        "requirements",
        "sequence",
        "stale",
        "stricken",
        "unconfirmed",
        "waiting_since",
        "want",
    )

    def __init__(self, new: NewGroup, now: float) -> None:
        self.id, self.sequence, self.name, self.namespace, self.lease_id, self.requirements = new
        self.policy = self.requirements.policy
        self.rank = rank_of(self.policy.priority, self.sequence)
        self.create_time = self.waiting_since = self.patient_since = now
        self.epoch = self.last_notice_id = self.recent_upgrades = 0
        self.next_upgrade_time = 0.0
        self.infeasible = self.displaced = self.pause_requested = False
        self.placement: Placement | None = None
        self.claim: Claim | None = None
        self.notice: Notice | None = None
        self.removal_cause: str | None = None
        self.history = b""
        """Its part of the record, already encoded."""

        # What follows is not stored, but worked out again after a restart.
        self.answered = False
        """Whether the scheduler has given its first answer since the creation or resume."""
        self.want: Want | None = None
        self.demand: tuple[bytes, bytes, float] | None = None
        """The lasting parts of its `GangResourceRequest` for this want, and when its wait began."""
        self.outlook = UNREPORTED
        self.evictor: Group | None = None
        """The group whose claim counts on this one leaving."""
        self.unconfirmed: dict[Node, None] | None = None
        """While PREPARED, the nodes that have yet to confirm."""
        self.confirm_by = 0.0
        self.awaited: set[Node] | None = None
        """While under notice, the nodes on which its work may still run."""
        self.cleared_time = 0.0
        """When it was last found not to be starving, which stands until it is overtaken again."""
        self.stale = False
        """Whether it is due for `Lifecycle.review`."""
        self.stricken = False
        """Whether its placement still names a node that has died."""
        self._identity = b""

    @property
    def state(self) -> State:
        """Where the group is in its life."""
        if self.placement:
            if self.unconfirmed:
                return PREPARED
            return RESCHEDULING if self.placement.missing else CREATED
        if self.removal_cause is not None:
            return REMOVED
        if self.pause_requested:
            return PAUSED
        return RESCHEDULING if self.displaced else PENDING

    @property
    def divisible(self) -> bool:
        """Whether its policy and its nodes let it keep some bundles while it loses others."""
        nodes = self.placement.shares if self.placement else ()
        return self.policy.repair_timeout > 0 and not any(n.record.whole_loss for n in nodes)

    def held(self) -> Held:
        """The bundles that it has now."""
        return self.placement.held() if self.placement else []

    def stays_in_place(self, proposal: Proposal) -> bool:
        """Whether a proposal keeps some of its bundles where they are."""
        return len(proposal.slots) < len(self.requirements.options[proposal.option_index].bundles)

    def encode(self) -> bytes:
        """Its `PlacementGroupTableData`, joined from parts that are seldom encoded twice."""
        if not self._identity:
            self._identity = Record(
                placement_group_id=self.id,
                name=self.name,
                namespace=self.namespace,
                lease_id=self.lease_id,
                sequence=self.sequence,
                create_time=self.create_time,
            ).SerializeToString()
        status = _encode_status(
            self.state,
            self.epoch,
            self.waiting_since,
            self.patient_since,
            self.removal_cause or "",
            self.infeasible,
            self.displaced,
            self.pause_requested,
        )
        placement = self.placement.encode(self.id) if self.placement else b""
        moves = self._encode_moves() if self.last_notice_id or self.claim else b""
        return b"".join(
            (self._identity, self.requirements.encoded, placement, status, moves, self.history)
        )

    def _encode_moves(self) -> bytes:
        return Record(
            last_notice_id=self.last_notice_id,
            recent_upgrades=self.recent_upgrades,
            next_upgrade_time=self.next_upgrade_time,
            notice=self.notice,
            planned_move=self.claim.to_proto() if self.claim else None,
        ).SerializeToString()


# The groups of one batch share their times, and so most of their statuses.
@lru_cache(maxsize=64)
def _encode_status(
    state: State,
    epoch: int,
    waiting_since: float,
    patient_since: float,
    removal_cause: str,
    infeasible: bool,
    displaced: bool,
    pause_requested: bool,
) -> bytes:
    return Record(
        state=state,
        epoch=epoch,
        waiting_since=waiting_since,
        patient_since=patient_since,
        removal_cause=removal_cause,
        infeasible=infeasible,
        displaced=displaced,
        pause_requested=pause_requested,
    ).SerializeToString()
