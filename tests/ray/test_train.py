"""Ray Train on a bridged cluster. Its trainer has no framework, so that PyTorch is not needed."""

import json
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from gcs_client import GroupRemoved, InvalidArgument
from gcs_client.ray import fit, options
from tests.ray.bridged import native_groups
from tests.waiting import eventually


def loop(config):
    """Saves each step, and adds a line to a file. It ends when another file says how."""
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    folder, first = Path(config["folder"]), 0
    context = ray.train.get_context()
    if checkpoint := ray.train.get_checkpoint():
        first = int(Path(checkpoint.path, "step").read_text()) + 1
    place = ray.get_runtime_context().get_node_id()
    with (folder / "launches").open("a") as launches:
        print(json.dumps([context.get_world_size(), first, place]), file=launches)
    for step in range(first, 10**6):
        with tempfile.TemporaryDirectory() as draft:
            Path(draft, "step").write_text(str(step))
            saved = ray.train.Checkpoint(draft) if context.get_world_rank() == 0 else None
            ray.train.report({"step": step}, saved)
        if (folder / "fail").exists():
            raise ArithmeticError("the loss is NaN")
        # All must end at the same step, or the others wait for ever in their next report.
        if broadcast_from_rank_zero((folder / "finish").exists()):
            return


@pytest.fixture
def make_trainer(ray, tmp_path):
    from ray.train import FailureConfig, RunConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def make_trainer(scaling, max_failures=-1):
        """It has no name, and would by itself try for ever on the nodes that it was given."""
        config = RunConfig(storage_path=tmp_path, failure_config=FailureConfig(max_failures))
        return DataParallelTrainer(
            loop,
            train_loop_config={"folder": str(tmp_path)},
            scaling_config=scaling,
            run_config=config,
        )

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return make_trainer


def on(size, count):
    return {"bundles": [{"CPU": 1}] * count, "bundle_label_selector": {"size": size}}


def in_background(function, *arguments):
    """Its thread, unlike an executor's, cannot keep a failed test or the interpreter waiting."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


@pytest.mark.timeout(400)
def test_training_outlives_a_loss_and_an_upgrade(site, add, nodes, ray, make_trainer, tmp_path):
    def launches(count):
        def read():
            lines = (tmp_path / "launches").read_text().splitlines()
            return len(lines) == count and [json.loads(line) for line in lines]

        return eventually(lambda: (outcome.done() and outcome.result()) or read(), timeout=120)

    (tmp_path / "launches").touch()
    big, small = add({"size": "big"}, CPU=2), add({"size": "small"}, CPU=2)
    group = site.client.placement_group(
        **on("big", 2), fallback_options=[on("small", 1)], upgrade=True, grace_period=600
    )
    outcome = in_background(fit, group, make_trainer)
    assert launches(2) == [[2, 0, big.node_id]] * 2
    eventually(lambda: len(list(tmp_path.glob("*/checkpoint_*/step"))) > 3)
    nodes.remove_node(big, allow_graceful=False)
    size, resumed, place = launches(3)[2]
    assert (size, place) == (1, small.node_id) and resumed > 0

    # The bridge knows Ray Train's group for the placement's own, also after a restart.
    site.bridge.kill()
    site.start_bridge()
    assert site.client.placement_group(**on("small", 1)).wait(60)
    assert len(native_groups("CREATED")) == 2

    big = add({"size": "big"}, CPU=2)
    size, again, place = launches(5)[4]
    assert (size, place) == (2, big.node_id) and again > resumed
    (tmp_path / "finish").touch()
    assert outcome.result(120).metrics["step"] >= again
    where = ray.remote(lambda: ray.get_runtime_context().get_node_id())
    assert ray.get(where.options(**options(group, {"CPU": 1})).remote()) == big.node_id


def test_a_failure_of_the_training_itself_is_raised(site, ray, make_trainer, tmp_path):
    from ray.train import WorkerGroupError

    (tmp_path / "fail").touch()
    group = site.client.placement_group([{"slot": 2}])
    with pytest.raises(WorkerGroupError, match="the loss is NaN"):
        fit(group, lambda scaling: make_trainer(scaling, max_failures=0))
    assert len((tmp_path / "launches").read_text().splitlines()) == 1


def test_what_cannot_be_trained_is_refused(site, make_trainer):
    uneven = [{"bundles": [{"CPU": 1}, {"CPU": 2}]}]
    with pytest.raises(InvalidArgument, match="option 1 has bundles of different sizes"):
        fit(site.client.placement_group([{"CPU": 1}], fallback_options=uneven), make_trainer)
    group = site.client.placement_group([{"slot": 1}])
    with pytest.raises(InvalidArgument, match="the scaling_config it was given"):
        fit(group, lambda _: make_trainer(None))
    site.client.remove_placement_group(group)
    with pytest.raises(GroupRemoved):
        fit(group, make_trainer)
