"""Keeps the deadline of a node's work ahead, for as long as the daemon cannot give the node up."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import structlog

from gcs_common.model import fencing
from gcs_protos.v1.heartbeat_pb2 import Heartbeat, HeartbeatReceipt, Peer, PeerSet

log = structlog.get_logger()

_FIRST_LOOK = 0.1
_SHORTEST_KNOCK = 1.0


class Network(Protocol):
    """What an agent can reach besides its link."""

    async def ask(self, peer: Peer, timeout: float) -> float | None:
        """For how long a peer has heard the daemon, or None if it does not answer."""

    async def knock(self, timeout: float) -> Sequence[bool | None]:
        """What each of the daemon's addresses does: accept, refuse, or nothing."""

    def reconnect(self) -> None:
        """Give the link a new connection."""


class Fencer:
    """Drives a `Fence`. It is made on the event loop, and any thread may call it."""

    def __init__(self, network: Network, set_deadline: Callable[[float], object]) -> None:
        """`set_deadline` takes a time on the monotonic clock, at which work is to freeze."""
        self._network, self._set_deadline = network, set_deadline
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._fence = fencing.Fence()
        self._deadline = self._fence.deadline
        """The one that was last set."""
        self._peer_set = PeerSet(quorum=1)
        self._last_receive_time = self._frozen_seconds = 0.0
        self._given_up = self._logged = False
        self._seems_connected = False
        """Whether the connection that brought the last receipt has yet to break."""
        self._knocks: Sequence[bool | None] = ()
        self._polls: set[asyncio.Task[None]] = set()
        self._timer: asyncio.Handle = self._loop.call_soon(self._look)

    def heartbeat(self) -> Heartbeat:
        """The next one to send."""
        with self._lock:
            frozen_seconds, self._frozen_seconds = self._frozen_seconds, 0
            return Heartbeat(
                send_time=(now := time.monotonic()),
                heard_for=self._fence.heard_for(now),
                term=self._fence.term,
                last_receive_time=self._last_receive_time,
                peer_set_id=self._peer_set.peer_set_id,
                frozen_seconds=frozen_seconds,
            )

    def take_receipt(self, receipt: HeartbeatReceipt) -> None:
        """Take the daemon's answer. All that it sent earlier has been passed to the event loop."""
        with self._lock:
            now = time.monotonic()
            self._fence.take_receipt(now, receipt.send_time, receipt.term, receipt.node_timeout)
            self._last_receive_time, self._knocks = receipt.receive_time, ()
            self._seems_connected = True
            if receipt.HasField("peer_set"):
                self._peer_set = receipt.peer_set
            if now < self._deadline:
                self._given_up = False
                self._publish(now)
            else:
                # It queues behind the releases, so that work which has to end never runs again.
                asyncio.run_coroutine_threadsafe(self._thaw(), self._loop)

    def note_detached(self) -> None:
        """Learn that the link knows that it has lost the daemon, and is looking for it."""
        self._seems_connected = False

    def note_given_up(self) -> None:
        """Learn that the daemon has declared the node dead, so that its work is being ended."""
        self._given_up = True

    def heard_for(self) -> float | None:
        """What to tell a peer. The daemon counts on a frozen node to tell them nothing."""
        with self._lock:
            now = time.monotonic()
            return None if self._fence.is_frozen(now) else self._fence.heard_for(now)

    def close(self) -> None:
        """Ask no more."""
        self._timer.cancel()
        for poll in self._polls:
            poll.cancel()

    def _publish(self, now: float) -> None:
        if now < self._deadline != self._fence.deadline:
            self._deadline = self._fence.deadline
            self._set_deadline(self._deadline)

    async def _thaw(self) -> None:
        with self._lock:
            now = time.monotonic()
            if now < self._deadline or self._fence.is_frozen(now):
                return
            seconds, self._deadline = now - self._deadline, self._fence.deadline
            self._set_deadline(self._deadline)
            if not self._given_up:
                self._frozen_seconds += seconds
                log.info("the node is still alive; thawed its work", frozen_for=round(seconds, 1))
            self._given_up = self._logged = False

    def _look(self) -> None:
        now, fence = time.monotonic(), self._fence
        if now >= self._deadline and not self._logged:
            self._logged = True
            log.warning("cut off from the daemon; all work is frozen until it answers")
        interval = fencing.ASK_INTERVAL * fence.timeout
        if now >= fence.ask_at:
            self._polls.add(poll := self._loop.create_task(self._poll(now, interval)))
            poll.add_done_callback(self._polls.discard)
        self._timer = self._loop.call_later(interval or _FIRST_LOOK, self._look)

    async def _poll(self, asked: float, patience: float) -> None:
        """A quorum counts at once. The daemon's machine counts once peers have had their say."""
        peers, quorum = self._peer_set.peers, self._peer_set.quorum
        answers: list[float] = []

        def conclude(machine: bool) -> None:
            with self._lock:
                self._fence.take_answers(now := time.monotonic(), asked, answers, quorum, machine)
                self._publish(now)

        async def ask(peer: Peer) -> None:
            if (heard_for := await self._network.ask(peer, 4 * patience)) is not None:
                answers.append(heard_for)
                conclude(machine=False)

        async def knock() -> None:
            knocks = await self._network.knock(max(patience, _SHORTEST_KNOCK))
            earlier, self._knocks = self._knocks, knocks
            if (None, True) in zip(earlier, knocks, strict=False):
                # The cut has healed, and TCP would find that out only after its back-off.
                log.info("the daemon's port answers again; reconnecting")
                self._network.reconnect()
            if asking:
                await asyncio.wait(asking, timeout=asked + patience - time.monotonic())
            conclude(machine=None not in knocks)
            # If no peer hears the daemon either, it is busy, and a rush of connections is no help.
            is_up = bool(earlier) and all((*earlier, *knocks)) and (any(answers) or not peers)
            if is_up and self._seems_connected and not self._fence.heard_for(time.monotonic()):
                # Keepalive would find that a NAT has dropped it only as the node is given up.
                log.info("the daemon is up, but the connection to it is silent; reconnecting")
                self._seems_connected = False
                self._network.reconnect()

        frozen = self._fence.is_frozen(asked)
        asking = [] if frozen else [self._loop.create_task(ask(peer)) for peer in peers]
        await asyncio.gather(knock(), *asking)
