"""Puts a step in the life of a group into words, for its history and for the cluster's log."""

from gcs_protos.v1.history_pb2 import GroupEvent


def describe_event(event: GroupEvent, option: str, bundles_in_option: int, cause: str) -> str:
    """What happened and why. `option` is the event's, as in `option 1 (small)`."""
    what = option
    if event.bundle_count < bundles_in_option:
        what = f"{event.bundle_count:,} of the {bundles_in_option:,} bundles of {option}"
    action = {
        GroupEvent.PLACED: f"took {what}",
        GroupEvent.REPAIRED: f"replaced {what}",
        GroupEvent.LOST: f"lost {what}",
        GroupEvent.RELEASED: f"gave up {what}",
        GroupEvent.PAUSED: "asked to pause",
        GroupEvent.RESUMED: "resumed",
        GroupEvent.REMOVED: "removed",
        GroupEvent.RESERVATION_LAPSED: "its reservation lapsed",
        GroupEvent.THAWED: "its work was frozen and thawed",
    }.get(event.kind, "changed")
    return f"{action}{' ' if cause.startswith('by ') else ': '}{cause}" if cause else action
