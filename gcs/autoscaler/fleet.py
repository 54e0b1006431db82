"""The provider's instances beside the daemon's nodes, and which types cannot be had for now.

All of it is worked out from the two listings. Only timeouts and back-offs are remembered between
rounds, so a new run loses nothing that it needs.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from gcs.autoscaler.config import AnyConfig
from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.snapshot import is_retired
from gcs.autoscaler.providers import Instance, State
from gcs_protos.v1.node_pb2 import Node

log = structlog.get_logger()

_LEAVING_SECONDS = 30.0
"""An instance that takes longer to go is no longer waited for, and counts against its max."""


@dataclass
class Census:
    """Every instance, in exactly one of these."""

    running: dict[str, tuple[Instance, Node]] = field(default_factory=dict)
    booting: dict[str, Instance] = field(default_factory=dict)
    leaving: dict[str, Instance] = field(default_factory=dict)
    to_terminate: dict[str, str] = field(default_factory=dict)
    """The leaving instances that have yet to be terminated, each with the cause."""

    def counts(self) -> Counter[str]:
        """The running and booting instances of each type."""
        staying = [*(instance for instance, _ in self.running.values()), *self.booting.values()]
        return Counter(instance.node_type for instance in staying)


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
        self._last_failure: dict[str, float] = {}
        self.ordered: Counter[str] = Counter()
        """How many of each type were launched since the last census."""
        self.stranded: set[str] = set()
        """Instances that had never held a bundle when a type ran out. Their gang may be lost."""

    def count(self, instances: Iterable[Instance], nodes: Iterable[Node], now: float) -> Census:
        """Classify the instances, and count those that have failed against their types."""
        # A live node wins over the dead ones of the same machine.
        ours = sorted((node for node in nodes if node.instance_id), key=lambda node: node.alive)
        node_of = {node.instance_id: node for node in ours}
        census, listed = Census(), {instance.id: instance for instance in instances}
        for instance in listed.values():
            self._classify(census, instance, node_of.get(instance.id), now)
        for instance in self._vanished(listed):
            if instance.id not in node_of:
                cause = _with_detail("a machine ended before it registered", instance)
                self.failed(instance.node_type, cause, now)
        keys = [
            *((id_, False) for id_ in census.booting),
            *((id_, True) for id_ in census.leaving),
        ]
        self._since = {key: self._since.get(key, now) for key in keys}
        idle = {id_ for id_, (_, node) in census.running.items() if node.HasField("idle_since")}
        self._unused = (self._unused & idle) | census.booting.keys()
        self.stranded &= listed.keys()
        self._census = census
        self._update_shortages(now)
        return census

    def failed(self, node_type: str, cause: str, now: float) -> None:
        """Note a failure that may be chance. One that follows another makes a shortage."""
        last = self._last_failure.get(node_type, -math.inf)
        self._last_failure[node_type] = now
        if 0 < now - last < 2 * self._config.boot_timeout + self._config.retry_after:
            self.ran_out(node_type, f"{node_type} keeps failing: {cause}", now)
        else:
            log.warning("a launch failed", node_type=node_type, cause=cause)

    def ran_out(self, node_type: str, cause: str, now: float) -> None:
        """Launch no more of a type than there are now, until it is time to try again."""
        log.warning("cannot launch", cause=cause, retry_after=self._config.retry_after)
        self._shortages[node_type] = _Shortage(cause, now + self._config.retry_after)

    def offers(self, now: float) -> dict[str, Offer]:
        """What may be launched of each type, as of the last census."""
        counts, offers = self._census.counts(), {}
        lingering = Counter(i.node_type for i in self._leaving(now, lately=False))
        for name, kind in self._config.node_types.items():
            most, cause = kind.max - lingering[name], ""
            if (shortage := self._shortages.get(name)) and shortage.ceiling is not None:
                most, cause = min(most, shortage.ceiling), shortage.cause
            most = max(most - counts[name], 0)
            offers[name] = Offer(
                name,
                kind.resources,
                kind.labels,
                kind.price or 0,
                most=most,
                least=min(max(kind.min - counts[name], 0), most),
                booting=sorted(i.id for i in self._census.booting.values() if i.node_type == name),
                shortage=cause,
            )
        return offers

    def must_wait(self, launches: Counter[str], now: float) -> bool:
        """Whether launches need the room, under a max or a quota, of instances that are leaving."""
        total = self._census.counts() + launches
        total.update(instance.node_type for instance in self._census.leaving.values())
        over = any(total[name] > self._config.node_types[name].max for name in launches)
        return over or any(i.id in self.stranded for i in self._leaving(now, lately=True))

    def _vanished(self, listed: dict[str, Instance]) -> list[Instance]:
        """The instances that were on their way, and are gone though nobody asked for that."""
        last = self._census
        known = {*last.running, *last.booting, *last.leaving}
        self.ordered -= Counter(i.node_type for i in listed.values() if i.id not in known)
        unseen = [Instance("", name) for name in self.ordered]
        self.ordered.clear()
        gone = last.booting.keys() - listed.keys() - self.stranded
        return [*unseen, *map(last.booting.__getitem__, gone)]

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
            census.booting[instance.id] = instance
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
        elif now - self._since.get((instance.id, False), now) > timeout:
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
