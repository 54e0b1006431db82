"""Stands for the daemon's `Dialer`. Each call has a stream of its own, so any may pass another."""

from functools import partial
from itertools import count
from types import SimpleNamespace

from gcs_common.model.errors import Unavailable, from_status
from gcs_common.transport.methods import path_of
from gcs_protos.v1.multiplex_service_pb2 import CallFrame, MultiplexRequest
from tests.simulation.network import CONNECT_TIMEOUT, Stream


class SimulatedDialer:
    def __init__(self, simulation, process):
        self._simulation, self._process = simulation, process
        self.calls, self._ids = {}, count(1)

    def line(self, node, token):
        agent = self._simulation.ports[int(node.address.rpartition(":")[2])]
        start = partial(self._start, agent, token.secret)
        return SimpleNamespace(start=start, cancel=self._cancel, release=lambda: None)

    def close_idle(self, now):
        pass

    def _start(self, agent, secret, call):
        call_id = next(self._ids)
        finish = partial(self.calls.pop, call_id)
        self.calls[call_id] = PlainCall(
            self._simulation, self._process, agent, secret, call, finish
        )
        return call_id

    def _cancel(self, call_id):
        if call_id in self.calls:
            self.calls[call_id].finish()


class PlainCall:
    def __init__(self, simulation, process, agent, secret, call, on_finish):
        self.process, self.agent, self.stream, self._open = process, agent, None, True
        self._simulation, self._secret, self._call, self._on_finish = (
            simulation,
            secret,
            call,
            on_finish,
        )
        process.call_soon(self._send)

    def cut(self):
        if self.stream:
            self.stream.cut()

    def finish(self):
        self._open = False
        self._on_finish()
        self.cut()

    def deliver(self, reply):
        if self._open and reply.HasField("response"):
            self._call.received(self._call.response_type.FromString(reply.response))
        if self._open and reply.done:
            self.finish()
            self._call.ended(from_status(reply.code, reply.details) if reply.code else None)

    def broken(self):
        self.stream = None
        if self._open:
            self._call.interrupted(error := Unavailable("the stream broke"))
            if self._call.may_repeat(error):
                self.process.call_later(self._simulation.random.choice([0.01, 0.3, 1]), self._send)
            else:
                self.finish()

    def _send(self):
        agent, request = self.agent, self._call.request
        if not self._simulation.connected(self.process, agent.process):
            self.process.call_later(CONNECT_TIMEOUT, self.broken)
        elif not agent.process.alive or self._simulation.timeline.now < agent.unreachable_until:
            self.broken()
        elif self._open:
            identify = partial(agent.holder.authenticate, self._secret)
            self.stream, self._call.sent = Stream(self._simulation, self, agent, identify), True
            frame = CallFrame(
                call_id=1, method=path_of(request), request=request.SerializeToString()
            )
            self.stream.send(MultiplexRequest(calls=[frame]).SerializeToString())
