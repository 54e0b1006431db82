"""Takes a call from its token and encoded request to its handler."""

import re
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any, Generic, NamedTuple, TypeVar

from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from gcs.rpc.call import Call
from gcs.rpc.outbox import MemoryBudget, Outbox
from gcs_common.model import limits
from gcs_common.model.errors import (
    GcsError,
    InvalidArgument,
    Unauthenticated,
    Unavailable,
    Unimplemented,
    quote,
)

P = TypeVar("P")


class Method(NamedTuple):
    """An RPC, and the name of its handler."""

    service: ServiceDescriptor
    handler: str
    request_type: type[Message]
    streams: bool
    lists: list[str]
    """The request's repeated fields."""


class Router(Generic[P]):
    """Routes the methods of some services to the objects that serve them for now.

    The handler of `GetThing` is `get_thing(call, request)`. It must not block. It may raise a
    `GcsError`, and otherwise answers through `call`. `authenticate` turns a token's secret into a
    principal, and `authorize` vets a principal for a method's path; both raise to refuse.
    """

    def __init__(
        self,
        services: Iterable[ServiceDescriptor],
        authenticate: Callable[[str], P],
        authorize: Callable[[P, str], None] = lambda principal, path: None,
        request_limit: int = limits.REQUEST_BYTES,
        backlog_limit: int = 256 << 20,
    ) -> None:
        self.methods = {
            f"/{service.full_name}/{method.name}": Method(
                service,
                re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower(),
                message_factory.GetMessageClass(method.input_type),
                method.server_streaming,
                [field.name for field in method.input_type.fields if field.is_repeated],
            )
            for service in services
            for method in service.methods
        }
        self.request_limit = request_limit
        self.on_call: Callable[[str, Call[P]], None] | None = None
        """Is told of each call of a known method, as it starts."""
        self._authenticate = authenticate
        self._authorize = authorize
        self._budget = MemoryBudget(backlog_limit)
        self._handlers: dict[str, Callable[[Call[P], Any], None]] = {}
        self._outage: Unavailable | None = Unavailable("the server is starting")
        """Callers get copies, since an error's traceback grows each time that it is raised."""

    def serve(self, servicers: Mapping[ServiceDescriptor, object]) -> None:
        """Start to pass calls to these objects."""
        self._handlers = {
            path: getattr(servicers[method.service], method.handler)
            for path, method in self.methods.items()
        }
        self._outage = None

    def suspend(self, cause: Unavailable) -> None:
        """End all streams, and answer with this error until `serve` is called."""
        self._outage = cause
        self._handlers = {}
        for outbox in self._budget.outboxes:
            outbox.end(copy(cause))

    def dismiss(self, unwelcome: Callable[[P], bool], error: GcsError) -> None:
        """End the streams of some callers."""
        for outbox in [each for each in self._budget.outboxes if unwelcome(each.principal)]:
            outbox.close(error)

    def authenticate(self, metadata: Iterable[tuple[str, str | bytes]]) -> P:
        """Find who is calling."""
        for key, value in metadata:
            if key == "authorization" and isinstance(value, str):
                scheme, _, token = value.partition(" ")
                if scheme.lower() == "bearer":
                    return self._recognise(token.strip().partition(".")[0])
        raise Unauthenticated("the call carries no 'authorization: Bearer <token>' header")

    def connect(self, principal: P) -> Outbox:
        """Admit a gRPC stream, whose outbox must be closed when it ends."""
        if self._outage is not None:
            raise copy(self._outage)
        return Outbox(self._budget, principal)

    def dispatch(self, outbox: Outbox, call: Call[P], path: str, payload: bytes) -> None:
        """Start a call that came on the stream of this outbox."""
        try:
            if self._outage is not None:
                raise copy(self._outage)
            if (method := self.methods.get(path)) is None:
                raise Unimplemented(f"there is no method {quote(path)}")
            if self.on_call is not None:
                self.on_call(path, call)
            self._authorize(call.principal, path)
            limits.check_count(len(payload), self.request_limit, "bytes", "request")
            outbox.admit(call, len(payload))
            self._handlers[path](call, _decode(method, payload))
        except Exception as error:
            call.fail_from(error, method=path)

    def _recognise(self, secret: str) -> P:
        try:
            return self._authenticate(secret)
        except Unauthenticated:
            if self._outage is None:
                raise
            # Its list of tokens may be out of date, and the cause is not for a stranger to read.
            raise Unavailable("the server is not serving now") from None


def _decode(method: Method, payload: bytes) -> Message:
    try:
        request = method.request_type.FromString(payload)
    except DecodeError:
        raise InvalidArgument(f"request: is not a valid {method.request_type.__name__}") from None
    except MemoryError:
        raise InvalidArgument("request: has too many parts to decode") from None
    for name in method.lists:
        limits.check_count(len(getattr(request, name)), limits.LIST_ENTRIES, "entries", name)
    return request
