"""Trains a small language model with Hugging Face's Trainer, and saves when it gets notice.

Its argument is a folder for checkpoints, on storage that every node sees.
"""

import signal
import sys
import threading
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

STEPS = 300


class SaveOnNotice(TrainerCallback):
    """The signal reaches ranks at different moments, so they agree on the step to stop at."""

    def __init__(self):
        self.notice = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self.notice.set())

    def on_step_end(self, args, state, control, **_):
        votes = torch.tensor(int(self.notice.is_set()), device=args.device)
        if args.world_size > 1:
            torch.distributed.all_reduce(votes)
        if votes:
            control.should_save = control.should_training_stop = True


class Progress(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"starting at step {state.global_step} with world size {args.world_size}")

    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"saved step {state.global_step}")


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    text = Path(__file__).read_bytes()
    windows = [torch.tensor(list(text[start : start + 64])) for start in range(len(text) - 64)]
    config = GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=50,
        logging_steps=50,
        learning_rate=3e-3,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": window, "labels": window} for window in windows],
        callbacks=[SaveOnNotice(), Progress()],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


if __name__ == "__main__":
    main()
