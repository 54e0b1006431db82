"""Turns calls, results and exceptions into bytes and back, in submitter and worker alike."""

import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from types import CoroutineType
from typing import IO, Any

from gcs_common.model.errors import SerializationError, TaskError

PAYLOAD_BYTES = 256 << 20
PART_BYTES = 1 << 18
"""Payloads travel in parts of this size, whose many copies then stay in the processor's cache."""

_CONTROL_FLOW = (StopIteration, StopAsyncIteration, CancelledError)


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from another process, which shows where it was raised."""


class Payload:
    """A pickle in parts. Large `bytes` objects are referred to, and not copied."""

    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        self.size = 0

    def write(self, data: bytes | bytearray | pickle.PickleBuffer) -> None:
        """Take the pickler's output. What its owner could still change is copied."""
        frozen = data if isinstance(data, bytes) else bytes(pickle.PickleBuffer(data).raw())
        self.size += len(frozen)
        if len(frozen) <= PART_BYTES:
            self.parts.append(frozen)
        else:
            view = memoryview(frozen)
            self.parts += [view[at : at + PART_BYTES] for at in range(0, len(view), PART_BYTES)]

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)


def dump_call(
    fn: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Payload:
    """Pickle a call."""
    return _dump((fn, args, kwargs), "the function or an argument")


def perform(call: IO[bytes]) -> tuple[bool, Payload]:
    """Make a pickled call. Returns whether it raised, and its pickled result or exception.

    If the call forks, the child does not return, but exits as it would from a script.
    """
    pid = os.getpid()
    try:
        fn, args, kwargs = _load(call, "the function or an argument", "on the node")
        result = fn(*args, **kwargs)
        if isinstance(result, CoroutineType):
            import asyncio  # Slow to import, and most tasks are plain functions.

            result = asyncio.run(result)
        if os.getpid() != pid:
            sys.exit()
        return False, _dump(result, "the result")
    except BaseException as error:
        if os.getpid() != pid:
            raise
        return True, _dump_exception(error)


def load_result(payload: bytes) -> Any:
    """Unpickle what a function returned."""
    return _load(io.BytesIO(payload), "the result", "here")


def load_exception(payload: bytes, origin: str) -> Exception:
    """What a function raised, or a `TaskError` in its place, with the remote traceback as cause."""
    summary, trace, pickled = pickle.loads(payload)
    cause: BaseException = RemoteTraceback(f"in {origin}\n{trace.rstrip()}")
    with suppress(Exception):  # Its class is the user's, and may even refuse a cause.
        error = _load(io.BytesIO(pickled), "the exception", "here")
        error.__cause__, cause = cause, error
    if isinstance(cause, Exception) and not isinstance(cause, (RemoteTraceback, *_CONTROL_FLOW)):
        return cause
    wrapper = TaskError(f"{origin} raised {summary}")
    wrapper.__cause__ = cause
    return wrapper


def _dump_exception(error: BaseException) -> Payload:
    own_frames = error.__traceback__ and error.__traceback__.tb_next
    report = traceback.TracebackException(type(error), error, own_frames)
    summary = "".join(report.format_exception_only()).strip()
    pickled = b""
    with suppress(SerializationError):
        pickled = bytes(_dump(error, "the exception"))
    payload = Payload()
    pickle.dump((summary[:1000], "".join(report.format())[-(1 << 20) :], pickled), payload)
    return payload


def _dump(value: object, what: str) -> Payload:
    import cloudpickle  # Slow to import, and commands do without it.

    payload = Payload()
    try:
        cloudpickle.Pickler(payload).dump(value)
    except Exception as error:
        raise SerializationError(f"{what} cannot be pickled: {error}") from error
    if payload.size > PAYLOAD_BYTES:
        raise SerializationError(
            f"{what} is too large: it pickles to {payload.size:,} bytes, and the limit is "
            f"{PAYLOAD_BYTES:,}. Pass large data through shared storage"
        )
    return payload


def _load(pickled: IO[bytes], what: str, where: str) -> Any:
    try:
        return pickle.load(pickled)
    except (Exception, SystemExit) as error:
        raise SerializationError(f"{what} cannot be unpickled {where}: {error!r}") from error
