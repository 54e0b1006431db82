"""The autoscaler's loop: poll, plan, report, release, launch."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NoReturn

import structlog

from gcs.autoscaler import providers, report
from gcs.autoscaler.config import AnyConfig
from gcs.autoscaler.consolidator import Consolidator
from gcs.autoscaler.fleet import Census, InstanceFleet, out_of_stock
from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.planner import Plan, plan
from gcs.autoscaler.providers import Instance, Launch, OutOfStock, Provider
from gcs.autoscaler.surplus import Allocation, surplus
from gcs_client import Client
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, GcsError, NotFound
from gcs_common.model.nodes import is_faulty
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from gcs_protos.v1.node_pb2 import Node

log = structlog.get_logger()

_SHORTEST_ROUND = 0.25
_BUSY_WAIT = 1.0
_QUIET_WAIT = 5.0
_REPORT_TTL = 60.0
_UNHEALTHY_SECONDS = 120.0
"""Long enough for a passing fault to end, and for a broken check to show on most nodes."""
_WITHDRAWAL_TIMEOUT = 2.0


class Autoscaler:
    """Acts only on a view that it has just fetched, so it does nothing while the daemon is away."""

    def __init__(self, config: AnyConfig, client: Client, provider: Provider | None = None) -> None:
        self._config, self._api = config, client.api
        self._view = self._api.poll_cluster().result()
        self.run_id = secrets.token_hex(4)
        self.provider = provider or providers.find(config.provider.type)(
            config.provider, f"gcs-{config.name}-{self._view.cluster_id[:12]}"
        )
        self._fleet = InstanceFleet(config)
        self._consolidator = Consolidator(config, self._api)
        self._planned: tuple[object, Plan] = (None, Plan())
        self._ttl = _REPORT_TTL
        self._unhealthy_since: dict[str, float] = {}

    def rehearse(self) -> Iterator[str]:
        """Say what a round would do, and do none of it."""
        now = time.monotonic()
        census = self._fleet.count(self.provider.instances(), self._view.nodes, now)
        plan = self._plan(self._fleet.offers(now))
        unwanted = chain(census.finished(), *self._surplus(census, plan))
        return report.to_lines(self._view, plan, Counter(i.node_type for i in unwanted))

    def take_over(self) -> None:
        """Have the daemon refuse any earlier run under this name, and keep what it reported."""
        name = self._config.name
        standing = {s.report.name: s.report for s in self._api.list_autoscalers().result()}
        self._report(standing.get(name) or AutoscalerReport(name=name))

    def withdraw(self) -> None:
        """Take back the report, unless a later run has taken over or the daemon is away."""
        last = AutoscalerReport(name=self._config.name, run_id=self.run_id)
        with suppress(GcsError, TimeoutError):
            self._api.report_autoscaler(last, 0).result(_WITHDRAWAL_TIMEOUT)

    def run(self, node_token: str) -> NoReturn:
        """Go round until a call is refused for good."""
        wait = 0.0
        while True:
            try:
                self.poll(wait)
                began = time.monotonic()
                wait = self.step(node_token, began)
            except GcsError as error:
                if not error.retryable:
                    raise
                log.warning("cannot use the daemon", cause=str(error))
                wait, began = 0, time.monotonic()
            # Resting as long as it worked bounds its share of the daemon's time in a busy cluster.
            took = time.monotonic() - began
            self._ttl = min(_REPORT_TTL + 3 * took, limits.REPORT_SECONDS)
            time.sleep(min(max(_SHORTEST_ROUND, took), _QUIET_WAIT))

    def poll(self, wait: float = 0) -> None:
        """Bring the view up to date, after waiting for a change if there has been none."""
        view = self._api.poll_cluster(self._view.version, wait).result()
        if view.version == self._view.version:
            self._view.time = view.time
        else:
            self._view = view

    def step(self, node_token: str, now: float) -> float:
        """Act on the view. Returns how long the next round can wait if the daemon has no news."""
        if self._consolidator.call_off(self._view):
            return 0
        try:
            instances = self.provider.instances()
        except Exception as error:  # A provider may raise anything, and may recover from it.
            log.warning("cannot list instances", cause=str(error))
            return _QUIET_WAIT
        config, fleet = self._config, self._fleet
        census = fleet.count(instances, self._view.nodes, now)
        offers = fleet.offers(now)
        plan = self._plan(offers)
        self._report(report.to_report(config, census, offers, plan))

        for instance, cause in census.finished().items():
            self._terminate(instance, cause)
        self._drain_unhealthy(census, now)
        unwanted = self._surplus(census, plan)
        self._release(census, unwanted)
        rolled_back = fleet.stranded.intersection(instance.id for instance in chain(*unwanted))
        fleet.stranded = rolled_back | (fleet.stranded & census.leaving.keys())
        launches = Counter({offer.name: count for offer, count in plan.launches.items()})
        if launches and census.is_half_gone:
            return _BUSY_WAIT
        if launches and not rolled_back and not fleet.must_wait(launches, now):
            self._launch(plan, node_token, now)
            return 0
        if not unwanted:
            self._consolidator.step(self._view, census, plan.needed, now)
        if census.booting or census.queued or census.leaving or +census.unlisted or unwanted:
            return _BUSY_WAIT
        return min(_QUIET_WAIT, config.idle_timeout or _BUSY_WAIT, config.retry_after)

    def _plan(self, offers: dict[str, Offer]) -> Plan:
        terms = [(o.most, o.least, o.booting, o.delayed, o.shortage) for o in offers.values()]
        if (inputs := (self._view.version, terms)) != self._planned[0]:
            self._planned = inputs, plan(self._view, list(offers.values()))
        return self._planned[1]

    def _report(self, content: AutoscalerReport) -> None:
        content.run_id = self.run_id
        self._api.report_autoscaler(content, self._ttl).result()

    def _surplus(self, census: Census, plan: Plan) -> list[Allocation]:
        return surplus(self._config, census, plan.needed, self._fleet.stranded, self._view.time)

    def _release(self, census: Census, unwanted: list[Allocation]) -> None:
        """Terminate a node only once the daemon has agreed that it is idle, and will stay so."""
        drains = {
            instance: self._api.drain_node(
                census.running[instance.id][1].node_id, only_if_idle=True
            )
            for instance in chain(*unwanted)
            if instance.id in census.running
        }
        for members in unwanted:
            asked, drained = [drains[i] for i in members if i in drains], []
            for drain in asked:
                with suppress(FailedPrecondition, NotFound):
                    drained.append(drain.result())
            if len(drained) == len(asked):
                for instance in members:
                    self._terminate(instance, "it is idle" if asked else "no gang can use it")
                continue
            for node in drained:
                with suppress(NotFound):
                    self._api.undrain_node(node.node_id).result()

    def _drain_unhealthy(self, census: Census, now: float) -> None:
        """Once such a node is drained it is terminated, and whatever needs it has it replaced."""
        earlier, self._unhealthy_since = self._unhealthy_since, {}
        for instance, node in census.running.values():
            if is_faulty(node) and not node.HasField("drain_deadline"):
                since = self._unhealthy_since[instance.id] = earlier.get(instance.id, now)
                if now - since >= _UNHEALTHY_SECONDS:
                    with suppress(FailedPrecondition, NotFound):
                        self._replace(instance, node, now)

    def _replace(self, instance: Instance, node: Node, now: float) -> None:
        """A script can get a node avoided, and must not cost others their work or their type."""
        if node.unhealthy:
            self._api.drain_node(node.node_id).result()
            cause = f"a node's health check fails ({node.health_failure})"
            self._fleet.failed(instance.node_type, cause, now)
        elif node.HasField("idle_since"):
            self._api.drain_node(node.node_id, only_if_idle=True).result()
            if not node.sickness.unproven:
                cause = f"a node is sick ({node.sickness.cause})"
                self._fleet.failed(instance.node_type, cause, now)

    def _terminate(self, instance: Instance, cause: str) -> None:
        log.info("terminating", instance=instance.id, node_type=instance.node_type, cause=cause)
        self._fleet.dismissed.add(instance.id)
        try:
            self.provider.terminate(instance.id)
        except Exception as error:  # The next round finds the instance, and tries again.
            log.warning("cannot terminate", instance=instance.id, cause=str(error))

    def _launch(self, plan: Plan, token: str, now: float) -> None:
        """Stop at the first failure, since the rest of the plan may have rested on it."""
        address = self._config.node_address or ",".join(map(str, self._api.target.addresses))
        # The dearest types are the likeliest to be scarce, and so leave least to undo.
        for offer in sorted(plan.orders, key=lambda offer: -offer.price):
            name, gangs = offer.name, plan.orders[offer]
            kind = self._config.node_types[name]
            log.info("launching", node_type=name, count=sum(gangs))
            launch = Launch(name, kind.resources, kind.labels, kind.provider, address, token, gangs)
            try:
                self.provider.launch(launch, sum(gangs))
            except OutOfStock as error:
                self._fleet.ran_out(name, out_of_stock(name, str(error)), now)
                return
            except Exception as error:
                self._fleet.failed(name, str(error), now)
                return
            self._fleet.launched(name, sum(gangs), now)
