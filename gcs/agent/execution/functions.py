"""Functions that many of a group's tasks call, and that their submitters therefore send once."""

from typing import Any

from gcs.agent.execution.files import nameless_file
from gcs.rpc import Call
from gcs_common.model.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    Overloaded,
    quote,
)
from gcs_common.work.pickling import PAYLOAD_BYTES
from gcs_protos.v1.task_service_pb2 import KeepFunctionRequest

_GROUP_BYTES = 2 * PAYLOAD_BYTES
_GROUP_FUNCTIONS = 256


class KeptFunction:
    """A file that workers map. It stays open for its call, and for each task that has begun."""

    def __init__(self, call: Call[Any], size: int) -> None:
        self.call, self.size = call, size
        self.remaining = size
        self._file = nameless_file("gcs-function")
        self._users = 1
        call.on_close(self.release)

    def feed(self, part: bytes) -> None:
        """Take the next part, and after the last one, tell the submitter."""
        if not 0 < len(part) <= self.remaining:
            raise InvalidArgument(f"part: must have 1 to {self.remaining:,} bytes, as many remain")
        try:
            unwritten = memoryview(part)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            self.call.fail(Overloaded(f"the node cannot keep the function: {error}"))
            return
        self.remaining -= len(part)
        if not self.remaining:
            self.call.send(b"")

    def use(self) -> int:
        """The file's descriptor, which means no other file until `release` is called."""
        self._users += 1
        return self._file.fileno()

    def release(self) -> None:
        """Count one user less."""
        self._users -= 1
        if not self._users:
            self._file.close()


class FunctionTable:
    """The functions of one group on this node."""

    def __init__(self) -> None:
        self._functions: dict[str, KeptFunction] = {}
        self.get = self._functions.get

    def keep(self, call: Call[Any], request: KeepFunctionRequest) -> None:
        """Make room for a function, until the call ends."""
        key, kept = request.function_id, self._functions
        if not key or not 0 < request.size <= PAYLOAD_BYTES:
            raise InvalidArgument(f"a function needs an id, and 1 to {PAYLOAD_BYTES:,} bytes")
        if key in kept:
            raise AlreadyExists(f"function_id: {quote(key)} is in use")
        size = request.size + sum(function.size for function in kept.values())
        if size > _GROUP_BYTES or len(kept) >= _GROUP_FUNCTIONS:
            raise Overloaded("the node keeps as many of this group's functions as it may")
        kept[key] = KeptFunction(call, request.size)
        call.on_close(lambda: kept.pop(key))

    def close(self) -> None:
        """Drop them all."""
        for function in list(self._functions.values()):
            function.call.fail(FailedPrecondition("the node no longer holds the group's bundles"))
