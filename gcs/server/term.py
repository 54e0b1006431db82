"""One period in which the daemon serves from state that it has loaded."""

import structlog

from gcs.rpc import Router
from gcs.server import clock
from gcs.server.agents import Agents
from gcs.server.autoscaler_service import AutoscalerService
from gcs.server.backup_service import BackupService
from gcs.server.busy_poll import BusyPoll
from gcs.server.group_service import GroupService
from gcs.server.identity import Identity
from gcs.server.journal import Journal
from gcs.server.leases import Leases
from gcs.server.loop import Loop
from gcs.server.node_service import NodeService
from gcs.server.pages import Listings
from gcs.server.polls import Polls
from gcs.server.principal import Principal
from gcs.server.quarantine import Quarantine
from gcs.server.run_service import RunService
from gcs.server.settings import Settings
from gcs.server.state import State
from gcs.server.token_service import TokenService
from gcs.server.watches import Watches
from gcs.store import Store, Table
from gcs_protos.errors import CANNOT_SERVE
from gcs_protos.v1 import (
    autoscaler_service_pb2,
    backup_service_pb2,
    group_service_pb2,
    node_service_pb2,
    run_service_pb2,
    token_service_pb2,
)

log = structlog.get_logger()

_GROUPS = group_service_pb2.DESCRIPTOR.services_by_name["PlacementGroupService"]
_NODES = node_service_pb2.DESCRIPTOR.services_by_name["NodeService"]
_AUTOSCALER = autoscaler_service_pb2.DESCRIPTOR.services_by_name["AutoscalerService"]
_TOKENS = token_service_pb2.DESCRIPTOR.services_by_name["TokenService"]
_RUNS = run_service_pb2.DESCRIPTOR.services_by_name["RunService"]
_BACKUPS = backup_service_pb2.DESCRIPTOR.services_by_name["BackupService"]
SERVICES = (_GROUPS, _NODES, _AUTOSCALER, _TOKENS, _BACKUPS, _RUNS)

_LONGEST_TICK = 0.5


class Term:
    """Loads the state and serves it. A failure ends the term, and all that it held in memory."""

    def __init__(
        self, settings: Settings, store: Store, identity: Identity, router: Router[Principal]
    ) -> None:
        state = State(store, settings, clock.now())
        loop = Loop(state, min(_LONGEST_TICK, settings.node_timeout / 10), self.fail)
        leases = Leases(loop, settings)
        agents = Agents(loop, identity, settings.node_timeout)
        watches, listings = Watches(state, settings.watch_window), Listings()
        polls = Polls(state, identity.cluster_id)
        identity.tokens.load()
        quarantine = Quarantine(loop, identity)
        tokens = TokenService(loop, identity, router, listings)
        runs = self._runs = RunService(loop, identity, store.read(Table.RUNS), settings)
        loop.observers = [agents, watches, leases, listings, polls, tokens, runs, Journal(loop)]
        loop.observers.append(BusyPoll(settings.busy_poll))
        self.failure = loop.stopped
        """Fails with the cause if the term cannot go on."""
        self.loop, self._agents, self._router = loop, agents, router
        router.serve(
            {
                _GROUPS: GroupService(loop, identity, agents, leases, watches, listings),
                _TOKENS: tokens,
                _RUNS: runs,
                _NODES: NodeService(loop, identity, agents, quarantine, listings, settings),
                _BACKUPS: BackupService(loop, store, quarantine, listings),
                _AUTOSCALER: AutoscalerService(loop, listings, polls),
            }
        )
        log.info(
            "loaded the cluster",
            term=state.term,
            groups=len(state.records),
            nodes=len(state.scheduler.node_ids),
        )

    def end(self, cause: str) -> None:
        """Stop serving. Callers are told the cause, and try again."""
        self._router.suspend(cause)
        self.loop.stop()
        self._agents.close()
        self._runs.close()

    def fail(self, error: Exception) -> None:
        """End the term because its state can no longer be trusted."""
        if not self.failure.done():
            self.failure.set_exception(error)
        self.end(f"{CANNOT_SERVE}: {error}")
