"""Starts the daemon and stops it."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Any

import structlog
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gcs import rpc
from gcs.server.auth.certificates import Certificates
from gcs.server.auth.credentials import CredentialFiles, PublishedCredentials
from gcs.server.data_dir import DataDir
from gcs.server.election import LeaderElection
from gcs.server.jobs.spool import Spool
from gcs.server.liveness.leases import keepalive_options
from gcs.server.settings import Settings
from gcs.server.term import SERVICES
from gcs.store import open_store
from gcs_common.transport import local
from gcs_common.transport.trust import Address
from gcs_protos.v1 import multiplex_service_pb2

log = structlog.get_logger()

_STOP_GRACE = 0.5
_SERVICE_NAMES = [
    service.full_name
    for service in (*SERVICES, *multiplex_service_pb2.DESCRIPTOR.services_by_name.values())
]


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[PublishedCredentials]:
    """Run a daemon for the length of a block, which gets its address and admin token."""
    # The state is many small objects that live long, so collections are kept small or rare.
    gc.set_threshold(10_000, 5, 400)
    rpc.raise_descriptor_limit()
    address = Address.parse(settings.listen, "listen")
    async with AsyncExitStack() as stack:
        data = stack.enter_context(closing(DataDir(settings.data_dir or local.default_data_dir())))
        location = settings.store or data.database
        store = stack.enter_context(closing(open_store(location, settings.leader_timeout)))
        spool = stack.enter_context(closing(Spool(data.path, settings)))
        await spool.open()
        stack.push_async_callback(_cancel, asyncio.create_task(spool.maintain()))
        election = LeaderElection(settings, store, spool)
        identity, router = election.identity, election.router
        server = rpc.make_server(router, keepalive_options(settings))
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection([*_SERVICE_NAMES, health.SERVICE_NAME], server)
        certificates = Certificates(settings, identity.authority, address)
        address = rpc.listen(server, address, certificates.current)
        if settings.metrics_listen:
            from gcs.server.telemetry.metrics_port import serve_metrics  # Slow to import.

            port = Address.parse(settings.metrics_listen, "metrics_listen")
            metrics = await stack.enter_async_context(serve_metrics(port, router, certificates))
            election.on_term = metrics.follow

        await election.start()
        files = CredentialFiles(data, identity, address)
        credentials = files.publish()
        serving = asyncio.create_task(_keep_serving(election, checks))
        await server.start()
        stack.push_async_callback(server.stop, _STOP_GRACE)
        stack.push_async_callback(_cancel, serving)
        stack.push_async_callback(_cancel, asyncio.create_task(files.maintain()))
        if settings.local:
            try:
                data.become_local()
            except OSError as error:
                log.warning("programs need GCS_DATA_DIR to find this daemon", cause=str(error))
        log.info("serving", address=str(address), data_dir=str(data.path))
        yield credentials
        log.info("shutting down")


async def _keep_serving(election: LeaderElection, checks: Any) -> None:
    """Only a leader that can write is healthy, so a load balancer finds it."""

    async def set_health(serving: bool) -> None:
        for name in ("", *_SERVICE_NAMES):
            await checks.set(name, "SERVING" if serving else "NOT_SERVING")

    try:
        await set_health(False)
        await election.run(set_health)
    finally:
        election.stop()
        await checks.enter_graceful_shutdown()


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
