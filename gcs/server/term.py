"""One period in which the daemon serves from state that it has loaded."""

import structlog

from gcs.rpc import Router
from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Principal
from gcs.server.engine import clock
from gcs.server.engine.busy_poll import BusyPoll
from gcs.server.engine.loop import Loop
from gcs.server.engine.pages import Listings
from gcs.server.engine.state import DaemonState
from gcs.server.jobs.controller import JobController
from gcs.server.jobs.service import RunService
from gcs.server.jobs.spool import Spool
from gcs.server.jobs.table import JobTable
from gcs.server.liveness.agents import Agents
from gcs.server.liveness.leases import Leases
from gcs.server.recovery.quarantine import Quarantine
from gcs.server.services.autoscalers import AutoscalerService
from gcs.server.services.backups import BackupService
from gcs.server.services.events import EventService
from gcs.server.services.groups import GroupService
from gcs.server.services.nodes import NodeService
from gcs.server.services.polls import Polls
from gcs.server.services.quotas import QuotaService
from gcs.server.services.tokens import TokenService
from gcs.server.services.watches import Watches
from gcs.server.settings import Settings
from gcs.server.telemetry.audit import AuditLog
from gcs.store import Store
from gcs_common.model.errors import DaemonFault, Unavailable
from gcs_protos.v1 import (
    autoscaler_service_pb2,
    backup_service_pb2,
    event_service_pb2,
    group_service_pb2,
    node_service_pb2,
    quota_service_pb2,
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
_QUOTAS = quota_service_pb2.DESCRIPTOR.services_by_name["QuotaService"]
_EVENTS = event_service_pb2.DESCRIPTOR.services_by_name["EventService"]
SERVICES = (_GROUPS, _NODES, _AUTOSCALER, _TOKENS, _BACKUPS, _RUNS, _QUOTAS, _EVENTS)

_LONGEST_TICK = 0.5


class Term:
    """Loads the state and serves it. A failure ends the term, and all that it held in memory."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        spool: Spool,
        identity: Identity,
        router: Router[Principal],
    ) -> None:
        state = DaemonState(store, settings, clock.now())
        loop = Loop(state, min(_LONGEST_TICK, settings.node_timeout / 10), self.fail)
        leases = Leases(loop, settings)
        agents = Agents(loop, identity, settings)
        watches, listings = Watches(state, settings.watch_window), Listings()
        polls = Polls(state, identity.cluster_id)
        identity.tokens.load()
        quarantine = Quarantine(loop, identity)
        tokens = TokenService(loop, identity, router, listings)
        table = spool.users = JobTable(state, store)
        jobs = self.jobs = JobController(
            loop, table, identity, agents, leases, spool, settings.job_retention
        )
        loop.observers = [agents, watches, leases, listings, polls, tokens, jobs, AuditLog(loop)]
        loop.observers.append(BusyPoll(settings.busy_poll))
        self.failure = loop.stopped
        """Fails with the cause if the term cannot go on."""
        self.loop, self._agents, self._router = loop, agents, router
        router.serve(
            {
                _GROUPS: GroupService(loop, identity, agents, leases, watches, listings),
                _TOKENS: tokens,
                _RUNS: RunService(loop, table, jobs, spool),
                _NODES: NodeService(loop, identity, agents, quarantine, listings, settings),
                _BACKUPS: BackupService(loop, store, quarantine, listings),
                _AUTOSCALER: AutoscalerService(loop, listings, polls),
                _QUOTAS: QuotaService(loop, identity.tokens, listings),
                _EVENTS: EventService(state.events),
            }
        )
        if state.usage.clock_offset > 1:
            seconds = round(state.usage.clock_offset)
            log.warning("the clock is behind the usage that is stored", seconds=seconds)
        log.info(
            "loaded the cluster",
            term=state.term,
            groups=len(state.records),
            nodes=len(state.scheduler.node_ids),
        )

    def end(self, cause: Unavailable) -> None:
        """Stop serving. Callers are told the cause, and try again."""
        self._router.suspend(cause)
        self.loop.stop()
        self._agents.close()
        self.jobs.close()

    def fail(self, error: Exception) -> None:
        """End the term because its state can no longer be trusted."""
        if not self.failure.done():
            self.failure.set_exception(error)
        self.end(DaemonFault.caused_by(error))
