"""One agent that stands for all nodes of a Ray cluster.

It keeps nothing of its own. Its id follows from the pool's name, the nodes keep Ray's ids, and
native groups are named after what they hold, so a new process carries on where the last one died.
Ray also keeps the daemon's term, by which a restored daemon knows to put the nodes in quarantine.
"""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import NoReturn

import structlog

from gcs.agent.link.link import Link
from gcs.ray.demand import CALL_TIMEOUT, RayDemand
from gcs.ray.identity import check_attached, identify
from gcs.ray.native import Native, Usage
from gcs.ray.offers import Offers
from gcs.ray.pins import Pins
from gcs_client import Api
from gcs_common.model.errors import GcsError
from gcs_common.model.requirements import DEFAULT_NAMESPACE
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_protos.v1.node_pb2 import Node

log = structlog.get_logger()

_SURVEY_INTERVAL = 0.2
_DEMAND_INTERVAL = 1.0


class Bridge:
    """Joins a daemon, which need not be up yet, and a Ray cluster. Closing it ends no work."""

    def __init__(self, target: Target, ray_address: str, pool: str, patience: float) -> None:
        with ExitStack() as cleanup:
            connection = cleanup.enter_context(closing(Connection(target)))
            identity = identify(connection, pool)
            self._api = api = Api(target, DEFAULT_NAMESPACE, CALL_TIMEOUT)
            cleanup.callback(api.close)
            self._native = cleanup.enter_context(closing(Native(ray_address, identity.agent_id)))
            self._demand = RayDemand(self._native, api, pool, patience)
            self._pins = cleanup.enter_context(closing(Pins(self._native, self._demand.withdraw)))
            self._offers = Offers(self._native, pool)
            nodes, _ = self._offers.update(self._native.survey(), {})
            held, term = self._pins.inheritance, self._native.recall_term()
            link = Link(connection, identity, self._pins, nodes=nodes, held=held, term=term)
            self._link = cleanup.enter_context(closing(link))
            check_attached(link, pool)
            self._native.save_term(link.term)
            self._pins.remove_orphans()
            self._cleanup = cleanup.pop_all()
        self._pool = pool
        self._refresh_at = 0.0
        self._trouble = ""
        self._drains: dict[str, Future[Node]] = {}

    @property
    def node_count(self) -> int:
        """The number of nodes that are offered."""
        return len(self._offers.specs)

    def run(self) -> NoReturn:
        """Keep the two sides in step."""
        while True:
            began = time.thread_time()
            check_attached(self._link, self._pool)
            self._step()
            # A large cluster is surveyed less often, which leaves the interpreter to the pins.
            time.sleep(max(_SURVEY_INTERVAL, 5 * (time.thread_time() - began)))

    def close(self) -> None:
        """Leave both sides. Native groups and their actors stay."""
        self._cleanup.close()

    def _step(self) -> None:
        survey = self._native.survey()
        progress = self._pins.reconcile(survey)
        changed, dead = self._offers.update(survey, progress.pinning)
        if dead:
            log.warning("Ray nodes have died", nodes=dead)
            self._link.retire_nodes(dead)
        if changed:
            self._link.add_nodes(changed)
        self._pass_on_drains(survey)
        granted = {native_id for usage in survey.values() for native_id in usage.reserved}
        self._demand.give_way(granted, progress.stuck)
        if time.monotonic() >= self._refresh_at:
            try:
                self._demand.refresh(progress.group_ids, self._offers.specs)
            except (GcsError, TimeoutError) as error:
                if repr(error) != self._trouble:
                    log.warning("cannot refresh the demand for Ray's autoscaler", cause=repr(error))
                self._trouble = repr(error)
            self._refresh_at = time.monotonic() + _DEMAND_INTERVAL

    def _pass_on_drains(self, survey: Mapping[str, Usage]) -> None:
        """Have groups leave the nodes that Ray drains, before those die."""
        sent, self._drains = self._drains, {}
        for node_id, usage in survey.items():
            if usage.drain_deadline is not None and node_id in self._offers.specs:
                drain = sent.get(node_id)
                if drain is None or (drain.done() and drain.exception()):
                    left = max(usage.drain_deadline - time.time(), 0)
                    drain = self._api.drain_node(node_id, left if usage.drain_deadline else None)
                self._drains[node_id] = drain
