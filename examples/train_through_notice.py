"""Runs the training guide's recipes on two local nodes, drains those, and finishes on a fallback.

The nodes only claim to have GPUs. Each script is sent from a folder that is deleted before any node
can start it. `make frameworks` installs what this needs, and runs it.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gcs_client
from gcs.testing import LocalCluster

HERE = Path(__file__).parent
RECIPES = {
    "trainer": "--per gpu -- python with_trainer.py",
    "lightning": "--per gpu --notice-signal SIGUSR1 -- python with_lightning.py",
    "torchrun": "-- torchrun train.py",
    "uv": "--per gpu -- uv run --locked train.py",
}
PROJECT = """\
[project]
name = "train"
version = "0"
requires-python = "=={}.{}.*"
dependencies = ["numpy", "torch==2.13.0"]
""".format(*sys.version_info)


def train(recipe: str) -> None:
    with LocalCluster() as cluster, tempfile.TemporaryDirectory() as scratch:
        code = shutil.copytree(HERE / "frameworks", Path(scratch, "code"))
        shutil.copy(HERE / "train.py", code)
        if recipe == "uv":
            (code / "pyproject.toml").write_text(PROJECT)
            subprocess.run(["uv", "lock"], cwd=code, check=True)
        command = ["gcs", "run", "-d", "-f", "train.yaml", *RECIPES[recipe].split()]
        command.append(f"{scratch}/checkpoints")
        subprocess.run(command, cwd=code, env=os.environ | cluster.env, check=True)
        shutil.rmtree(code)
        preferred, _ = (
            cluster.add_nodes(2, {"GPU": 2, "CPU": 2}, {"ray.io/accelerator-type": model})
            for model in ("H100", "A100")
        )
        client = cluster.client()
        for page in client.api.read_run_log("train", follow=True):
            for entry in page.entries:
                said = entry.remark or entry.output.lines.decode(errors="replace").rstrip()
                print(said, flush=True)
                while "saved step" in said and preferred:
                    client.drain_node(preferred.pop().id)
        check(recipe, client.get_job("train"))


def check(recipe: str, job: gcs_client.Job) -> None:
    assert job.result() == 0, job.record.reason
    *_, notified = (a for a in job.record.attempts if a.option_index == 0 and a.start_time)
    last = job.record.attempts[-1]
    assert (notified.outcome, last.option_index, job.record.restarts) == (last.GAVE_WAY, 1, 0)
    saved = re.findall(r"saved step (\d+)", job.logs(attempt=notified.number))[-1]
    assert f"starting at step {saved} with world size 4" in job.logs(attempt=last.number)
    print(f"*** {recipe}: saved step {saved} on notice, and went on from there on the fallback.\n")


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in sys.argv[1:] or RECIPES:
        train(name)
