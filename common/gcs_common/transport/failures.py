"""Gives a type to each way in which a gRPC stream fails.

gRPC reports a bad certificate and a refused port alike as UNAVAILABLE, and only its message tells
them apart. This is the one place that reads that text.
"""

import re
from collections.abc import Sequence

import grpc

from gcs_common.model.errors import (
    REASON_TRAILER,
    ConnectionRefused,
    DaemonFault,
    GcsError,
    Unavailable,
    Unproven,
    from_status,
)
from gcs_common.transport.trust import Address, Token


def translate(error: grpc.RpcError, address: Address, token: Token) -> GcsError:
    """The error that stands for the failure of a stream to this address."""
    details = error.details() or ""
    if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        return from_status(error.code().value[0], f"{address}: {details}")
    trailers: Sequence[object] = error.trailing_metadata() or ()
    if (REASON_TRAILER, DaemonFault.reason) in trailers:
        return DaemonFault(f"cannot use {address}: {details}")
    if re.search("certificate|verification", details, re.IGNORECASE):
        if not token.root:
            return Unproven(
                f"the token has no part after a dot, and without that the server at {address} "
                "could not prove itself. Copy the whole token"
            )
        return Unproven(
            f"the server at {address} could not prove that it belongs to this token's cluster"
        )
    cause = re.sub(r".*(last error|Failed to connect to remote host): ", "", details)
    kind = ConnectionRefused if "Connection refused" in cause else Unavailable
    return kind(f"cannot use {address}: {cause}")
