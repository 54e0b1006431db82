"""Cuts lists of encoded records into responses of bounded size."""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from google.protobuf.message import Message

from gcs.server.engine import clock
from gcs.server.engine.loop import Observer
from gcs_common.model import limits
from gcs_common.model.errors import Expired, InvalidArgument, Overloaded, quote
from gcs_protos.v1.records_pb2 import EncodedRecords

_OPEN_LISTINGS = 1024
_OPEN_RECORDS = 2_000_000
_LISTING_SECONDS = 60.0
_CROWDED_SECONDS = 5.0
_FRAMING_BYTES = 5


def respond(records: Sequence[bytes], rest: Message) -> bytes:
    """Encode a response whose field 1 holds these records, without decoding them.

    On the wire a message in field 1 is the same as bytes in field 1, and joined messages merge.
    """
    return EncodedRecords(records=records).SerializeToString() + rest.SerializeToString()


def chunks(records: Sequence[bytes]) -> Iterator[tuple[Sequence[bytes], bool]]:
    """At least one run of records, each within a page, with whether it is the last."""
    start = 0
    while (end := _page_end(records, start, len(records))) < len(records):
        yield records[start:end], False
        start = end
    yield records[start:], True


class PageRequest(Protocol):
    """What every request for a listing has."""

    page_size: int
    page_token: str


class _Listing(NamedTuple):
    scope: object
    records: Sequence[bytes]
    revision: int
    last_used: float


class Listings(Observer):
    """Keeps the records of listings that are under way, so that their pages share a revision."""

    def __init__(self) -> None:
        self._open: OrderedDict[str, _Listing] = OrderedDict()

    def page(
        self,
        request: PageRequest,
        response_type: Callable[..., Any],
        scope: object,
        snapshot: Callable[[], Sequence[bytes]],
        revision: int,
    ) -> bytes:
        """The response to a request for the first page, or for a later one of the same `scope`."""
        if request.page_token:
            key, start = _parse_token(request.page_token)
            listing = self._open.get(key)
            if listing is None or listing.scope != (response_type, scope):
                raise Expired("page_token: this listing has expired; list again from the start")
        else:
            if any(other.scope == (response_type, scope) for other in self._open.values()):
                # This one is likely to need room too, and a refusal must not cost a snapshot.
                self._make_room()
            key, start = secrets.token_hex(8), 0
            listing = _Listing((response_type, scope), snapshot(), revision, 0)
        records = listing.records
        end = _page_end(records, start, request.page_size or len(records))
        token = f"{key}-{end}" if end < len(records) else ""
        if self._open.pop(key, None) is None and token:
            self._make_room()
        if token:
            self._open[key] = listing._replace(last_used=clock.now())
        rest = response_type(next_page_token=token, revision=listing.revision)
        return respond(records[start:end], rest)

    def tick(self, now: float) -> None:
        """Drop the listings that were left unfinished."""
        self._drop_unused_since(now - _LISTING_SECONDS)

    def _make_room(self) -> None:
        """A newcomer waits for those under way: if each displaced another, none would finish."""
        if self._is_full():
            self._drop_unused_since(clock.now() - _CROWDED_SECONDS)
        if self._is_full():
            raise Overloaded(f"{len(self._open):,} listings are under way")

    def _is_full(self) -> bool:
        held = sum(len(listing.records) for listing in self._open.values())
        return held >= _OPEN_RECORDS or len(self._open) >= _OPEN_LISTINGS

    def _drop_unused_since(self, time: float) -> None:
        while self._open and next(iter(self._open.values())).last_used < time:
            self._open.popitem(last=False)


def _parse_token(token: str) -> tuple[str, int]:
    key, _, start = token.partition("-")
    if not (start.isdecimal() and len(start) < 12):
        raise InvalidArgument(f"page_token: {quote(token)} did not come from this listing")
    return key, int(start)


def _page_end(records: Sequence[bytes], start: int, most: int) -> int:
    stop, size = min(len(records), start + most), 0
    for end in range(start, stop):
        size += len(records[end]) + _FRAMING_BYTES
        if size > limits.PAGE_BYTES and end > start:
            return end
    return stop
