"""Carries the frames of the real `Connection` to the real router, late, twice or not at all.

As in gRPC, one stream keeps its order. Frames are lost when it breaks, and each end learns of that
at its own time, so what is left of an old stream can arrive after a newer one has begun.
"""

from functools import partial
from types import SimpleNamespace

from gcs.rpc import Call
from gcs.server.auth.principal import Principal, Role
from gcs_common.model.errors import GcsError, Unauthenticated, Unavailable
from gcs_common.transport.connection import Connection
from gcs_protos.v1.multiplex_service_pb2 import MultiplexRequest
from gcs_protos.v1.node_service_pb2 import ReportAgentRequest

ADMIN = Principal("admin", Role.ADMIN, token_id="1")
CONNECT_TIMEOUT = 5


class Pipe:
    """One direction of a stream."""

    def __init__(self, simulation, receiver):
        self._simulation, self._receiver = simulation, receiver
        self.open = self._delivering = True
        self._last = 0.0

    def send(self, deliver, frame):
        if self.open:
            self._then(self._arrive, deliver, frame)

    def shut(self, noticed):
        """Take no more, and usually lose what is on its way. The receiver notices after that."""
        self.open = False
        self._delivering = self._simulation.random.random() < 0.3
        self._then(noticed)

    def lose_all(self):
        self._delivering = False

    def _then(self, *callback):
        self._last = max(self._last, self._simulation.timeline.now + self._simulation.latency())
        self._receiver.call_at(self._last, *callback)

    def _arrive(self, deliver, frame):
        if self._delivering:
            self._simulation.note(type(frame).__name__, frame.call_id)
            deliver(frame)


class Stream:
    """Stands for a server's end of `Multiplex`, and is the outbox of its calls."""

    def __init__(self, simulation, line, server, identify=lambda: ADMIN):
        self._simulation, self._line, self._identify = simulation, line, identify
        self._router, self.server = server.router, server.process
        self._up = simulation.pipe(line.process, server.process)
        self._down = simulation.pipe(server.process, line.process)
        self._calls = {}
        self._reports = []

    def send(self, encoded):
        (frame,) = MultiplexRequest.FromString(encoded).calls
        self._up.send(self._start, frame)
        if frame.one_way and ReportAgentRequest.FromString(frame.request).holdings:
            self._reports = [*self._reports[-10:], frame]

    def repeat(self):
        """Deliver an agent's old answers once more."""
        for frame in self._reports:
            self._up.send(self._start, frame)

    def cut(self):
        if self._up.open:
            self._up.shut(self._close_calls)
            self._down.shut(self._line.broken)

    def forget(self):
        """Lose its frames and tell neither end, as a NAT does that has forgotten the connection."""
        self._up.lose_all()
        self._down.lose_all()

    def abandon(self):
        """The caller gives up on it, without waiting for the network."""
        self.cut()
        self._down.drop()
        self._line.broken()

    def admit(self, call, size):
        pass

    async def drained(self):
        pass

    def put(self, frame):
        assert frame.code != GcsError.code, frame.details
        self._down.send(self._line.deliver, frame)

    def _start(self, frame):
        call = Call(frame.call_id, None if frame.one_way else self, None, "")
        try:
            call.principal = self._identify()
        except Unauthenticated as error:
            call.fail(error)
            return
        if not frame.one_way:
            self._calls[frame.call_id] = call
            call.on_close(partial(self._calls.pop, frame.call_id))
        self._router.dispatch(self, call, frame.method, frame.request)

    def _close_calls(self):
        for call in list(self._calls.values()):
            call.close()


class Line(Connection):
    """The real connection, with its retries, and a `Stream` in place of its thread and socket."""

    def __init__(self, simulation, process, principal=ADMIN):
        super().__init__(SimpleNamespace(token=SimpleNamespace(secret="admin")))
        self.process, self.stream = process, None
        self.partitioned_until = 0.0
        self._simulation, self._principal = simulation, principal
        process.call_soon(self._connect)

    def cut(self):
        if self.stream:
            self.stream.cut()

    def deliver(self, reply):
        try:
            self._deliver(reply)
        except Unavailable:
            self.cut()

    def broken(self):
        self.stream = self._outbox = None
        self._interrupt(Unavailable("the stream broke"))
        self.process.call_later(self._simulation.random.choice([0.01, 0.1, 1]), self._connect)

    def _connect(self):
        simulation = self._simulation
        if not simulation.connected(self.process, simulation.daemon.process):
            self.process.call_later(CONNECT_TIMEOUT, self.broken)
        elif simulation.daemon.process.alive and simulation.timeline.now >= self.partitioned_until:
            self.stream = Stream(simulation, self, simulation.daemon, lambda: self._principal)
            self._resume(SimpleNamespace(put=self.stream.send))
        else:
            self.broken()
