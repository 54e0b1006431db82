"""The names by which a client finds what a bridge has made on a Ray cluster."""

BRIDGE_PREFIX = "ray-bridge."
"""How the id of a bridge's agent begins. That id is the Ray namespace of its native groups."""


def native_name(group_id: str, epoch: int) -> str:
    """The name of the native group that holds one placement."""
    return f"gcs-{group_id}-{epoch}"


def parse_native_name(name: str) -> tuple[str, int]:
    """The group id and epoch in a `native_name`."""
    group_id, _, epoch = name.removeprefix("gcs-").rpartition("-")
    return group_id, int(epoch)
