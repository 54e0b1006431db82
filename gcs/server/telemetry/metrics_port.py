"""Serves the metrics to Prometheus, with the daemon's certificates and tokens."""

import asyncio
import logging
import ssl
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest

from gcs.rpc import KeyPair, Router
from gcs.server.auth.certificates import Certificates
from gcs.server.auth.principal import Principal, Role
from gcs.server.telemetry.metrics import Metrics
from gcs_common.model.errors import FailedPrecondition, GcsError, Unauthenticated
from gcs_common.transport.trust import DAEMON_NAME, Address

log = structlog.get_logger()

# The metrics cover every namespace.
_READERS = (Role.ADMIN, Role.READ_ONLY, Role.AUTOSCALER)


@asynccontextmanager
async def serve_metrics(
    address: Address, router: Router[Principal], certificates: Certificates
) -> AsyncIterator[Metrics]:
    """Serve `/metrics` for the length of a block. The caller has them follow each term."""
    metrics, process = Metrics(router), ProcessCollector(registry=None)

    async def scrape(request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "")
        try:
            principal = router.authenticate([("authorization", given)] if given.isascii() else [])
            if principal.role not in _READERS:
                return web.Response(status=403, text=f"{principal} may not read metrics\n")
            families = [*await metrics.collect(), *process.collect()]
        except Unauthenticated as error:
            return web.Response(
                status=401, text=f"{error}\n", headers={"WWW-Authenticate": "Bearer"}
            )
        except GcsError as error:
            return web.Response(status=503, text=f"{error}\n")
        # A large cluster has many thousands of series for its GPUs.
        body = await asyncio.to_thread(generate_latest, SimpleNamespace(collect=lambda: families))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    logging.getLogger("aiohttp.server").addFilter(_is_not_about_a_request)
    app = web.Application()
    app.router.add_get("/metrics", scrape)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        tls = None if address.plaintext else _renewing_context(certificates)
        try:
            await web.TCPSite(runner, address.host, address.port, ssl_context=tls).start()
        except OSError as error:
            raise FailedPrecondition(
                f"metrics_listen: cannot listen on {address}: {error.strerror}"
            ) from None
        bound = address._replace(port=runner.addresses[0][1])
        log.info("serving metrics", url=f"{'https' if tls else 'http'}://{bound.target}/metrics")
        yield metrics
    finally:
        await runner.cleanup()


def _is_not_about_a_request(record: logging.LogRecord) -> bool:
    """aiohttp would log the bytes of a malformed request, which may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _renewing_context(certificates: Certificates) -> ssl.SSLContext:
    """Picks a certificate at each handshake, as the gRPC port does."""

    def choose(connection: Any, name: str | None, _: object) -> None:
        connection.context = _context(certificates.current()[-1 if name == DAEMON_NAME else 0])

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = choose
    return context


@lru_cache(maxsize=2)
def _context(pair: KeyPair) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # The standard library reads keys from files alone. This one has no name, and is its owner's.
    with tempfile.TemporaryFile() as file:
        file.write(b"\n".join(pair))
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
