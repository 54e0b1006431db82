"""Serves one term after another, whenever this daemon leads and its store works."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import structlog
from google.protobuf.message import DecodeError

from gcs.rpc import Router
from gcs.server.auth import access
from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Principal
from gcs.server.engine.loop import Loop
from gcs.server.jobs.spool import Spool
from gcs.server.settings import Settings
from gcs.server.term import SERVICES, Term
from gcs.store import Standby, Store, StoreError, Table
from gcs_common.model.errors import DaemonFault, FailedPrecondition, GcsError, Unavailable

log = structlog.get_logger()

_RELOAD_INTERVAL = 1.0
_CLAIM_INTERVAL = 0.1
_CHECK_INTERVAL = 0.25


class LeaderElection:
    """A failed commit and a lost election are alike: the term ends, and the next one reloads."""

    def __init__(self, settings: Settings, store: Store, spool: Spool) -> None:
        self._settings = settings
        self._store, self._spool = store, spool
        self._term: Term | None = None
        self._suspended_for = ""
        """Why it is not serving. A cause that repeats is logged once."""
        self.on_term: Callable[[Loop], None] = lambda loop: None
        """Is given the loop of each new term, before it has run."""
        with _loading_state():
            self.identity = Identity(store)
        self._cluster_record = store.read(Table.CLUSTER)
        self.router = Router(
            SERVICES, self._authenticate, self._authorize, backlog_limit=settings.backlog_limit
        )

    async def start(self) -> None:
        """Lead, or stand by. A daemon that can do neither does not start."""
        try:
            await self._begin()
        except Standby as error:
            self._suspend(error)

    async def run(self, set_health: Callable[[bool], Awaitable[None]]) -> None:
        """Go on from `start`, until cancelled."""
        while True:
            try:
                term = self._term or await self._begin()
                await set_health(True)
                while not term.failure.done():
                    await asyncio.wait([term.failure], timeout=_CHECK_INTERVAL)
                    with suppress(StoreError):
                        self._check()
                term.failure.result()
            except Exception as error:
                self._suspend(error)
                await set_health(False)
                if isinstance(error, Standby):
                    await asyncio.sleep(_CLAIM_INTERVAL)
                else:
                    # The pause also lets a healthier daemon take the lead.
                    self._store.resign()
                    await asyncio.sleep(_RELOAD_INTERVAL)

    def stop(self) -> None:
        """End the term, if there is one."""
        if self._term is not None:
            self._term.end(Unavailable("the daemon is shutting down"))

    async def _begin(self) -> Term:
        await asyncio.to_thread(self._store.claim)
        if self._store.read(Table.CLUSTER) != self._cluster_record:
            raise FailedPrecondition("the store was emptied or restored; restart this daemon")
        with _loading_state():
            self._term = Term(self._settings, self._store, self._spool, self.identity, self.router)
        self.on_term(self._term.loop)
        self._suspended_for = ""
        return self._term

    def _suspend(self, error: Exception) -> None:
        self._term = None
        if isinstance(error, Standby):
            cause = Unavailable(str(error))
            if str(cause) != self._suspended_for:
                log.info("standing by, since another daemon leads")
        else:
            cause = DaemonFault.caused_by(error)
            if str(cause) != self._suspended_for:
                expected = isinstance(error, GcsError)
                log.error("cannot serve; reloading", cause=str(error), exc_info=not expected)
        self._suspended_for = str(cause)
        self.router.suspend(cause)

    def _check(self) -> None:
        """A deposed leader must not answer even a read, since its memory is out of date."""
        if self._term is not None and not self._term.failure.done():
            try:
                self._store.check()
            except StoreError as error:
                self._term.fail(error)
                raise

    def _authenticate(self, secret: str) -> Principal:
        try:
            self._check()
            return access.authenticate(self.identity, secret)
        except StoreError:
            # The cause names the store, which an unauthenticated caller must not learn.
            raise StoreError("the server is not serving now") from None

    def _authorize(self, principal: Principal, path: str) -> None:
        self._check()
        access.authorize(principal, path)


@contextmanager
def _loading_state() -> Iterator[None]:
    """Report records that make no sense as a damaged database."""
    # A load makes no garbage, and collections would only scan its objects again and again.
    gc.disable()
    try:
        yield
    except StoreError:
        raise
    except (DecodeError, GcsError, LookupError, ValueError) as error:
        raise FailedPrecondition(
            f"the database is damaged: {error}. Restore a backup into a new one"
        ) from error
    finally:
        gc.enable()
