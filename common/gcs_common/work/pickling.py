"""Turns calls, results and exceptions into bytes and back, in submitter and worker alike."""

import mmap
import os
import pickle
import struct
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import IO, Any

from gcs_common.model.errors import SerializationError, TaskError

PAYLOAD_BYTES = 256 << 20
PART_BYTES = 1 << 18
"""Payloads travel in parts of this size, whose many copies then stay in the processor's cache."""

_CALL = "the function or an argument"
_COUNT = struct.Struct("<Q")
_ALIGNMENT = 64
_LARGE_BUFFER_BYTES = 1 << 16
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


class PickledFunction:
    """A function for many calls, with its large buffers, such as arrays, apart from its pickle.

    Its `image` has the number of these sections, their sizes, and then each one, aligned.
    """

    def __init__(self, fn: Callable[..., object]) -> None:
        self.key = object()
        """Stands for it in tables that must not keep it alive."""
        self._buffers: list[Payload] = []
        self._pickle = _dump(fn, _CALL, self._is_in_band)
        sections = [self._pickle, *self._buffers]
        self.image = image = Payload()
        image.write(b"".join(map(_COUNT.pack, [len(sections), *(s.size for s in sections)])))
        for section in sections:
            if padding := -image.size % _ALIGNMENT:
                image.write(bytes(padding))
            image.parts += section.parts
            image.size += section.size
        _check_size(image, _CALL)

    def whole_call(self, arguments: Payload) -> Payload:
        """As `dump_call`, for a node that does not keep the image."""
        buffers = [bytearray().join(buffer.parts) for buffer in self._buffers]
        payload = Payload()
        pickle.dump(
            (_Nested(self._pickle, buffers), _Nested(arguments, []), {}), payload, protocol=5
        )
        return payload

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BUFFER_BYTES:
            return True
        self._buffers.append(Payload())
        self._buffers[-1].write(buffer)
        return False


class _Nested:
    """Is unpickled as the value that another pickle has."""

    def __init__(self, pickled: Payload, buffers: list[bytearray]) -> None:
        self._recipe = (partial(pickle.loads, buffers=buffers), (bytes(pickled),))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def dump_arguments(args: tuple[Any, ...]) -> Payload:
    """Pickle the arguments for a `PickledFunction`."""
    return _dump(args, _CALL)


def load_function(path: str) -> Any:
    """Make a fresh copy of a `PickledFunction` from a file with its image.

    Arrays use the file's pages in place, and what one task writes there, no other sees. The pickle
    is read and not mapped, or its pages would count towards the bundle's memory beside its objects.
    """
    with open(path, "rb") as file:  # noqa: PTH123
        (count,) = _COUNT.unpack(file.read(_COUNT.size))
        sizes = file.read(count * _COUNT.size)
        sections, end = [], file.tell()
        for (size,) in _COUNT.iter_unpack(sizes):
            start = end + -end % _ALIGNMENT
            sections.append(slice(start, end := start + size))
        image = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        file.seek(sections[0].start)
        return pickle.load(file, buffers=[image[section] for section in sections[1:]])


def dump_call(
    fn: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Payload:
    """Pickle a call."""
    return _dump((fn, args, kwargs), _CALL)


def perform(call: IO[bytes], function: Callable[[], Any] | None = None) -> tuple[bool, Payload]:
    """Make a pickled call. Returns whether it raised, and its pickled result or exception.

    If `function` is given to unpickle the function, the call has only the arguments.
    If the call forks, the child does not return, but exits as it would from a script.
    """
    pid = os.getpid()
    try:
        fn, args, kwargs = _load(partial(_read_call, call, function), _CALL, "on the node")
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
    return _load(partial(pickle.loads, payload), "the result", "here")


def load_exception(payload: bytes, origin: str) -> Exception:
    """What a function raised, or a `TaskError` in its place, with the remote traceback as cause."""
    summary, trace, pickled = pickle.loads(payload)
    cause: BaseException = RemoteTraceback(f"in {origin}\n{trace.rstrip()}")
    with suppress(Exception):  # Its class is the user's, and may even refuse a cause.
        error = _load(partial(pickle.loads, pickled), "the exception", "here")
        error.__cause__, cause = cause, error
    if isinstance(cause, Exception) and not isinstance(cause, (RemoteTraceback, *_CONTROL_FLOW)):
        return cause
    wrapper = TaskError(f"{origin} raised {summary}")
    wrapper.__cause__ = cause
    return wrapper


def _read_call(call: IO[bytes], function: Callable[[], Any] | None) -> Any:
    return pickle.load(call) if function is None else (function(), pickle.load(call), {})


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


def _dump(
    value: object, what: str, is_in_band: Callable[[pickle.PickleBuffer], bool] | None = None
) -> Payload:
    import cloudpickle  # Slow to import, and commands do without it.

    payload = Payload()
    try:
        cloudpickle.Pickler(payload, buffer_callback=is_in_band).dump(value)
    except Exception as error:
        raise SerializationError(f"{what} cannot be pickled: {error}") from error
    _check_size(payload, what)
    return payload


def _check_size(payload: Payload, what: str) -> None:
    if payload.size > PAYLOAD_BYTES:
        raise SerializationError(
            f"{what} is too large: it pickles to {payload.size:,} bytes, and the limit is "
            f"{PAYLOAD_BYTES:,}. Pass large data through shared storage"
        )


def _load(load: Callable[[], Any], what: str, where: str) -> Any:
    try:
        return load()
    except (Exception, SystemExit) as error:
        raise SerializationError(f"{what} cannot be unpickled {where}: {error!r}") from error
