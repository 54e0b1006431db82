"""Sends each node a large function once, however many tasks call it there."""

import secrets
import weakref
from collections.abc import Callable
from enum import Enum, auto
from threading import RLock

from gcs_client.work.uploads import Upload
from gcs_common.model.errors import FailedPrecondition, GcsError, Unauthenticated, Unavailable
from gcs_common.transport.calls import ClientCall
from gcs_common.work import timers
from gcs_common.work.agents import SharedConnection
from gcs_common.work.pickling import PickledFunction
from gcs_protos.v1.task_service_pb2 import KeepFunctionRequest, KeepFunctionResponse

_OF_THE_QUEUE_TOO = (Unavailable, FailedPrecondition, Unauthenticated)


class _State(Enum):
    SENDING = auto()
    KEPT = auto()
    REFUSED = auto()
    """The node has no room for it, or its agent is of a release that keeps none."""


class NodeFunctions:
    """Those that one node has been sent. It keeps each for as long as anything here refers to it.

    Its methods, and `on_change`, are called with the lock held.
    """

    def __init__(self, lock: RLock, on_change: Callable[[], object]) -> None:
        self.sending = False
        self._lock, self._on_change = lock, on_change
        self._streams: dict[object, _FunctionStream] = {}

    def lacks(self, function: PickledFunction) -> bool:
        """Whether the function is to be sent before its tasks."""
        return function.key not in self._streams

    def id_of(self, function: PickledFunction) -> str:
        """What the node calls a function. If this is empty, each task must bring its own copy."""
        stream = self._streams[function.key]
        return stream.function_id if stream.state is _State.KEPT else ""

    def send(self, function: PickledFunction, connection: SharedConnection) -> None:
        """Begin to send a function. No other may be on its way."""
        self.sending = True
        self._streams[function.key] = _FunctionStream(self, function, connection)

    def close(self) -> None:
        """Have the node drop them all."""
        while self._streams:
            self._streams.popitem()[1].cancel()
        self.sending = False

    def _advance(self, stream: "_FunctionStream", state: _State | None) -> None:
        """Without a state, the node does not have the function, and may be sent it again."""
        with self._lock:
            if state is None:
                stream.cancel()
            if self._streams.get(stream.key) is not stream:
                return
            self.sending &= stream.state is not _State.SENDING
            if state is None:
                del self._streams[stream.key]
            else:
                stream.state = state
            self._on_change()


class _FunctionStream(ClientCall[KeepFunctionResponse]):
    def __init__(
        self, owner: NodeFunctions, function: PickledFunction, connection: SharedConnection
    ) -> None:
        self.function_id = secrets.token_hex(8)
        request = KeepFunctionRequest(function_id=self.function_id, size=function.image.size)
        super().__init__(request, KeepFunctionResponse)
        self.key, self.state = function.key, _State.SENDING
        self._watch = weakref.ref(
            function, lambda _: timers.call_later(0, lambda: owner._advance(self, None))
        )
        self._owner, self._connection = owner, connection
        self._call_id = connection.start(self)
        Upload(connection, self.function_id, function.image.parts)

    def cancel(self) -> None:
        self._connection.cancel(self._call_id)

    def received(self, response: KeepFunctionResponse) -> None:
        self._owner._advance(self, _State.KEPT)

    def ended(self, error: GcsError | None) -> None:
        self._owner._advance(self, None if isinstance(error, _OF_THE_QUEUE_TOO) else _State.REFUSED)
