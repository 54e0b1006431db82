"""Machines with clocks of their own, on a network that can drop what one sends to another."""

import asyncio
import math
from collections import deque

from gcs.agent.link.fencer import Fencer
from gcs.agent.link.link import Link, new_node_id
from gcs_protos.v1.node_pb2 import NodeSpec
from tests.simulation.network import Pipe
from tests.simulation.ranks import WorkingAgent

_FIRST_RESEND, _LONGEST_RESEND = 0.2, 120


class Machine:
    def __init__(self, simulation, number, rack):
        self.host, self.rack = f"10.{simulation.random.randrange(256)}.0.{number}", rack
        self._timeline = simulation.timeline
        self._rate = simulation.random.uniform(0.98, 1.02)

    def clock(self):
        return self._timeline.now * self._rate

    def __repr__(self):
        return self.host


class ResendingPipe(Pipe):
    """As in TCP, what is dropped is sent again, ever more seldom, and the rest waits behind it."""

    def __init__(self, simulation, sender, receiver):
        super().__init__(simulation, receiver)
        self._sender, self._unsent, self._dropped = sender, deque(), False

    def drop(self):
        """The receiver has closed its socket."""
        self._dropped = True

    def _then(self, *callback):
        self._unsent.append(callback)
        if len(self._unsent) == 1:
            self._transmit(_FIRST_RESEND)

    def _transmit(self, delay):
        if self._simulation.flows(self._sender, self._receiver):
            while self._unsent:
                super()._then(self._receive, *self._unsent.popleft())
        elif not self._dropped:
            timeline = self._simulation.timeline
            timeline.at(timeline.now + delay, self._transmit, min(2 * delay, _LONGEST_RESEND))

    def _receive(self, callback, *arguments):
        if not self._dropped:
            callback(*arguments)


class FencedAgent(WorkingAgent):
    """It has the real fencer, and stands for that one's `Network`."""

    def __init__(self, simulation, port, machine):
        self.machine, self.deadline = machine, math.inf
        super().__init__(simulation, port)

    @property
    def frozen_for(self):
        """Below 0 while its work may run."""
        return self.machine.clock() - self.deadline

    def add_node(self):
        fenced = self._simulation.fenced
        self.link.add_nodes([NodeSpec(node_id=new_node_id(), resources={"CPU": 1}, fenced=fenced)])

    async def ask(self, peer, timeout):
        other = self._simulation.ports[int(peer.address.rpartition(":")[2])]
        hangs = other.process.frozen_until > self._simulation.timeline.now
        if not await self._round_trip(other.process, timeout) or hangs or not other.process.alive:
            return None
        with other.process.running():
            return other.fencer.heard_for()

    async def knock(self, timeout):
        servers = self._simulation.servers()
        reached = await asyncio.gather(*(self._round_trip(each, timeout) for each in servers))
        return [each.alive if ok else None for each, ok in zip(servers, reached, strict=True)]

    def reconnect(self):
        if self.line.stream:
            self.line.stream.abandon()

    async def _round_trip(self, other, timeout):
        connected = self._simulation.connected(self.process, other)
        await asyncio.sleep(self._simulation.random.uniform(0.001, 0.3) if connected else timeout)
        return connected and self._simulation.connected(self.process, other)

    def _link(self, identity, port):
        self.process.machine, self.process.agent = self.machine, self
        self.fencer = Fencer(self, self._set_deadline) if self._simulation.fenced else None
        return Link(self.line, identity, self, f"{self.machine.host}:{port}", fencer=self.fencer)

    def _set_deadline(self, deadline):
        thaws, self.deadline = self.frozen_for >= 0, deadline
        if thaws:
            self._simulation.note_thaw(self)
