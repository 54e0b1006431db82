"""Finds the Ray placement group that holds a placement."""

from functools import lru_cache
from typing import TYPE_CHECKING

from gcs_common.model.errors import FailedPrecondition, GroupMoved
from gcs_common.model.labels import POOL
from gcs_common.model.quantities import CPU, to_units
from gcs_common.model.ray_names import BRIDGE_PREFIX, native_name

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup as NativeGroup


class _Rounded(float):
    """A bundle's amount. Ray would refuse a task of 1/6 in 0.1666, before rounding it to that."""

    def __lt__(self, asked: float) -> bool:
        return float(self) < asked and to_units(CPU, self) < to_units(CPU, min(asked, self + 1))

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


def native_group(group_id: str, epoch: int, agent_id: str) -> "NativeGroup":
    """The one that this agent made for an epoch of a group. Only the first call for it asks Ray."""
    check_on_ray(group_id, agent_id)
    return _find(native_name(group_id, epoch), agent_id)


def forget_native_groups() -> None:
    """Have the next call ask Ray again, since the bridge may have made a group anew."""
    _find.cache_clear()


def check_on_ray(group_id: str, agent_id: str) -> None:
    """Raise unless the agent is a bridge, and this process has joined Ray."""
    if not agent_id.startswith(BRIDGE_PREFIX):
        raise FailedPrecondition(
            f"the group {group_id} is not on Ray's nodes. To keep it there, "
            f"give each option the selector {{{POOL!r}: 'ray'}}, with the name of the bridge's pool"
        )
    import ray

    if not ray.is_initialized():
        raise FailedPrecondition("call ray.init() first, with the cluster that the bridge has")


@lru_cache(maxsize=1024)
def _find(name: str, namespace: str) -> "NativeGroup":
    from ray import PlacementGroupID
    from ray._private.state import state
    from ray.util.placement_group import PlacementGroup as NativeGroup

    # The public lookup is confined to the caller's own namespace.
    record = state.get_placement_group_by_name(name, namespace)
    if record is None:
        raise GroupMoved(
            f"Ray has no group {name}: the placement is over, or this process has joined another "
            "Ray cluster than the bridge"
        )
    held = (record["bundles"][index] for index in range(len(record["bundles"])))
    bundles = [{key: _Rounded(amount) for key, amount in bundle.items()} for bundle in held]
    return NativeGroup(PlacementGroupID.from_hex(record["placement_group_id"]), bundles)
