"""Trains a small model with `torch.distributed`, and resumes from its checkpoint at any world size.

It is an ordinary torchrun script, and needs PyTorch:

    gcs run --bundle 4xCPU=1 --fallback 2xCPU=1 --max-restarts 3 -- python examples/train.py FOLDER

FOLDER holds the checkpoint, and must be storage that every node sees.
"""

import argparse
import signal
import threading
from pathlib import Path

import torch
from torch import distributed, nn

BATCH = 240
FEATURES = 16
STEPS_PER_CHECKPOINT = 50


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's rows. All ranks together see the same batch, however many they are."""
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
    inputs = inputs[distributed.get_rank() :: distributed.get_world_size()]
    return inputs, (inputs[:, :1] * inputs[:, 1:2]).tanh()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    checkpoint = arguments.folder / "checkpoint.pt"

    notice = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: notice.set())
    distributed.init_process_group("gloo")
    leads, world_size = distributed.get_rank() == 0, distributed.get_world_size()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    done = 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = nn.parallel.DistributedDataParallel(network)
    if leads:
        print(f"starting at step {done} with world size {world_size}")

    for step in range(done + 1, arguments.steps + 1):
        inputs, targets = batch_of(step)
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # The signal reaches ranks at different moments, so they agree on the step to stop at.
        totals = torch.tensor([loss.item() / world_size, notice.is_set()])
        distributed.all_reduce(totals)
        mean_loss, stopping = totals.tolist()
        if leads and (stopping or step % STEPS_PER_CHECKPOINT == 0 or step == arguments.steps):
            draft = checkpoint.with_suffix(".draft")
            torch.save((step, network.state_dict(), optimizer.state_dict()), draft)
            draft.replace(checkpoint)
            print(f"saved step {step}, loss {mean_loss:.5f}")
        if stopping:
            break
    distributed.barrier()  # Gloo can abort at exit if it is still letting go of the last tensor.
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
