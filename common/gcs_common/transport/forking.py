"""Keeps gRPC's fork handlers from crashing the children of a program that has a connection.

They cannot stop a thread that waits on a stream, and then restart gRPC in the child all the same.
Without them a child is sound, but cannot use gRPC.
"""

import os
import threading

import grpc

from gcs_common.model.errors import FailedPrecondition

_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"
_lock = threading.Lock()
_disabled_in: int | None = None


def prepare() -> None:
    """Start gRPC without its fork handlers, unless the user has chosen. Call it before any use."""
    global _disabled_in
    if _disabled_in not in (None, os.getpid()):
        raise FailedPrecondition(
            "this process is a fork of one that had connected, so it cannot use gRPC. Start "
            "processes with 'spawn' or 'forkserver', or fork before the first connect()"
        )
    with _lock:
        if _disabled_in is None and _VARIABLE not in os.environ:
            # gRPC reads it once, for its first channel, and programs started later must not see it.
            os.environ[_VARIABLE] = "0"
            try:
                grpc.insecure_channel("127.0.0.1:0").close()
            finally:
                del os.environ[_VARIABLE]
            _disabled_in = os.getpid()
