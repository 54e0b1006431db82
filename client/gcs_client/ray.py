"""Runs Ray tasks, actors and trainers in a group that `gcs ray bridge` has placed on Ray."""

import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar

from gcs_client.group import PlacementGroup
from gcs_client.native import forget_native_groups
from gcs_client.ray_train import Training
from gcs_client.snapshots import Placement
from gcs_client.submission import Needs
from gcs_common.model.arguments import Amounts
from gcs_common.model.errors import GroupMoved
from gcs_common.model.quantities import CPU, GPU, MEMORY, to_amounts
from gcs_common.work.view import GroupView

log = logging.getLogger("gcs_client")

T = TypeVar("T")

_NEWS_SECONDS = 1.0
_RETURN_SECONDS = 5.0


def options(
    group: PlacementGroup,
    resources: Amounts,
    bundle_index: int | None = None,
    *,
    capture_child_tasks: bool = True,
    placement: Placement | None = None,
) -> dict[str, Any]:
    """The keywords for `.options()` that give a task or actor these resources in the group.

    It raises `ValueError` if no option of the group could hold them, and
    `InfeasibleOnActiveOption` if the active one cannot. Without `placement`, it takes the present
    one or waits for the next. It makes no call to the daemon for a group that is placed.
    """
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    needs, all_options = Needs.parse(resources, bundle_index), group._view.requirements.options
    fitting = needs.fitting_options(all_options)
    placement = placement or group._placement_within(None)
    if placement.option_index not in fitting:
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
            placement.ray(),
            -1 if needs.bundle_index is None else needs.bundle_index,
            capture_child_tasks,
        ),
    }


def supervise(
    group: PlacementGroup, function: Callable[[Placement], T], *, loss_timeout: float = 30.0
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


def fit(
    group: PlacementGroup, make_trainer: Callable[[Any], Any], *, loss_timeout: float = 30.0
) -> Any:
    """Run a Ray Train trainer on the group's nodes, and return its `ray.train.Result`.

    `make_trainer` gets a `ScalingConfig` with one worker for each bundle of the active option, and
    returns a trainer that uses it. It is called again for each new placement, and that trainer
    resumes from the last checkpoint. Under notice, training stops at its next checkpoint. A failure
    of the training itself is raised, as `trainer.fit()` would, and so is `GroupRemoved`.
    """
    with closing(Training(group._view, make_trainer, loss_timeout)) as training:
        while (result := supervise(group, training.run_on, loss_timeout=loss_timeout)) is None:
            pass
    # Ray Train has removed its own group, and the bridge is about to hold the bundles again.
    forget_native_groups()
    deadline = time.monotonic() + _RETURN_SECONDS
    while (placement := group.placement()) and time.monotonic() < deadline:
        with suppress(GroupMoved):
            placement.ray()
            break
        time.sleep(0.05)
    return result


def _is_rays_failure(error: BaseException) -> bool:
    from ray.exceptions import RayError, RayTaskError

    while isinstance(error, RayTaskError):
        error = error.cause
    return isinstance(error, RayError | GroupMoved)


def _is_lost(view: GroupView, placement: Placement, timeout: float) -> bool:
    return view.wait_for(lambda: view.error or view.record.epoch != placement.epoch, timeout)
