"""A `TorchTrainer` that prefers two fast nodes, and otherwise takes one worker on any node.

It needs PyTorch, a daemon, and a Ray cluster with `gcs ray bridge`; docs/guides/ray-train.md has
the commands. It trains on CPUs, so that one machine is enough to try it.
"""

import argparse
import tempfile
import time
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from ray.train.collective import broadcast_from_rank_zero

import gcs_client

STEPS_PER_CHECKPOINT = 500


def train(group, steps):
    """An ordinary Ray Train loop, which also saves when its group has notice."""
    context = ray.train.get_context()
    leads, done = context.get_world_rank() == 0, 0
    network = torch.nn.Linear(16, 1)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done, weights = torch.load(Path(folder, "model.pt"))
        network.load_state_dict(weights)
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    if leads:
        print(f"starting at step {done} with world size {context.get_world_size()}")

    for step in range(done + 1, steps + 1):
        inputs = torch.randn(256, 16, device=ray.train.torch.get_device())
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.01)  # As a real model would take.
        leaving = step % 100 == 0 and broadcast_from_rank_zero(leads and group.has_notice())
        if leaving or step % STEPS_PER_CHECKPOINT == 0 or step == steps:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((step, network.state_dict()), Path(folder, "model.pt"))
                saved = ray.train.Checkpoint.from_directory(folder) if leads else None
                ray.train.report({"step": step, "loss": loss.item()}, saved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", type=Path, help="a folder that every node sees")
    parser.add_argument("--steps", type=int, default=6000)
    arguments = parser.parse_args()

    def make_trainer(scaling_config):
        return ray.train.torch.TorchTrainer(
            lambda: train(group, arguments.steps),
            scaling_config=scaling_config,
            run_config=ray.train.RunConfig(storage_path=arguments.storage.absolute()),
        )

    ray.init("auto")
    with gcs_client.connect() as client:
        group = client.placement_group(
            [{"CPU": 1}] * 2,
            bundle_label_selector={"kind": "fast"},
            fallback_options=[{"bundles": [{"CPU": 1}]}],
            upgrade=True,
        )
        result = gcs_client.ray.fit(group, make_trainer)
    print(f"finished at step {result.metrics['step']}")


if __name__ == "__main__":
    main()
