"""Runs an agent, from finding what the machine has to retiring its node."""

import asyncio
import secrets
import signal
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, aclosing, closing, suppress
from typing import TypeVar

import structlog

from gcs.agent.execution import self_test
from gcs.agent.execution.files import DeadlineFile
from gcs.agent.execution.folders import Scratch
from gcs.agent.execution.holder import BundleHolder
from gcs.agent.execution.pool import WorkerPool
from gcs.agent.execution.service import make_router
from gcs.agent.health import Health
from gcs.agent.host import admin_token, container, offer
from gcs.agent.link.certificate import Certificate
from gcs.agent.link.fencer import Fencer
from gcs.agent.link.link import Link, enroll
from gcs.agent.link.peers import PeerNetwork, PeerService
from gcs.agent.notice import NoticeCommand
from gcs.agent.settings import NodeSettings
from gcs.rpc import listen, make_server, raise_descriptor_limit
from gcs_common.model import limits
from gcs_common.model.errors import GcsError, InvalidArgument
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_protos.v1.node_service_pb2 import DrainNodeRequest, DrainNodeResponse

log = structlog.get_logger()

T = TypeVar("T")

_REPORT_AFTER = 3.0
_RETIRE_TIMEOUT = 1.0
# A submitter may be silent for ten minutes, as in a debugger, before its work is ended.
_KEEPALIVE = {
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 600_000,
    "grpc.http2.ping_timeout_ms": 600_000,
}


def announce(node_id: str) -> None:
    """Tell whoever started the agent that its node is registered."""
    print(f"node {node_id} is ready", flush=True)


def heed_signals() -> tuple[asyncio.Event, asyncio.Event]:
    """`stop` and `drain` for `run`. SIGTERM drains; a second one, or Ctrl-C, stops at once."""
    stop, drain = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, lambda: (stop if drain.is_set() else drain).set())
    return stop, drain


async def run_until_signalled(settings: NodeSettings, target: Target) -> None:
    """Run an agent until a signal drains or stops it."""
    await run(settings, target, *heed_signals())


async def run(
    settings: NodeSettings,
    target: Target,
    stop: asyncio.Event,
    drain: asyncio.Event | None = None,
    on_ready: Callable[[str], object] = announce,
) -> None:
    """Offer a node to a daemon, which need not be up yet, and call `on_ready` with its id.

    Setting `stop` ends all work and retires the node. Setting `drain` first moves its groups away.
    """
    drain = drain or asyncio.Event()
    # Until the node is ready it has nothing to drain, and may be waiting for a daemon.
    stopping_early = asyncio.create_task(drain.wait())
    stopping_early.add_done_callback(lambda task: None if task.cancelled() else stop.set())

    def ready(node_id: str) -> None:
        stopping_early.cancel()
        on_ready(node_id)

    async with AsyncExitStack() as cleanup:
        cleanup.callback(stopping_early.cancel)
        serving = asyncio.create_task(_serve(settings, target, drain, ready, cleanup))
        stopping = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopping.cancel()
            serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


async def _serve(
    settings: NodeSettings,
    target: Target,
    drain: asyncio.Event,
    on_ready: Callable[[str], object],
    cleanup: AsyncExitStack,
) -> None:
    limits.check_seconds(settings.drain_deadline, "drain_deadline")
    if not limits.check_seconds(settings.health_interval, "health_interval"):
        raise InvalidArgument("health_interval: must be above 0")
    container.expose_driver()
    claims = cleanup.enter_context(ExitStack())
    spec, gpus = offer.describe_node(settings, claims)
    connection = Connection(target)
    cleanup.callback(connection.close)
    enrolment = enroll(connection)
    scratch = cleanup.enter_context(closing(Scratch(target)))
    deadline = cleanup.enter_context(closing(DeadlineFile()))
    workers = await cleanup.enter_async_context(aclosing(WorkerPool(deadline.descriptor)))
    await self_test.run(str(scratch.root))
    identity = await _await_daemon(enrolment, connection)
    spec.name = offer.claim_name(spec, identity.cluster_id, claims)
    admin_token.guard(spec, identity, target.token)
    health = Health(settings, gpus)
    cleanup.callback(health.gpus.close)
    await health.check()
    spec.status.CopyFrom(health.status())

    raise_descriptor_limit()
    await workers.started
    fencer = cleanup.enter_context(closing(Fencer(PeerNetwork(connection), deadline.set)))
    holder = BundleHolder(gpus, scratch, health.work_failed, deadline.descriptor, workers)
    server = make_server(make_router(holder, PeerService(fencer), identity.peer_secret), _KEEPALIVE)
    certificate = Certificate(identity)
    cleanup.callback(asyncio.create_task(certificate.keep_fresh(connection)).cancel)
    daemon = offer.as_others_see(target.addresses[0], identity.daemon_host)
    bound = listen(server, offer.listen_address(settings, daemon), certificate.current)
    advertised = offer.advertised_address(settings, bound, daemon)
    offer.add_implicit_resources(spec, settings, advertised.host)
    await server.start()
    link = Link(connection, identity, holder, advertised.target, fencer=fencer)
    # Submitters lose the connection before their work is killed, and so blame the node.
    cleanup.push_async_callback(_retire, link)
    cleanup.push_async_callback(holder.close)
    cleanup.push_async_callback(server.stop, 0.01)

    await _await_daemon(link.add_nodes([spec]), connection)
    cleanup.callback(asyncio.create_task(health.watch(link)).cancel)
    holder.launches.linger = link.lease_grace or holder.launches.linger
    log.info("ready", node=spec.node_id, address=advertised.target, offers=dict(spec.resources))
    on_ready(spec.node_id)
    notice = NoticeCommand(settings.notice_command, settings.drain_deadline)
    cleanup.push_async_callback(notice.close)
    signalled = asyncio.create_task(drain.wait())
    noticed = asyncio.create_task(_heed(notice, connection, link))
    try:
        await asyncio.wait([signalled, noticed], return_when=asyncio.FIRST_COMPLETED)
    finally:
        signalled.cancel()
        noticed.cancel()
    if drain.is_set():
        await _drain(connection, link, holder, await notice.terminate())


async def _await_daemon(answer: Future[T], connection: Connection) -> T:
    waiting = asyncio.wrap_future(answer)
    # If the agent is stopped first, asyncio would print the call's failure as if it were a bug.
    waiting.add_done_callback(lambda _: waiting.cancelled() or waiting.exception())
    if not (await asyncio.wait([waiting], timeout=_REPORT_AFTER))[0]:
        log.warning("waiting for the daemon", cause=str(connection.last_error or "no answer"))
        await asyncio.wait([waiting])
    return waiting.result()


async def _heed(notice: NoticeCommand, connection: Connection, link: Link) -> None:
    """Drain the node when the notice comes, and return at its deadline.

    The agent stays until then, or a service manager would bring it back as a node in good standing.
    """
    seconds = await asyncio.shield(notice.seconds_left)
    log.warning("the machine is about to go; draining", deadline_seconds=round(seconds, 1))
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds + _RETIRE_TIMEOUT):
            try:
                await _request_drain(connection, link, seconds)
            except GcsError as error:
                log.warning("the node could not be drained", cause=str(error))
            await asyncio.Future()


async def _drain(connection: Connection, link: Link, holder: BundleHolder, seconds: float) -> None:
    """Wait for the node's groups to leave. Without a daemon, their work has until the deadline."""
    if (emptied := holder.emptied()) is None:
        return
    log.info("draining; signal again to stop at once", deadline_seconds=seconds)
    try:
        async with asyncio.timeout(seconds + _RETIRE_TIMEOUT):
            await _request_drain(connection, link, seconds)
            await asyncio.wrap_future(emptied)
    except (TimeoutError, GcsError) as error:
        log.warning("the node could not be drained", cause=str(error) or "the deadline has passed")


async def _request_drain(connection: Connection, link: Link, seconds: float) -> None:
    for node_id in list(link.specs):
        request = DrainNodeRequest(
            request_id=secrets.token_hex(16),
            node_id=node_id,
            deadline_seconds=seconds,
            transient=True,
        )
        await asyncio.wrap_future(connection.call(request, DrainNodeResponse))


async def _retire(link: Link) -> None:
    # If this is lost, the closed port tells the daemon the same.
    retired = asyncio.wrap_future(link.retire_nodes(list(link.specs)))
    with suppress(TimeoutError, GcsError):
        await asyncio.wait_for(asyncio.shield(retired), _RETIRE_TIMEOUT)
    link.close()
