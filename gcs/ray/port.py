"""Serves `RayProtocol` under Ray's service names, on threads of its own."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import grpc
import structlog
from google.protobuf.message import Message

from gcs import rpc
from gcs.ray.protocol import Caller, RayProtocol
from gcs.server.settings import Settings
from gcs_common.model import limits
from gcs_common.transport.local import Credentials
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Address
from gcs_protos.ray import autoscaler_pb2 as pb

log = structlog.get_logger()

_AUTOSCALER = "/ray.rpc.autoscaler.AutoscalerStateService"
_METHODS: dict[str, tuple[Callable[..., Message], type[Message]]] = {
    f"{_AUTOSCALER}/GetClusterResourceState": (RayProtocol.get_resource_state, pb.Empty),
    f"{_AUTOSCALER}/GetClusterStatus": (RayProtocol.get_status, pb.Empty),
    f"{_AUTOSCALER}/ReportAutoscalingState": (
        RayProtocol.report_state,
        pb.ReportAutoscalingStateRequest,
    ),
    f"{_AUTOSCALER}/ReportClusterConfig": (RayProtocol.discard, pb.Empty),
    f"{_AUTOSCALER}/RequestClusterResourceConstraint": (
        RayProtocol.request_constraint,
        pb.RequestClusterResourceConstraintRequest,
    ),
    f"{_AUTOSCALER}/DrainNode": (RayProtocol.drain_node, pb.DrainNodeRequest),
    "/ray.rpc.NodeInfoGcsService/GetClusterId": (RayProtocol.get_cluster_id, pb.Empty),
    "/ray.rpc.InternalKVGcsService/InternalKVGet": (RayProtocol.get_value, pb.InternalKVGetRequest),
    "/ray.rpc.InternalKVGcsService/InternalKVPut": (RayProtocol.discard, pb.Empty),
}
_THREADS = 4
_OPEN_CALLS = 64
_DAEMON_TIMEOUT = 30.0


@contextmanager
def serve(settings: Settings, credentials: Credentials) -> Iterator[None]:
    """Serve for the length of a block. The daemon's own token is used only to recognise it."""
    assert settings.ray_listen
    daemon = Target.discover(credentials.address, credentials.token)
    key_pairs = []
    if settings.tls_cert and settings.tls_key:
        key_pairs.append(rpc.KeyPair(settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()))
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": limits.REQUEST_BYTES}
    with daemon.open(daemon.addresses[0]) as channel:
        server = grpc.server(
            ThreadPoolExecutor(_THREADS, "gcs-ray"),
            [_Authenticator(RayProtocol(channel, settings.ray_patience))],
            options=list(options.items()),
            maximum_concurrent_rpcs=_OPEN_CALLS,
        )
        bound = rpc.listen(server, Address.parse(settings.ray_listen), lambda: key_pairs)
        server.start()
        log.info("serving Ray's autoscaler protocol", address=bound.target)
        try:
            yield
        finally:
            server.stop(None)


class _Authenticator(grpc.GenericRpcHandler):
    """Has the daemon vet the token before any message is read."""

    def __init__(self, protocol: RayProtocol) -> None:
        self._protocol = protocol

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        token = [entry for entry in details.invocation_metadata if entry[0] == "authorization"]
        caller = {"metadata": token, "timeout": _DAEMON_TIMEOUT}
        try:
            self._protocol.admit(caller)
        except grpc.RpcError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        if details.method not in _METHODS:
            log.warning("a Ray tool called a method that is not served", method=details.method)
            return None
        handler, request_type = _METHODS[details.method]
        return grpc.unary_unary_rpc_method_handler(
            partial(self._answer, handler, caller), request_type.FromString
        )

    def _answer(
        self,
        handler: Callable[..., Message],
        caller: Caller,
        request: Message,
        context: grpc.ServicerContext,
    ) -> bytes:
        try:
            return handler(self._protocol, caller, request).SerializeToString()
        except grpc.RpcError as error:
            _refuse(error, request, context)


def _refuse(error: grpc.RpcError, _request: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(error.code(), error.details() or "")
