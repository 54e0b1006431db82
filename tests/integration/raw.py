"""Plain gRPC calls to a test's own server, by request or by path and bytes."""

import queue

import grpc
from google.protobuf import message_factory

from gcs_common.model.errors import from_status
from gcs_common.transport.methods import path_of
from gcs_common.transport.target import Target
from gcs_common.transport.trust import DAEMON_NAME, Address, Token, agent_name
from gcs_protos.v1.multiplex_service_pb2 import CallFrame, MultiplexRequest, MultiplexResponse
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

TIMEOUT = 60
_CODES = {status.value[0]: status.name for status in grpc.StatusCode}


def paths_of(services):
    return [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]


def group_spec(name="", **option):
    option = {"bundles": [{"resources": {"CPU": 1}}], **option}
    return PlacementGroupSpec(name=name, scheduling_strategy=[option])


class Caller:
    def __init__(self, address, token, agent_id=None):
        name = agent_name(agent_id) if agent_id else DAEMON_NAME
        target = Target((Address.parse(address),), Token.parse(token), name)
        self.secret = target.token.secret
        self.channel = target.open(target.addresses[0])

    def call(self, request):
        """The first response."""
        return next(self.stream(request))

    def stream(self, request):
        """The responses. A failure raises a `GcsError`."""
        path = path_of(request)
        method = request.DESCRIPTOR.file.pool.FindMethodByName(path[1:].replace("/", "."))
        decode = message_factory.GetMessageClass(method.output_type).FromString
        try:
            yield from map(decode, self.open(path, request.SerializeToString(), self.secret))
        except grpc.RpcError as error:
            raise from_status(error.code().value[0], error.details()) from None

    def open(self, path, payload, secret, timeout=TIMEOUT):
        return self.channel.unary_stream(path)(payload, timeout, _metadata(secret))

    def status(self, path, payload, secret):
        """The name of the code with which a call ends."""
        try:
            list(self.open(path, payload, secret))
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    def multiplexed(self):
        """A queue for lists of frames, and the stream of their replies."""
        outgoing = queue.SimpleQueue()
        messages = (MultiplexRequest(calls=calls) for calls in iter(outgoing.get, None))
        stream = self.channel.stream_stream(
            path_of(MultiplexRequest),
            MultiplexRequest.SerializeToString,
            MultiplexResponse.FromString,
        )(messages, TIMEOUT, _metadata(self.secret))
        stream.add_callback(lambda: outgoing.put(None))
        return outgoing, stream

    def multiplex(self, calls):
        """The name of the code in the first reply to each `(path, payload)`."""
        outgoing, stream = self.multiplexed()
        outgoing.put([CallFrame(call_id=i, method=m, request=r) for i, (m, r) in enumerate(calls)])
        codes = {}
        while len(codes) < len(calls):
            for reply in next(stream).replies:
                codes.setdefault(reply.call_id, _CODES[reply.code])
        stream.cancel()
        return [codes[index] for index in range(len(calls))]

    def stream_stream(self, *arguments, **keywords):
        """Stand in for a channel, for a stub whose calls should carry the token."""
        method = self.channel.stream_stream(*arguments, **keywords)
        return lambda requests: method(requests, TIMEOUT, _metadata(self.secret))

    def close(self):
        self.channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


def _metadata(secret):
    return () if secret is None else (("authorization", f"Bearer {secret}"),)
