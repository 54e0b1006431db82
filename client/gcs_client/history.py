"""What has happened to a group, as data that prints as sentences."""

from dataclasses import dataclass

from gcs_common.model.history import describe_event
from gcs_common.model.requirements import option_name
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.history_pb2 import GroupEvent


@dataclass(frozen=True)
class HistoryEvent:
    """One step in the life of a group; see `gcs.v1.GroupEvent`."""

    time: float
    kind: str
    """The name of a `GroupEvent.Kind`, `CREATED`, or `FORGOTTEN` for events that were dropped."""
    option_index: int | None
    description: str

    def __str__(self) -> str:
        return self.description


def history_of(record: PlacementGroupTableData) -> list[HistoryEvent]:
    """A group's events, oldest first."""
    events = [HistoryEvent(record.create_time, "CREATED", None, "created")]
    if count := record.forgotten_events:
        description = f"{count:,} earlier event{'s are' if count > 1 else ' is'} no longer kept"
        events.append(HistoryEvent(record.history[0].time, "FORGOTTEN", None, description))
    for event in record.history:
        index = event.option_index if event.bundle_count else None
        kind = GroupEvent.Kind.Name(event.kind)
        events.append(HistoryEvent(event.time, kind, index, _describe(event, record)))
    return events


def _describe(event: GroupEvent, record: PlacementGroupTableData) -> str:
    total = len(record.scheduling_strategy[event.option_index].bundles)
    cause = record.removal_cause if event.kind == GroupEvent.REMOVED else event.cause
    return describe_event(event, option_name(record, event.option_index), total, cause)
