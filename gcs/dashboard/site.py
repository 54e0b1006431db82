"""Serves the page and its data over HTTP, to browsers that have a session."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from functools import cached_property
from importlib import resources
from pathlib import PurePath

from aiohttp import web

from gcs.dashboard.passes import Passes
from gcs.dashboard.query import Query
from gcs.dashboard.views import Views
from gcs_client import Api
from gcs_common.model.errors import (
    GcsError,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from gcs_common.transport.target import Target

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# Any port will do, since a tunnel may change it.
_LOOPBACK = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_STATUSES = {InvalidArgument: 400, Unauthenticated: 401, PermissionDenied: 403, NotFound: 404}
_CALL_SECONDS = 2.0


async def serve(
    listener: socket.socket,
    passes: Passes,
    target: Target,
    stop: asyncio.Event,
    idle_seconds: float | None = None,
) -> None:
    """Serve until `stop` is set, nobody has looked for a while, or the daemon refuses the token."""
    site = _WebApp(passes, Api(target, "", _CALL_SECONDS), stop, idle_seconds)
    app = web.Application(middlewares=[site.guard])
    app.router.add_post("/api/session", site.sign_in)
    app.router.add_get("/api/{view}", site.view)
    app.router.add_get("/{file:[^/]*}", site.file)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await stop.wait()
    finally:
        await runner.cleanup()
        site.api.close()
    if site.refusal:
        raise site.refusal


class _WebApp:
    def __init__(
        self, passes: Passes, api: Api, stop: asyncio.Event, idle_seconds: float | None
    ) -> None:
        self.api = api
        self.refusal: Unauthenticated | None = None
        self._passes, self._stop, self._idle_seconds = passes, stop, idle_seconds
        self._files = {
            file.name: file for file in (resources.files(__package__) / "static").iterdir()
        }
        self._idle_timer: asyncio.TimerHandle | None = None
        self._stay_awake()

    @web.middleware
    async def guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Keep out other sites' pages, including those whose name has been pointed at loopback."""
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            response: web.StreamResponse = _error(403, "the dashboard answers only to loopback")
        elif request.headers.get("Origin") not in (None, f"http://{host}"):
            response = _error(403, "the dashboard answers only to its own page")
        else:
            response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def file(self, request: web.Request) -> web.Response:
        """The page itself, which holds nothing about the cluster."""
        if (file := self._files.get(request.match_info["file"] or "index.html")) is None:
            return _error(404, "there is no such page")
        kind = _TYPES[PurePath(file.name).suffix]
        return web.Response(body=file.read_bytes(), content_type=kind, charset="utf-8")

    async def sign_in(self, request: web.Request) -> web.Response:
        """Trade a code for a session. It is no cookie, which would go to every port of the host."""
        if session := self._passes.redeem(_bearer(request)):
            return web.json_response({"session": session})
        return _error(401, "this link has been used, or has expired")

    async def view(self, request: web.Request) -> web.Response:
        """All that one screen shows."""
        if not self._passes.admits(_bearer(request)):
            return _error(401, "there is no session, or it has ended")
        self._stay_awake()
        try:
            query = Query(request.query)
            return web.json_response(await self._views.show(request.match_info["view"], query))
        except GcsError as error:
            if type(error) is Unauthenticated:
                self.refusal = error
                self._stop.set()
            return _error(_STATUSES.get(type(error), 503), str(error))

    @cached_property
    def _views(self) -> Views:
        """Made late, so that a refused visitor costs the daemon no call."""
        return Views(self.api)

    def _stay_awake(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_seconds:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._idle_seconds, self._stop.set)


def _bearer(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _error(status: int, cause: str) -> web.Response:
    return web.json_response({"error": cause}, status=status)
