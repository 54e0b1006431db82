"""The process that runs Python functions for an agent, one after another.

It is started with a socket, on which it first learns its variables, its folder and the first
entries for `sys.path`. It imports neither gRPC nor protobuf, so that it starts quickly and leaves
its tasks free to fork.
"""

import io
import os
import pickle
import socket
import struct
import sys
from functools import partial
from typing import Any

from gcs_common.work import context, pickling

SETUP = struct.Struct("=Q")
"""Precedes the first message: its length."""
CALL = struct.Struct("=QdII")
"""Precedes a pickled call: its length, its submit time, and two of the agent's descriptors.

They are of its roster, and of its function if that is kept apart. Otherwise the second is 0.
"""
REPLY = struct.Struct("=Q??")
"""Precedes a pickled answer: its length, whether it was raised, whether a notice was seen."""


class _CallReader(io.RawIOBase):
    """The next so many bytes of the channel, so that arguments are unpickled as they arrive."""

    def __init__(self, calls: io.BufferedReader, length: int) -> None:
        self._calls = calls
        self._left = length

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._calls.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return count


def main(channel: socket.socket) -> None:
    """Answer calls until the agent closes the channel."""
    channel.set_inheritable(False)
    with channel.makefile("rb") as calls:
        if not (header := calls.read(SETUP.size)):
            return
        variables, folder, sys.path[:0] = pickle.loads(calls.read(*SETUP.unpack(header)))
        os.environ.update(variables, PWD=folder)
        os.chdir(folder)
        own, files = context.context(), os.environ["GCS_AGENT_FILES"]
        while header := calls.read(CALL.size):
            length, submit_time, roster, function = CALL.unpack(header)
            own.begin_task(roster, submit_time)
            call = io.BufferedReader(_CallReader(calls, length))
            load = partial(pickling.load_function, f"{files}/{function}") if function else None
            raised, answer = pickling.perform(call, load)
            call.read()  # Whatever a failure left unread.
            first, *rest = answer.parts
            for part in (REPLY.pack(answer.size, raised, own.notice.seen) + first, *rest):
                channel.sendall(part)
            del answer, first, rest, part  # An idle worker's memory counts towards its bundle's.


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv.pop())))
