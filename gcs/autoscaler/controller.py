"""The autoscaler's loop: poll, plan, report, release, launch."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from typing import NoReturn

import structlog

from gcs.autoscaler import providers, report
from gcs.autoscaler.config import AnyConfig
from gcs.autoscaler.fleet import Census, InstanceFleet, out_of_stock
from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.planner import Plan, plan
from gcs.autoscaler.providers import Instance, Launch, OutOfStock, Provider
from gcs_client import Client
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, GcsError, NotFound
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport

log = structlog.get_logger()

_SHORTEST_ROUND = 0.25
_BUSY_WAIT = 1.0
_QUIET_WAIT = 5.0
_REPORT_TTL = 60.0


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
        self._planned: tuple[object, Plan] = (None, Plan())
        self._ttl = _REPORT_TTL

    def rehearse(self) -> Iterator[str]:
        """Say what a round would do, and do none of it."""
        now = time.monotonic()
        census = self._fleet.count(self.provider.instances(), self._view.nodes, now)
        plan = self._plan(self._fleet.offers(now))
        surplus = [
            *map(census.leaving.__getitem__, census.to_terminate),
            *self._surplus(census, plan),
        ]
        return report.to_lines(self._view, plan, Counter(i.node_type for i in surplus))

    def take_over(self) -> None:
        """Have the daemon refuse any earlier run under this name, and keep what it reported."""
        name = self._config.name
        standing = {s.report.name: s.report for s in self._api.list_autoscalers().result()}
        self._report(standing.get(name) or AutoscalerReport(name=name))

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

        for instance_id, cause in census.to_terminate.items():
            self._terminate(census.leaving[instance_id], cause)
        surplus = self._surplus(census, plan)
        self._release(census, surplus)
        rolled_back = fleet.stranded.intersection(instance.id for instance in surplus)
        fleet.stranded = rolled_back | (fleet.stranded & census.leaving.keys())
        launches = Counter({offer.name: count for offer, count in plan.launches.items()})
        if launches and not rolled_back and not fleet.must_wait(launches, now):
            self._launch(launches, node_token, now)
            return 0
        if census.booting or census.leaving or surplus:
            return _BUSY_WAIT
        return min(_QUIET_WAIT, config.idle_timeout or _BUSY_WAIT, config.retry_after)

    def _plan(self, offers: dict[str, Offer]) -> Plan:
        terms = [(o.most, o.least, o.booting, o.shortage) for o in offers.values()]
        if (inputs := (self._view.version, terms)) != self._planned[0]:
            self._planned = inputs, plan(self._view, list(offers.values()))
        return self._planned[1]

    def _report(self, content: AutoscalerReport) -> None:
        content.run_id = self.run_id
        self._api.report_autoscaler(content, self._ttl).result()

    def _surplus(self, census: Census, plan: Plan) -> list[Instance]:
        """The instances to give back. None is in the plan, or holds a bundle as far as is known."""
        stranded, counts, surplus = self._fleet.stranded, census.counts(), []
        idle = [
            (self._view.time - node.idle_since, instance)
            for instance, node in census.running.values()
            if node.HasField("idle_since") and node.node_id not in plan.needed
        ]
        idle.sort(key=lambda entry: -entry[0])
        unwanted = [
            (0.0, census.booting[i]) for i in stranded & census.booting.keys() - plan.needed
        ]
        for seconds, instance in [*unwanted, *idle]:
            kind = self._config.node_types.get(instance.node_type)
            least, most = (kind.min, kind.max) if kind else (0, 0)
            due = seconds >= self._config.idle_timeout or instance.id in stranded
            if counts[instance.node_type] > (least if due else most):
                counts[instance.node_type] -= 1
                surplus.append(instance)
        return surplus

    def _release(self, census: Census, surplus: list[Instance]) -> None:
        """Terminate a node only once the daemon has agreed that it is idle, and will stay so."""
        drains = {}
        for instance in surplus:
            if instance.id in census.running:
                node_id = census.running[instance.id][1].node_id
                drains[instance] = self._api.drain_node(node_id, only_if_idle=True)
            else:
                self._terminate(instance, "the rest of its gang cannot be had")
        for instance, drain in drains.items():
            try:
                drain.result()
            except (FailedPrecondition, NotFound):
                continue
            self._terminate(instance, "it is idle")

    def _terminate(self, instance: Instance, cause: str) -> None:
        log.info("terminating", instance=instance.id, node_type=instance.node_type, cause=cause)
        try:
            self.provider.terminate(instance.id)
        except Exception as error:  # The next round finds the instance, and tries again.
            log.warning("cannot terminate", instance=instance.id, cause=str(error))

    def _launch(self, launches: Counter[str], token: str, now: float) -> None:
        """Stop at the first failure, since the rest of the plan may have rested on it."""
        address = self._config.node_address or ",".join(map(str, self._api.target.addresses))
        # The dearest types are the likeliest to be scarce, and so leave least to undo.
        types = self._config.node_types
        for name in sorted(launches, key=lambda name: -(types[name].price or 0)):
            kind = types[name]
            log.info("launching", node_type=name, count=launches[name])
            launch = Launch(name, kind.resources, kind.labels, kind.provider, address, token)
            try:
                self.provider.launch(launch, launches[name])
            except OutOfStock as error:
                self._fleet.ran_out(name, out_of_stock(name, str(error)), now)
                return
            except Exception as error:
                self._fleet.failed(name, str(error), now)
                return
            self._fleet.ordered[name] = launches[name]
