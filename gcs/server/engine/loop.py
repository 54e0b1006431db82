"""The one path of a write: queue, scheduler, store, and only then replies and other effects."""

from __future__ import annotations

import asyncio
import hashlib
import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from google.protobuf.message import Message

from gcs.core import Decisions
from gcs.core.slicing import UNFINISHED, Budget, Runner, Sliced, run_while
from gcs.server.auth.access import Call
from gcs.server.engine import clock
from gcs.server.engine.state import Commit, DaemonState
from gcs_common.model import limits
from gcs_common.model.errors import GcsError, InvalidArgument, Overloaded
from gcs_common.transport.methods import path_of
from gcs_protos.v1.storage_pb2 import Outcome

_QUEUE_LIMIT = 100_000
_BATCH_SECONDS = 0.02
_REPLY_INTERVAL = 0.005
_BREATH_SECONDS = 0.003

Reply: TypeAlias = Callable[[], bool]
"""Runs after each commit, and every few milliseconds, until it says that it has answered."""
Event: TypeAlias = Callable[[], Reply | None]
"""Changes the state, or raises a `GcsError` and changes nothing."""


class Observer:
    """A part of the daemon that follows commits and the passing of time."""

    def committed(self, commit: Commit) -> None:
        """Let out the effects of a commit."""

    def tick(self, now: float) -> None:
        """Act on what has timed out. This may change the state."""

    def excuse_stall(self, now: float) -> None:
        """Give everyone their full time again, since the daemon itself was not listening."""


class _Queued(NamedTuple):
    event: Event
    call: Call | None


class Loop:
    """Takes turns on the event loop. One event waits for no timer, and many share one commit."""

    def __init__(
        self, state: DaemonState, tick_seconds: float, on_failure: Callable[[Exception], object]
    ) -> None:
        """`on_failure` is called at once, before any handler can read the spoiled state."""
        self.state = state
        self.observers: list[Observer] = []
        self.applied: list[tuple[Call, Message, Sequence[str]]] = []
        """The writes that have taken effect in this turn, and the ids of what they created."""
        self.busy = False
        """Whether the last turn left work for the next."""
        self._asyncio = asyncio.get_running_loop()
        self.stopped: asyncio.Future[None] = self._asyncio.create_future()
        """Fails with whatever spoiled a turn, after which the state must not be used."""
        self._tick_seconds = tick_seconds
        self._queue: deque[_Queued] = deque()
        self._background = Runner()
        self._replies: list[Reply] = []
        self._due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._last_turn = self._last_tick = -math.inf
        self._on_failure = on_failure
        self._wake()

    def submit(self, event: Event, call: Call | None = None) -> None:
        """Queue an event. If it raises, the call is failed."""
        if call is not None and len(self._queue) >= _QUEUE_LIMIT:
            raise Overloaded(f"the daemon has {_QUEUE_LIMIT:,} writes waiting")
        self._queue.append(_Queued(event, call))
        self._wake()

    def start(self, work: Sliced[None]) -> None:
        """From an event or a tick, run a first slice of some work. The rest follow in turn."""
        if Budget().run(work, slices=1) is UNFINISHED:
            self._background.append(work)

    def serve(self, call: Call, work: Sliced[None]) -> None:
        """From a handler, run a first slice of some work that changes nothing. The rest follow."""
        if Budget().run(work, slices=1) is UNFINISHED:
            self._background.append(on_behalf_of(call, work))
            self._wake()

    def write(
        self,
        call: Call,
        request: Message,
        request_id: str,
        apply: Callable[[], Sequence[str] | Sliced[None] | None],
        respond: Callable[[Sequence[str]], Message | bytes | None],
    ) -> None:
        """Queue a write that takes effect once for its `request_id`.

        `apply` returns the ids of any groups that it creates, or else work to be done in slices.
        `respond` makes the response from those ids, for the first call and for any retry, or
        returns None to be asked again later.
        """
        limits.check_name(request_id, "request_id")
        # Each token has request ids of its own, so none can read or spoil another's outcome.
        key = f"{call.principal.token_id}/{request_id}"
        fingerprint = _fingerprint(request) if request_id else b""

        def reply(ids: Sequence[str]) -> bool:
            if not call.closed and (response := respond(ids)) is not None:
                call.finish(response)
            return call.closed

        def finish(ids: Sequence[str]) -> None:
            self.applied.append((call, request, ids))
            # A retry of sliced work may have run beside the first call, and finished sooner.
            if request_id and self.state.outcomes.get(key) is None:
                outcome = Outcome(request_id=key, fingerprint=fingerprint, placement_group_ids=ids)
                self.state.remember(outcome, self._last_turn)
            self._replies.append(partial(reply, ids))

        def finish_after(work: Sliced[None]) -> Sliced[None]:
            yield from work
            finish(())

        def event() -> None:
            if request_id and (known := self.state.outcomes.get(key)) is not None:
                outcome = Outcome.FromString(known)
                if outcome.fingerprint != fingerprint:
                    raise InvalidArgument(f"request_id: {request_id!r} named a different request")
                self._replies.append(partial(reply, outcome.placement_group_ids))
            elif isinstance(result := apply(), Generator):
                self.start(finish_after(result))
            else:
                finish(result or ())

        self.submit(event, call)

    def stop(self) -> None:
        """Take no more turns. Whatever is queued has had no effect."""
        self.stopped.cancel()

    def _wake(self) -> None:
        if not self._due:
            self._due = True
            self._asyncio.call_soon(self._turn)

    def _turn(self) -> None:
        self._due = False
        if self.stopped.done():
            return
        try:
            now = clock.now()
            self._pass_time(now)
            decisions = self._decide(until=now + _BATCH_SECONDS)
            commit = self.state.commit(decisions, now)
            for observer in self.observers:
                observer.committed(commit)
            self.applied.clear()
            self.busy = decisions.busy or bool(self._background)
            self._replies = [reply for reply in self._replies if not reply()]
            if self.busy and not self._due and (took := clock.now() - now) > _BREATH_SECONDS:
                # With no gap between turns, a stream is read only one message a turn.
                self._due = True
                self._asyncio.call_later(min(took / 4, _BREATH_SECONDS), self._turn)
            elif self.busy or self._queue:
                self._wake()
            self._set_timer()
        except Exception as error:
            self.stopped.set_exception(error)
            self._on_failure(error)

    def _pass_time(self, now: float) -> None:
        scheduler = self.state.scheduler
        stalled = now - self._last_turn > 3 * self._tick_seconds
        if stalled and self._last_turn > -math.inf:
            # A retry may have waited, unread, for the whole stall.
            self.state.outcomes.excuse(now - self._last_turn)
        self._last_turn = now
        if stalled:
            scheduler.excuse_stall()
            for observer in self.observers:
                observer.excuse_stall(now)
        scheduler.advance(now)
        self._background.run_slice()
        if now - self._last_tick >= self._tick_seconds:
            self._last_tick = now
            for observer in self.observers:
                observer.tick(now)
            self.start(self.state.collect(now))

    def _decide(self, until: float) -> Decisions:
        """Run the queued events that there is time for, and step the scheduler."""
        taken: list[_Queued] = []
        try:
            while self._queue and not (taken and clock.now() > until):
                taken.append(self._queue.popleft())
                self._run(*taken[-1])
            return self.state.scheduler.step()
        except Exception:
            # Nothing of this turn is stored, and a retry could end the next term in the same way.
            for _, call in taken:
                if call is not None:
                    call.fail(GcsError("the daemon failed, and made no change; its log says why"))
            raise

    def _run(self, event: Event, call: Call | None) -> None:
        try:
            reply = event()
        except GcsError as error:
            if call is None:
                raise
            # Even a refusal waits for the commit, since it may rest on an earlier event.
            reply = partial(_refuse, call, error)
        if reply is not None:
            self._replies.append(reply)

    def _set_timer(self) -> None:
        wake_at = min(
            self._last_tick + self._tick_seconds,
            self.state.scheduler.wake_at or math.inf,
            self._last_turn + _REPLY_INTERVAL if self._replies else math.inf,
        )
        if wake_at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = self._asyncio.call_later(wake_at - clock.now(), self._ring)

    def _ring(self) -> None:
        self._timer_at = math.inf
        self._wake()


def on_behalf_of(call: Call, work: Sliced[None]) -> Sliced[None]:
    """Do some work that changes nothing, while its caller waits. An error fails only the call."""
    try:
        yield from run_while(lambda: not call.closed, work)
    except Exception as error:
        call.fail_from(error)


def _fingerprint(request: Message) -> bytes:
    content = path_of(request).encode() + request.SerializeToString(deterministic=True)
    return hashlib.blake2b(content, digest_size=8).digest()


def _refuse(call: Call, error: GcsError) -> bool:
    call.fail(error)
    return True
