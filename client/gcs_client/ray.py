"""Runs Ray tasks and actors in a group that `gcs ray bridge` has placed on a Ray cluster."""

import logging
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from gcs_client.specs import Amounts
from gcs_client.submission import Needs
from gcs_client.view import GroupView
from gcs_common.errors import GroupMoved
from gcs_common.model.errors import FailedPrecondition
from gcs_common.model.labels import POOL
from gcs_common.model.quantities import CPU, GPU, MEMORY, to_amounts
from gcs_common.transport.trust import BRIDGE_PREFIX

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup as NativeGroup

    from gcs_client.group import PlacementGroup
    from gcs_client.snapshots import Placement

log = logging.getLogger("gcs_client")

T = TypeVar("T")

_NEWS_SECONDS = 1.0


def native_name(group_id: str, epoch: int) -> str:
    """The name of the native group that holds one placement."""
    return f"gcs-{group_id}-{epoch}"


def parse_native_name(name: str) -> tuple[str, int]:
    """The group id and epoch in a `native_name`."""
    group_id, _, epoch = name.removeprefix("gcs-").rpartition("-")
    return group_id, int(epoch)


def native_group(placement: "Placement") -> "NativeGroup":
    """The Ray placement group that holds a placement. Only the first call for it asks Ray."""
    first = placement.bundles[0]
    if not first.agent_id.startswith(BRIDGE_PREFIX):
        raise FailedPrecondition(
            f"the group {placement.placement_group_id} is not on Ray's nodes. To keep it there, "
            f"give each option the selector {{{POOL!r}: 'ray'}}, with the name of the bridge's pool"
        )
    import ray

    if not ray.is_initialized():
        raise FailedPrecondition("call ray.init() first, with the cluster that the bridge has")
    return _find(native_name(placement.placement_group_id, first.epoch), first.agent_id)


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
    bundles = [record["bundles"][index] for index in range(len(record["bundles"]))]
    return NativeGroup(PlacementGroupID.from_hex(record["placement_group_id"]), bundles)


def options(
    group: "PlacementGroup",
    resources: Amounts,
    bundle_index: int | None = None,
    *,
    capture_child_tasks: bool = True,
    placement: "Placement | None" = None,
) -> dict[str, Any]:
    """The keywords for `.options()` that give a task or actor these resources in the group.

    It raises `ValueError` if no option of the group could hold them, and
    `InfeasibleOnActiveOption` if the active one cannot. Without `placement`, it takes the present
    one or waits for the next. It makes no call to the daemon for a group that is placed.
    """
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    needs, all_options = Needs.parse(resources, bundle_index), group._view.requirements.options
    holding = needs.holding_options(all_options)
    placement = placement or group._placement_within(None)
    if placement.option_index not in holding:
        error = needs.infeasible(all_options, placement.option_index)
        log.warning("%s", error)
        raise error
    custom = to_amounts(needs.resources)
    return {
        "num_cpus": custom.pop(CPU, 0),
        "num_gpus": custom.pop(GPU, 0),
        "memory": int(custom.pop(MEMORY, 0)),
        "resources": custom,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(
            native_group(placement),
            -1 if needs.bundle_index is None else needs.bundle_index,
            capture_child_tasks,
        ),
    }


def supervise(
    group: "PlacementGroup", function: Callable[["Placement"], T], *, loss_timeout: float = 30.0
) -> T:
    """Call `function` with the placement, and again with the next whenever it fails for a loss.

    Returns what it returns. Any other failure is raised, and so is `GroupRemoved`. Ray reports a
    dead actor sooner than a dead node, so after a failure of Ray's own this waits up to
    `loss_timeout` seconds to hear of a loss.
    """
    while True:
        placement = group._placement_within(None)
        try:
            return function(placement)
        except Exception as error:
            patience = loss_timeout if _is_rays_failure(error) else _NEWS_SECONDS
            if not _is_lost(group._view, placement, patience):
                raise
            log.warning("%r lost its placement; starting again on the next", group)


def _is_rays_failure(error: BaseException) -> bool:
    from ray.exceptions import RayError, RayTaskError

    while isinstance(error, RayTaskError):
        error = error.cause
    return isinstance(error, RayError | GroupMoved)


def _is_lost(view: GroupView, placement: "Placement", timeout: float) -> bool:
    lost = threading.Event()

    def check(view: GroupView) -> None:
        if view.error is not None or view.record.epoch != placement.epoch:
            lost.set()

    view.subscribe(check)
    try:
        return lost.wait(timeout)
    finally:
        view.unsubscribe(check)
