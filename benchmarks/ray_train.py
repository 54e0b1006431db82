"""Times a `TorchTrainer`'s recovery from the loss of its nodes. It needs PyTorch.

Through the bridge, three workers lose their two nodes, and two go on as the fallback. Plain Ray
Train cannot change its shape, so it has two workers throughout. Both resume on one spare node.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Row
from benchmarks.ray_cluster import add_ray_node, ray_cluster
from gcs.testing import LocalCluster
from gcs.testing.process import Process

_TIMEOUT = 600
_STEADY_SECONDS = 20


def loop(config: dict[str, str]) -> None:
    """Trains until it is lost. After that, it notes the time of its first step, and ends."""
    import ray.train.torch
    import torch

    folder, context = Path(config["folder"]), ray.train.get_context()
    network, checkpoint = torch.nn.Linear(16, 1), ray.train.get_checkpoint()
    if checkpoint:
        network.load_state_dict(torch.load(Path(checkpoint.path, "model.pt")))
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        optimizer.zero_grad()
        model(torch.randn(64, 16)).square().mean().backward()
        optimizer.step()
        metrics = {"time": time.time(), "workers": context.get_world_size()}
        with tempfile.TemporaryDirectory() as draft:
            torch.save(network.state_dict(), Path(draft, "model.pt"))
            saved = ray.train.Checkpoint(draft) if context.get_world_rank() == 0 else None
            ray.train.report(metrics, saved)
        if checkpoint:
            return
        (folder / "training").touch()


def recovery(with_fallback: bool) -> float:
    """The seconds from killing the nodes to the first step after the checkpoint."""
    with ExitStack() as stack:
        nodes = stack.enter_context(ray_cluster([{}]))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sizes = [2, 1] if with_fallback else [1, 1]
        doomed = [add_ray_node(nodes, {"CPU": size}, {"kind": "fast"}) for size in sizes]
        fit = _through_bridge(nodes, folder, stack) if with_fallback else _plain(folder)
        outcome = ThreadPoolExecutor(1).submit(fit)
        deadline = time.monotonic() + _TIMEOUT
        while not ((folder / "training").exists() or outcome.done()):
            assert time.monotonic() < deadline, "training did not start"
            time.sleep(0.1)
        add_ray_node(nodes, {"CPU": 2})
        time.sleep(_STEADY_SECONDS)
        lost = time.time()
        for node in doomed:
            nodes.remove_node(node, allow_graceful=False)
        metrics = outcome.result(_TIMEOUT).metrics
        assert metrics["workers"] == 2
        return float(metrics["time"] - lost)


def _trainer(folder: Path, max_failures: int, scaling: Any) -> Any:
    from ray.train import FailureConfig, RunConfig
    from ray.train.torch import TorchTrainer

    config = RunConfig(storage_path=str(folder), failure_config=FailureConfig(max_failures))
    given = {"folder": str(folder)}
    return TorchTrainer(loop, train_loop_config=given, scaling_config=scaling, run_config=config)


def _plain(folder: Path) -> Callable[[], Any]:
    from ray.train import ScalingConfig

    return _trainer(folder, -1, ScalingConfig(num_workers=2)).fit


def _through_bridge(nodes: Any, folder: Path, stack: ExitStack) -> Callable[[], Any]:
    from gcs_client.ray import fit

    cluster = stack.enter_context(LocalCluster())
    arguments = ["ray", "bridge", f"--ray-address={nodes.address}"]
    bridge = Process(arguments, cluster.log_dir / "bridge.log", cluster.env)
    stack.callback(bridge.stop)
    bridge.ready()
    fallback = {"bundles": [{"CPU": 1}] * 2, "bundle_label_selector": {"kind": "!fast"}}
    group = cluster.client().placement_group(
        [{"CPU": 1}] * 3,
        bundle_label_selector={"kind": "fast"},
        fallback_options=[fallback],
    )
    return partial(fit, group, partial(_trainer, folder, 0))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ray_train", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [(recovery(True), recovery(False)) for _ in range(parser.parse_args().rounds)]
    ours, plain = zip(*rounds, strict=True)
    print(f"| {' | '.join(Row('Nodes killed to the next step', 's', ours, plain).cells())} |")


if __name__ == "__main__":
    main()
