"""Turns the arguments of `events` into a request."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from gcs_client.quotas import Moment, unix_time
from gcs_common.model.arguments import count, sequence, text
from gcs_common.model.errors import InvalidArgument, quote
from gcs_protos.v1.event_pb2 import ClusterEvent
from gcs_protos.v1.event_service_pb2 import ListEventsRequest

_KINDS = {name.lower().replace("_", "-"): kind for name, kind in ClusterEvent.Kind.items() if kind}


class EventFilters(TypedDict, total=False):
    """The keywords of `events`. One that is None or empty lets every event pass."""

    since: Moment
    """A datetime, a date or Unix seconds."""
    until: Moment
    """The same. Events of this very moment are left out."""
    kind: str | Sequence[str] | None
    """Any of these kinds, such as `evicted` or `job-failed`."""
    namespace: str | None
    """Only this team."""
    group: str | None
    """A group or job: its name, the start of names as in `sweep_*`, or the start of its id."""
    node: str | None
    """A node, named in the same ways."""
    person: str | None
    """The name of the token that asked for the change, or that owns the group or job."""


def events_request(filters: Mapping[str, Any], limit: int | None) -> ListEventsRequest:
    """Check the types of some `EventFilters`. The daemon checks their values."""
    fields: dict[str, Any] = {}
    for name, value in filters.items():
        if name not in EventFilters.__annotations__:
            known = ", ".join(EventFilters.__annotations__)
            raise InvalidArgument(f"{name}: is not a filter of events; use {known}")
        if name in ("since", "until"):
            fields[name] = unix_time(value, name)
        elif name == "kind" and value:
            kinds = value.split(",") if isinstance(value, str) else sequence(value, name)
            fields["kinds"] = map(_kind, kinds)
        elif name != "kind" and value is not None:
            fields[name] = text(value, name)
    return ListEventsRequest(**fields, page_size=0 if limit is None else count(limit, "limit"))


def _kind(name: str) -> ClusterEvent.Kind.ValueType:
    if (kind := _KINDS.get(text(name, "kind").strip().lower().replace("_", "-"))) is None:
        raise InvalidArgument(f"kind: is {quote(name)}, must be one of {', '.join(_KINDS)}")
    return kind
