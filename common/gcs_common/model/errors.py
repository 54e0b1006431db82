"""The errors that cross the wire, each tied to its gRPC status code."""

from typing import ClassVar


class GcsError(Exception):
    """The base of every error that this project raises."""

    code: ClassVar[int] = 13  # INTERNAL
    retryable: bool = False
    """Whether the same call may succeed if it is made again."""


class InvalidArgument(GcsError, ValueError):
    """A request breaks a rule. The message names the place and the cause."""

    code = 3


class NotFound(GcsError, ValueError):
    """No group or node has that name or id."""

    code = 5


class AlreadyExists(GcsError, ValueError):
    """A live group of the namespace has that name."""

    code = 6


class PermissionDenied(GcsError):
    """The token is good, but does not allow this call."""

    code = 7


class Overloaded(GcsError):
    """The server has reached one of its bounds."""

    code = 8
    retryable = True


class FailedPrecondition(GcsError):
    """The call does not apply to things as they are."""

    code = 9


class Expired(GcsError):
    """A listing or watch cannot go on from where it was, and must start again."""

    code = 10
    retryable = True


class Unimplemented(GcsError):
    """The server has no such method."""

    code = 12


class Unavailable(GcsError):
    """The server cannot be reached, or cannot serve now."""

    code = 14
    retryable = True


CANNOT_SERVE = "the daemon cannot serve"
"""How the message of an `Unavailable` opens when the fault is the daemon's own, or its store's."""


class Unauthenticated(GcsError):
    """The token is missing or wrong, or the server could not prove itself."""

    code = 16


_BY_CODE = {kind.code: kind for kind in GcsError.__subclasses__()}


def from_status(code: int, details: str) -> GcsError:
    """Rebuild the error that a server reported."""
    return _BY_CODE.get(code, GcsError)(details)


def quote(text: object) -> str:
    """Show a user's value in a message: escaped, and short enough for a gRPC trailer."""
    shown = repr(text).replace("\n", " ")
    return shown if len(shown) <= 80 else f"{shown[:77]}..."


def cause_of(error: InvalidArgument) -> str:
    """An error's message without its place, for a caller that can name a better one."""
    return str(error).partition(": ")[2]
