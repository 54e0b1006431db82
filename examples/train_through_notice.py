"""Trains with real frameworks on two local nodes, drains those, and finishes on a fallback.

Each script is sent from a folder that is deleted before any node can start it. This needs torch,
transformers, accelerate and lightning; `make frameworks` installs them and runs it.
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import gcs_client
from gcs.testing import LocalCluster

HERE = Path(__file__).parent
RECIPES = {
    "trainer": ("python frameworks/with_trainer.py {}", "SIGTERM"),
    "lightning": ("python frameworks/with_lightning.py {}", "SIGUSR1"),
    "torchrun": ("torchrun --nproc-per-node 2 train.py {} --steps 1500", "SIGTERM"),
}


def train(command: str, notice_signal: str) -> None:
    with LocalCluster() as cluster, tempfile.TemporaryDirectory() as scratch:
        client, code = cluster.client(), shutil.copytree(HERE, Path(scratch, "code"))
        job = client.submit(
            command.format(Path(scratch, "checkpoints")),
            [{"CPU": 1}] * 2,
            "STRICT_SPREAD",
            bundle_label_selector={"kind": "fast"},
            fallback_options=[{"name": "slow", "bundle_label_selector": {"kind": "slow"}}],
            workdir=code,
            notice_signal=notice_signal,
            grace_period=120,
        )
        shutil.rmtree(code)
        fast = cluster.add_nodes(2, {"CPU": 1}, {"kind": "fast"})
        cluster.add_nodes(2, {"CPU": 1}, {"kind": "slow"})
        for page in client.api.read_run_log(job.id, follow=True):
            for entry in page.entries:
                said = entry.remark or entry.output.lines.decode(errors="replace").rstrip()
                print(said, flush=True)
                while "saved step" in said and fast:
                    client.drain_node(fast.pop().id)
        check(job)


def check(job: gcs_client.Job) -> None:
    assert job.result() == 0, job.record.reason
    first, *_, last = job.record.attempts
    assert (first.outcome, first.option_index, last.option_index) == (first.GAVE_WAY, 0, 1)
    saved = re.findall(r"saved step (\d+)", job.logs(attempt=first.number))[-1]
    resumed = re.findall(r"starting at step (\d+)", job.logs(attempt=last.number))[0]
    assert saved == resumed, f"it saved step {saved}, and resumed from step {resumed}"
    print(f"*** It saved step {saved} on notice, and went on from there on the fallback.\n")


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in sys.argv[1:] or RECIPES:
        train(*RECIPES[name])
