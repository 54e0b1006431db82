"""Ray's implicit resources, and the names by which a client finds what a bridge has made."""

from collections.abc import Mapping

NODE_PREFIX, MODEL_PREFIX = "node:", "accelerator_type:"
IMPLICIT = (NODE_PREFIX, MODEL_PREFIX)
"""How the resources begin that say what a node is. Bundles ask for 0.001 of one to land there."""
HEAD_RESOURCE = f"{NODE_PREFIX}__internal_head__"

BRIDGE_PREFIX = "ray-bridge."
"""How the id of a bridge's agent begins. That id is the Ray namespace of its native groups."""


_HOLDS, _FOR_BRIDGE = "gcs-placement/holds", "gcs-placement/for-bridge"


def native_name(group_id: str, epoch: int) -> str:
    """The name of the native group that holds one placement."""
    return f"gcs-{group_id}-{epoch}"


def parse_native_name(name: str) -> tuple[str, int]:
    """The group id and epoch in a `native_name`."""
    group_id, _, epoch = name.removeprefix("gcs-").rpartition("-")
    return group_id, int(epoch)


def substitute_selector(name: str, agent_id: str) -> dict[str, str]:
    """Terms that ask a bridge to give up the native group `name` for the one that has them.

    They are the only words that a library passes on to a group of its own making. No node has these
    labels, so every node matches.
    """
    return {_HOLDS: f"!{name}", _FOR_BRIDGE: f"!{agent_id}"}


def substituted_name(selector: Mapping[str, str], agent_id: str) -> str:
    """The name in a `substitute_selector` for this bridge, or else nothing."""
    name = selector.get(_HOLDS, "").removeprefix("!")
    ours = selector.get(_FOR_BRIDGE) == f"!{agent_id}" and name.rpartition("-")[2].isdecimal()
    return name if ours else ""
