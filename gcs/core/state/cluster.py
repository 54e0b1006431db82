"""All that the scheduler knows, and what it has yet to act on or hand over."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from gcs.core.placement import Cluster
from gcs.core.settings import SchedulerSettings
from gcs.core.slicing import Runner
from gcs.core.state.accounts import Account, Accounts
from gcs.core.state.clock import Clock
from gcs.core.state.events import Event, GroupChange, NodeEvent
from gcs.core.state.eviction_bounds import EvictionBounds
from gcs.core.state.group import Group
from gcs.core.state.node import FailureStreak, NodeInfo
from gcs.core.state.reservations import Reservations
from gcs_common.model.quantities import CPU, GPU
from gcs_protos.v1.node_pb2 import Holding


@dataclass(slots=True)
class Changes:
    """What has changed since the last step."""

    groups: dict[Group, list[Event]] = field(default_factory=dict)
    batched: dict[Group, GroupChange] = field(default_factory=dict)
    """The new groups of large batches, whose records were made beforehand."""
    nodes: dict[NodeInfo, None] = field(default_factory=dict)
    node_events: list[NodeEvent] = field(default_factory=list)
    assignments: list[Holding] = field(default_factory=list)
    owners: dict[tuple[str, str], None] = field(default_factory=dict)
    """The namespace and name of each owner that holds more or less than it did."""
    must_sync: bool = False
    """Whether there is anything but confirmations among them."""


@dataclass(slots=True)
class ArrayUpgrades:
    """The groups of a job array that may upgrade. They take turns, so that most keep running."""

    members: dict[Group, None] = field(default_factory=dict)
    next_time: float = 0.0
    """When the next may begin; never, while one is moving."""


class ClusterState:
    """Data only. Anyone in the core reads it, and the transitions change it."""

    def __init__(self, settings: SchedulerSettings, now: float) -> None:
        self.settings = settings
        self.clock = Clock(now)
        self.capacity = Cluster()
        self.reservations = Reservations(self.capacity)

        self.groups: dict[str, Group] = {}
        self.names: dict[tuple[str, str], Group] = {}
        """The named groups, by namespace and name."""
        self.least_asked = dict.fromkeys((CPU, GPU), math.inf)
        """The smallest amounts of these that any bundle has asked for."""
        self.arrays: dict[str, ArrayUpgrades] = {}
        self.placed: dict[Group, None] = {}
        """The groups that hold bundles, the one that was last assigned some at the end."""
        self.evictors: dict[int, dict[Group, None]] = {}
        """The groups whose planned moves evict others, by priority."""
        self.accounts = Accounts()

        self.nodes: dict[str, NodeInfo] = {}
        self.residents: dict[NodeInfo, dict[Group, None]] = {}
        """The groups that have bundles on each live node."""
        self.eviction_bounds = EvictionBounds(
            self.capacity, self.nodes, self.residents, self.reservations, self.accounts.preemptibles
        )
        self.instances: dict[str, NodeInfo] = {}
        """The latest node of each machine that an autoscaler launched."""
        self.drained: set[NodeInfo] = set()
        self.admins_only: set[NodeInfo] = set()
        self.failing: dict[NodeInfo, None] = {}
        """The nodes whose health checks fail."""
        self.trusts_checks = True
        """False while so many fail that the checks themselves are in doubt."""
        self.kinds = Counter[str]()
        """How many live nodes there are of each kind."""
        self.sick: dict[NodeInfo, None] = {}
        """The nodes that are avoided, or were lately."""
        self.accusers: dict[str, dict[Group, None]] = {}
        """By node id, the groups that have a failure there which is not cleared."""
        self.streaks: dict[NodeInfo, FailureStreak] = {}
        """The latest last. They are not stored, since a few jobs bring one back."""
        self.returning: set[NodeInfo] = set()
        """Restored nodes that are expected to attach again in a moment."""

        self.dirty: OrderedDict[Group, None] = OrderedDict()
        """The groups to reconcile before anything more is placed."""
        self.freed: dict[NodeInfo, None] = {}
        """The nodes that may now have something for a waiting group."""
        self.rebooked: dict[Account | None, bool] = {}
        """While there are quotas, the teams whose accounts changed, and whether that made room.

        None stands for all of them.
        """
        self.unanswered: deque[Group] = deque()
        """The new and resumed groups that may still lack their first answer."""
        self.arriving = Runner()
        """Has the groups of large batches ask for bundles, a part at a time."""
        self.unsent = Runner()
        """Sends the assignments that are too large for one step."""

        self.usability_changes = 0
        """Counts the times that a node has begun or ceased to take bundles."""
        self.changes = Changes()
        self.unstored_changes = 0
        """Counts changes that autoscalers see and no record shows: to requests and usability."""

    def enqueue(self, group: Group) -> None:
        """Have a group reconciled."""
        self.dirty[group] = None

    def offer(self, nodes: Iterable[NodeInfo]) -> None:
        """Have some nodes offered to the groups that wait."""
        for node in nodes:
            self.freed[node] = None

    def safe_until(self, group: Group) -> float:
        """When a placed group has had its `min_runtime`."""
        return group.status.held_since + self.settings.min_runtime

    def hold_timeout(self, group: Group) -> float:
        """How long a group's reservation may make no progress. Each lapse doubles it."""
        return self.settings.hold_timeout * (1 << min(group.status.lapsed_reservations, 64))

    def upgrade_time(self, group: Group) -> float:
        """When a group may next plan an upgrade."""
        array = self.arrays.get(group.spec.array_id)
        return max(group.status.next_upgrade_time, array.next_time if array else 0)

    def drained_nodes(self, group: Group) -> list[NodeInfo]:
        """The nodes that a group has to leave."""
        return [node for node in group.nodes if node in self.drained] if self.drained else []

    def failed_nodes(self, group: Group) -> list[NodeInfo]:
        """The nodes that a group is on although its job has failed there."""
        nodes = (self.nodes.get(failure.node_id) for failure in group.status.failures)
        return [node for node in nodes if node and node in group.nodes]

    def drain_deadline(self, group: Group) -> float | None:
        """When a group has to have left its drained nodes, if it is on any."""
        deadlines = (node.record.drain_deadline for node in self.drained_nodes(group))
        return min(deadlines, default=None)
