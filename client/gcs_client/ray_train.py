"""Runs a Ray Train trainer on one placement, in a process that can be ended from outside.

Ray Train makes a placement group of its own. Its selectors pin each worker to the node of a bundle,
and tell the bridge to let that group hold the placement.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

from gcs_client.native import check_on_ray
from gcs_client.snapshots import Placement, SnapshotView
from gcs_common.model.errors import InvalidArgument
from gcs_common.model.labels import NODE_ID
from gcs_common.model.quantities import GPU
from gcs_common.model.ray_names import native_name, substitute_selector

log = logging.getLogger("gcs_client")

_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 10.0
"""A controller that is waiting for its nodes hears nothing, and has to be killed."""


class Training:
    """One run of Ray Train, through any number of placements. Close it to end its workers."""

    def __init__(
        self, view: SnapshotView, make_trainer: Callable[[Any], Any], loss_timeout: float
    ) -> None:
        for index, option in enumerate(view.options):
            if any(bundle.resources != option.bundles[0].resources for bundle in option.bundles):
                raise InvalidArgument(
                    f"option {index} has bundles of different sizes, but each becomes a worker, "
                    "and Ray Train's workers are all alike"
                )
        self._view, self._make_trainer, self._loss_timeout = view, make_trainer, loss_timeout
        self._name = ""
        self._runner: Any = None

    def run_on(self, placement: Placement) -> Any:
        """The trainer's result, or None if it was stopped because the placement ends."""
        scaling = scaling_config(placement)
        runner = self._runner = self._runner or _start_runner()
        trainer = self._make_trainer(scaling)
        if _selectors(trainer) != scaling.label_selector:
            raise InvalidArgument(
                "make_trainer must return a trainer that has the scaling_config it was given"
            )
        # Ray Train resumes a run by its name, which by default is the time of day.
        self._name = self._name or trainer.run_config.name
        result, error = self._await(runner.fit.remote(trainer, self._name), placement)
        if error is not None:
            self._raise(error, placement)
        if result is None:
            log.warning("the placement is ending; training goes on from its last checkpoint")
            while not self._view.wait_for(
                lambda: self._is_over(placement) or not self._notice(), 60
            ):
                pass
        return result

    def close(self) -> None:
        """End the runner. It owns the controller, and that the workers, so they end too."""
        import ray

        if self._runner is not None:
            ray.kill(self._runner)
            self._runner = None

    def _await(self, outcome: Any, placement: Placement) -> tuple[Any, Exception | None]:
        """Wait for the runner, and keep it told whether to stop. After a loss, not for long."""
        import ray

        told, deadline = None, math.inf
        while time.monotonic() < deadline:
            over = self._is_over(placement)
            if told != (stopping := over or self._notice()):
                ray.get(self._runner.set_stopping.remote(told := stopping))
            if over:
                deadline = min(deadline, time.monotonic() + _SHUTDOWN_SECONDS)
            if ray.wait([outcome], timeout=_POLL_SECONDS)[0]:
                result, error = ray.get(outcome)
                return result, error
        self.close()
        return None, None

    def _raise(self, error: Exception, placement: Placement) -> NoReturn:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # A dead node shows first as an ordinary error in its peers, so ask each node.
        probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
        answers = [
            probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(id_, False)).remote()
            for id_ in {bundle.node_id for bundle in placement.bundles}
        ]
        try:
            ray.get(answers, timeout=self._loss_timeout)
        except ray.exceptions.RayError as silence:
            raise silence from error
        raise error

    def _is_over(self, placement: Placement) -> bool:
        return self._view.error is not None or self._view.record.epoch != placement.epoch

    def _notice(self) -> bool:
        return self._view.record.HasField("notice")


def scaling_config(placement: Placement) -> Any:
    """One worker for each bundle, on that bundle's node."""
    from ray.train import ScalingConfig

    first = placement.bundles[0]
    check_on_ray(placement.placement_group_id, first.agent_id)
    mark = substitute_selector(
        native_name(placement.placement_group_id, first.epoch), first.agent_id
    )
    return ScalingConfig(
        num_workers=len(placement.bundles),
        resources_per_worker=dict(first.resources),
        use_gpu=GPU in first.resources,
        label_selector=[{NODE_ID: bundle.node_id, **mark} for bundle in placement.bundles],
    )


def _selectors(trainer: Any) -> object:
    return getattr(getattr(trainer, "scaling_config", None), "label_selector", None)


def _start_runner() -> Any:
    """An actor on this node. Its classes are local, so that they travel whole."""
    import ray

    class Runner:
        stopping = stopped = False

        def fit(self, trainer: Any, name: str) -> tuple[Any, Exception | None]:
            from ray.train import ControllerError, TrainingFailedError, UserCallback

            runner = ray.get_runtime_context().current_actor

            class Stopper(UserCallback):  # type: ignore[misc]
                """An error in a callback makes the controller shut down in good order."""

                def after_report(self, run_context: Any, metrics: Any, checkpoint: Any) -> None:
                    if checkpoint is not None:
                        self.after_exception(run_context, {})

                def after_exception(self, run_context: Any, worker_exceptions: Any) -> None:
                    if ray.get(runner.may_stop.remote()):
                        raise ControllerError(InterruptedError("stopping to move to other nodes"))

            self.stopped = False
            trainer.run_config.name = name
            trainer.run_config.callbacks.append(Stopper())
            try:
                return trainer.fit(), None
            except TrainingFailedError as error:
                return None, None if self.stopped else error

        def set_stopping(self, stopping: bool) -> None:
            self.stopping = stopping

        def may_stop(self) -> bool:
            self.stopped |= self.stopping
            return self.stopped

    here = {NODE_ID: ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, max_concurrency=2, label_selector=here)(Runner).remote()
