"""The provider's instances beside the daemon's nodes, and which types cannot be had for now.

All of it is worked out from the two listings. Only timeouts and back-offs are remembered between
rounds, so a new run loses nothing that it needs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from gcs.autoscaler.config import AnyConfig
from gcs.autoscaler.planning.estimator import made_up_ids
from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.snapshot import is_retired
from gcs.autoscaler.providers import Instance, State
from gcs_common.model.labels import ADMINS_ONLY
from gcs_protos.v1.node_pb2 import Node

log = structlog.get_logger()

_LEAVING_SECONDS = 30.0
"""An instance that takes longer to go is no longer waited for, and counts against its max."""
_LISTING_SECONDS = 120.0
"""How long a provider's listing may lag behind a launch."""
_YOUNG_SECONDS = 300.0
"""A node that dies sooner than this after joining, with no notice, is a failure of its type."""
_DOUBLINGS = 4
_DEPARTURE_SPREAD = 5.0
"""How far apart the nodes of an allocation that ends may drain or die."""


@dataclass
class Census:
    """Every instance, in exactly one of these."""

    running: dict[str, tuple[Instance, Node]] = field(default_factory=dict)
    booting: dict[str, Instance] = field(default_factory=dict)
    queued: dict[str, Instance] = field(default_factory=dict)
    leaving: dict[str, Instance] = field(default_factory=dict)
    to_terminate: dict[str, str] = field(default_factory=dict)
    """The leaving instances that have yet to be terminated, each with the cause."""
    unlisted: Counter[str] = field(default_factory=Counter)
    """How many more of each type were launched, and have yet to show in the listing."""
    is_half_gone: bool = False
    """Whether some nodes of an allocation have just drained or died, and the rest may follow."""

    def staying(self) -> list[Instance]:
        """All but the leaving instances."""
        running = (instance for instance, _ in self.running.values())
        return [*running, *self.booting.values(), *self.queued.values()]

    def counts(self) -> Counter[str]:
        """How many of each type are staying, or unlisted."""
        return Counter(instance.node_type for instance in self.staying()) + self.unlisted

    def allocations(self) -> list[list[Instance]]:
        """The staying instances, in the sets that can only be terminated together."""
        sets = defaultdict(list)
        for instance in self.staying():
            sets[instance.allocation or instance.id].append(instance)
        return list(sets.values())

    def finished(self) -> dict[Instance, str]:
        """What can be terminated now of `to_terminate`, with the causes."""
        in_use = {instance.allocation for instance in self.staying()} - {""}
        due = {self.leaving[id_]: cause for id_, cause in self.to_terminate.items()}
        return {i: cause for i, cause in due.items() if i.allocation not in in_use}


class _Failure(NamedTuple):
    time: float
    repeats: int
    """How many shortages in a row its type's failures have made."""


class _Shortage(NamedTuple):
    cause: str
    until: float
    ceiling: int | None = None
    """How many there were to be had. The next census sets it."""


class InstanceFleet:
    """Times are in seconds, on any clock that does not jump."""

    def __init__(self, config: AnyConfig) -> None:
        self._config = config
        self._census = Census()
        self._since: dict[tuple[str, bool], float] = {}
        """When an instance was first seen booting, or leaving (True)."""
        self._unused: set[str] = set()
        """Instances that have never held a bundle."""
        self._shortages: dict[str, _Shortage] = {}
        self._failures: dict[str, _Failure] = {}
        self._unlisted: defaultdict[str, list[float]] = defaultdict(list)
        """For each type, when each instance was launched that has yet to be listed."""
        self._young: dict[str, tuple[str, float]] = {}
        """New instances, each with its type and when it was last seen without a node."""
        self._departed: dict[str, float] = {}
        """When the node of an allocation's instance was first seen drained or dead."""
        self._found_labels: dict[str, dict[str, str]] = {}
        """For each type whose agents found that they can read an admin token, their label."""
        self.stranded: set[str] = set()
        """Instances that had never held a bundle when a type ran out. Their gang may be lost."""
        self.dismissed: set[str] = set()
        """Instances that were told to go, so that their end is no failure."""

    def count(self, instances: Iterable[Instance], nodes: Iterable[Node], now: float) -> Census:
        """Classify the instances, and count those that have failed against their types."""
        # A live node wins over the dead ones of the same machine.
        ours = sorted((node for node in nodes if node.instance_id), key=lambda node: node.alive)
        node_of = {node.instance_id: node for node in ours}
        census, listed = Census(), {instance.id: instance for instance in instances}
        for instance in listed.values():
            self._classify(census, instance, node_of.get(instance.id), now)
        for instance, node in census.running.values():
            found = {ADMINS_ONLY: "true"} if ADMINS_ONLY in node.labels else {}
            self._found_labels[instance.node_type] = found
        self._match_launches(census, listed, now)
        self._count_losses(census, listed, node_of, now)
        self._note_departures(census, listed, node_of, now)
        keys = [
            *((id_, False) for id_ in census.booting),
            *((id_, True) for id_ in census.leaving),
        ]
        self._since = {key: self._since.get(key, now) for key in keys}
        idle = {id_ for id_, (_, node) in census.running.items() if node.HasField("idle_since")}
        self._unused = (self._unused & idle) | census.booting.keys()
        self.stranded &= listed.keys()
        self.dismissed &= listed.keys()
        self._census = census
        self._update_shortages(now)
        return census

    def launched(self, node_type: str, count: int, now: float) -> None:
        """Count on instances until they are listed."""
        self._unlisted[node_type] += [now] * count

    def failed(self, node_type: str, cause: str, now: float) -> None:
        """Note a failure that may be chance. One that follows another makes a shortage."""
        last = self._failures.get(node_type)
        pause = self._config.retry_after * 2 ** min(last.repeats if last else 0, _DOUBLINGS)
        if last is None or now - last.time >= 2 * self._config.boot_timeout + pause:
            log.warning("a launch failed", node_type=node_type, cause=cause)
            self._failures[node_type] = _Failure(now, 0)
        elif now > last.time:
            self._failures[node_type] = _Failure(
                now, last.repeats + (node_type not in self._shortages)
            )
            self.ran_out(node_type, f"{node_type} keeps failing: {cause}", now, pause)

    def ran_out(self, node_type: str, cause: str, now: float, pause: float = 0) -> None:
        """Launch no more of a type than there are now, until it is time to try again."""
        pause = pause or self._config.retry_after
        log.warning("cannot launch", cause=cause, retry_after=pause)
        self._shortages[node_type] = _Shortage(cause, now + pause)

    def offers(self, now: float) -> dict[str, Offer]:
        """What may be launched of each type, as of the last census."""
        census, offers = self._census, {}
        counts = census.counts()
        lingering = Counter(i.node_type for i in self._leaving(now, lately=False))
        for name, kind in self._config.node_types.items():
            most, cause = kind.max - lingering[name], ""
            if (shortage := self._shortages.get(name)) and shortage.ceiling is not None:
                most, cause = min(most, shortage.ceiling), shortage.cause
            most = max(most - counts[name], 0)
            booting = sorted(i.id for i in census.booting.values() if i.node_type == name)
            booting += made_up_ids(f"{name} unlisted", census.unlisted[name])
            queued = [instance for instance in census.queued.values() if instance.node_type == name]
            booting += [instance.id for instance in queued if instance.state is State.QUEUED]
            if delayed := [instance for instance in queued if instance.state is State.DELAYED]:
                cause = cause or out_of_stock(name, delayed[0].detail)
            offers[name] = Offer(
                name,
                kind.resources,
                {**kind.labels, **self._found_labels.get(name, {})},
                kind.price or 0,
                most=most,
                least=min(max(kind.min - counts[name], 0), most),
                booting=booting,
                shortage=cause,
                delayed=[instance.id for instance in delayed],
            )
        return offers

    def must_wait(self, launches: Counter[str], now: float) -> bool:
        """Whether launches need the room, under a max or a quota, of instances that are leaving."""
        total = self._census.counts() + launches
        total.update(instance.node_type for instance in self._census.leaving.values())
        over = any(total[name] > self._config.node_types[name].max for name in launches)
        return over or any(i.id in self.stranded for i in self._leaving(now, lately=True))

    def _match_launches(self, census: Census, listed: dict[str, Instance], now: float) -> None:
        """Take each newly listed instance for the oldest unlisted launch of its type."""
        last = self._census
        for id_ in listed.keys() - {*last.running, *last.booting, *last.queued, *last.leaving}:
            if launches := self._unlisted[name := listed[id_].node_type]:
                del launches[0]
                self._young[id_] = name, now
        oldest = now - min(_LISTING_SECONDS, self._config.boot_timeout)
        for name, launches in self._unlisted.items():
            if launches and launches[0] < oldest:
                launches[:] = [time for time in launches if time >= oldest]
                self.failed(name, "a machine was launched, and never listed", now)
            census.unlisted[name] = len(launches)

    def _count_losses(
        self, census: Census, listed: dict[str, Instance], node_of: dict[str, Node], now: float
    ) -> None:
        """Count the instances that went, unasked, just before or after joining."""
        coming = self._census.booting | self._census.queued
        for id_ in coming.keys() - listed.keys() - node_of.keys() - self.dismissed:
            cause = _with_detail("a machine ended before it registered", coming[id_])
            self.failed(coming[id_].node_type, cause, now)
        for instance in (census.booting | census.queued).values():
            self._young[instance.id] = instance.node_type, now
        for id_, (name, since) in list(self._young.items()):
            node = node_of.get(id_)
            if id_ in self.dismissed or now - since > _YOUNG_SECONDS:
                del self._young[id_]
            elif node and not node.alive:
                del self._young[id_]
                if not node.HasField("drain_deadline"):
                    self.failed(name, f"a node died soon after joining ({node.death_cause})", now)

    def _note_departures(
        self, census: Census, listed: dict[str, Instance], node_of: dict[str, Node], now: float
    ) -> None:
        """A gang that loses a whole allocation must not have it replaced node by node."""
        joined = {id_ for id_ in listed.keys() & node_of.keys() if listed[id_].allocation}
        self._departed = {
            id_: self._departed.get(id_, now)
            for id_ in joined
            if not node_of[id_].alive or node_of[id_].HasField("drain_deadline")
        }
        ending = {
            listed[id_].allocation
            for id_, since in self._departed.items()
            if now - since < _DEPARTURE_SPREAD
        }
        remaining = joined - self._departed.keys()
        census.is_half_gone = any(listed[id_].allocation in ending for id_ in remaining)

    def _leaving(self, now: float, lately: bool) -> list[Instance]:
        return [
            instance
            for instance in self._census.leaving.values()
            if (now - self._since[instance.id, True] < _LEAVING_SECONDS) == lately
        ]

    def _classify(self, census: Census, instance: Instance, node: Node | None, now: float) -> None:
        cause = (
            None
            if instance.state is State.STOPPING
            else self._termination_cause(instance, node, now)
        )
        if cause:
            census.to_terminate[instance.id] = cause
        if cause or instance.state is State.STOPPING:
            census.leaving[instance.id] = instance
        elif node is None:
            waiting = census.booting if instance.state is State.UP else census.queued
            waiting[instance.id] = instance
        else:
            census.running[instance.id] = instance, node

    def _termination_cause(self, instance: Instance, node: Node | None, now: float) -> str | None:
        """Why an instance must be terminated, if it must."""
        if node is not None:
            if not node.alive:
                return f"its node died: {node.death_cause}"
            return "its node is drained" if is_retired(node) else None
        # A failure counts once, however often terminating has to be tried.
        if instance.id in self._census.to_terminate:
            return self._census.to_terminate[instance.id]
        name, timeout = instance.node_type, self._config.boot_timeout
        if instance.state is State.OUT_OF_STOCK:
            cause = out_of_stock(name, instance.detail)
            self.ran_out(name, cause, now)
            return cause
        if instance.state is State.FAILED:
            cause = _with_detail("a machine failed", instance)
        elif (
            instance.state is State.UP
            and now - self._since.get((instance.id, False), now) > timeout
        ):
            cause = _with_detail(f"a machine did not register in {timeout:g} s", instance)
        else:
            return None
        self.failed(name, cause, now)
        return cause

    def _update_shortages(self, now: float) -> None:
        for name, shortage in list(self._shortages.items()):
            if shortage.ceiling is None:
                self._shortages[name] = shortage._replace(ceiling=self._census.counts()[name])
                self.stranded |= self._unused | self._census.to_terminate.keys()
            elif now >= shortage.until:
                del self._shortages[name]


def out_of_stock(node_type: str, detail: str) -> str:
    """The cause of a shortage, with the provider's detail."""
    return f"{node_type} is out of stock" + (f" ({detail})" if detail else "")


def _with_detail(cause: str, instance: Instance) -> str:
    return f"{cause} ({instance.detail})" if instance.detail else cause
