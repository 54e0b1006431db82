"""Writes a group's events as its history, which is a bounded part of its record."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from gcs.core.state import events
from gcs.core.state.records import Record
from gcs.core.state.spec import GroupSpec
from gcs_protos.v1.group_pb2 import Notice
from gcs_protos.v1.history_pb2 import GroupEvent

_HISTORY_BYTES = 4096
_CAUSE_CHARACTERS = 500
_NAMED = 3
_RELEASED_FOR = {
    Notice.UPGRADE: "a better option fits",
    Notice.OVERDUE_REPAIR: "its repair was overdue",
    Notice.PAUSE: "it was paused",
}
_FAULTS = {
    events.Fault.DIED: "died",
    events.Fault.BAD_GPU: "lost",
    events.Fault.REFUSED: "refused",
    events.Fault.TIMED_OUT: "did not confirm in time",
}


def extend(history: bytes, group: GroupSpec, emitted: Iterable[events.Event], now: float) -> bytes:
    """Add events to an encoded history, and drop the oldest that no longer fit."""
    for event in emitted:
        history += _entry(group, event, now)
    if len(history) <= _HISTORY_BYTES:
        return history
    record = Record.FromString(history)
    while record.ByteSize() > _HISTORY_BYTES:
        del record.history[0]
        record.forgotten_events += 1
    return record.SerializeToString()


def step_of(group: GroupSpec, event: events.Event) -> GroupEvent:
    """One of the events that a history keeps, as it is there but for its time."""
    return Record.FromString(_entry(group, event, 0)).history[0]


def _entry(group: GroupSpec, event: events.Event, now: float) -> bytes:
    match event:
        case events.Assigned():
            kind = GroupEvent.PLACED if event.whole else GroupEvent.REPAIRED
            return _encode(
                now, kind, _why_assigned(group, event), event.option_index, event.bundle_count
            )
        case events.Created() | events.Confirmed():
            return b""
        case events.Removed():
            return _encode(now, GroupEvent.REMOVED, "")
        case events.Lost():
            cause = f"{_nodes(event.nodes)} {_FAULTS[event.fault]}"
            mark = "" if event.fault is events.Fault.BAD_GPU else ":"
            cause += event.detail and f"{mark} {event.detail}"
            return _encode(now, GroupEvent.LOST, cause, event.option_index, event.bundle_count)
        case events.Released():
            return _encode(
                now,
                GroupEvent.RELEASED,
                _why_released(group, event),
                event.option_index,
                event.bundle_count,
            )
        case events.Lapsed():
            cause = f"nothing in its way left for {event.seconds:,.0f} s"
            return _encode(now, GroupEvent.RESERVATION_LAPSED, cause)
        case events.Thawed():
            cause = (
                f"{_nodes(event.nodes)} was out of touch, and froze it for {event.seconds:,.1f} s"
            )
            return _encode(now, GroupEvent.THAWED, cause)
        case events.Paused():
            return _encode(now, GroupEvent.PAUSED, event.by and f"by {event.by}")
        case events.Resumed():
            return _encode(now, GroupEvent.RESUMED, event.by and f"by {event.by}")


def _why_assigned(group: GroupSpec, event: events.Assigned) -> str:
    clauses = []
    if event.victims:
        clauses.append(f"evicted {_some([_name(victim, group) for victim in event.victims])}")
    if event.borrowed:
        clauses.append("borrowed capacity that is reserved for a waiting group")
    if event.passed_over:
        reasons = [f"option {index} ({why})" for index, why in enumerate(event.passed_over)]
        clauses.append(f"passed over {_some(reasons)}")
    return "; ".join(clauses)


def _why_released(group: GroupSpec, event: events.Released) -> str:
    if event.reason == Notice.RESTART and event.nodes:
        return f"its job had failed on {_nodes(event.nodes)}"
    if event.reason == Notice.DRAIN and event.nodes:
        by = event.drained_by and f" by {event.drained_by}"
        return f"{_nodes(event.nodes)} {'was' if len(event.nodes) == 1 else 'were'} drained{by}"
    if event.reason == Notice.EVICTION and event.evictor:
        team, evictor = event.evictor.namespace, _name(event.evictor, group)
        if event.claim is events.Claim.GUARANTEE and team != group.namespace:
            return f"evicted by the team {team}, which reclaimed its guarantee"
        lent = ", whose reserved capacity it had borrowed" * (event.claim is events.Claim.LOAN)
        return f"evicted by {evictor}{lent}"
    return _RELEASED_FOR.get(event.reason, "it had to move")


# The groups of one batch share a time, and so most of their events.
@lru_cache(maxsize=64)
def _encode(
    now: float, kind: GroupEvent.Kind.ValueType, cause: str, option_index: int = 0, count: int = 0
) -> bytes:
    if len(cause) > _CAUSE_CHARACTERS:
        cause = f"{cause[:_CAUSE_CHARACTERS]}..."
    record = Record()
    record.history.add(
        kind=kind, option_index=option_index, bundle_count=count, cause=cause, time=now
    )
    return record.SerializeToString()


def _nodes(nodes: Sequence[events.NodeName]) -> str:
    names = [f"{id_[:8]} on {host}" if host else id_[:8] for id_, host in nodes]
    return f"node{'s' * (len(names) > 1)} {_some(names)}"


def _name(other: GroupSpec, reader: GroupSpec) -> str:
    if other.namespace != reader.namespace:
        return "a group of another namespace"
    return other.name or other.id


def _some(items: list[str]) -> str:
    more = len(items) - _NAMED
    return ", ".join(items[:_NAMED]) + (f" and {more:,} more" if more > 0 else "")
