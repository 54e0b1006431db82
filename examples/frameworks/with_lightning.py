"""Trains a small model with Lightning, and saves when it gets notice as SIGUSR1.

Its argument is a folder for checkpoints, on storage that every node sees.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 2000


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def on_train_start(self):
        self.print(f"starting at step {self.global_step} with world size {self.trainer.world_size}")


class SaveOnNotice(lightning.Callback):
    """The signal reaches ranks at different moments, so they agree on the step to stop at."""

    def __init__(self, checkpoint):
        self.checkpoint, self.notice = checkpoint, threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: self.notice.set())

    def on_train_batch_end(self, trainer, module, *_):
        stopping = trainer.strategy.reduce_boolean_decision(self.notice.is_set(), all=False)
        if stopping or trainer.global_step % 250 == 0:
            trainer.save_checkpoint(self.checkpoint)
            module.print(f"saved step {trainer.global_step}")
        trainer.should_stop |= stopping


def main():
    checkpoint = Path(sys.argv[1], "last.ckpt")
    inputs = torch.randn(4096, 16, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, (inputs[:, :1] * inputs[:, 1:2]).tanh())
    trainer = lightning.Trainer(
        # These follow the option that the group has, which may differ at each start.
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        strategy="ddp",
        max_steps=STEPS,
        callbacks=[SaveOnNotice(checkpoint)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    resumed = checkpoint if checkpoint.exists() else None
    trainer.fit(Regression(), DataLoader(data, batch_size=32), ckpt_path=resumed)


if __name__ == "__main__":
    main()
