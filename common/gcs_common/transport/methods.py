"""Finds an RPC from its request type, which no two RPCs share."""

from functools import cache

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message


def path_of(request: Message | type[Message]) -> str:
    """The gRPC path of the method that takes this request."""
    return _path_of(request.DESCRIPTOR)


@cache
def _path_of(request: Descriptor) -> str:
    (path,) = (
        f"/{service.full_name}/{method.name}"
        for service in request.file.services_by_name.values()
        for method in service.methods
        if method.input_type == request
    )
    return path
