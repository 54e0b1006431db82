"""On a real Slurm, a job outlives a time limit, and the autoscaler is killed at random moments."""

import argparse
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

from tests.autoscaler.login_node import login_node, node_type, slurm_site
from tests.waiting import eventually

TRAINER = """
import glob, os, pathlib, signal, sys
checkpoint, steps, job = pathlib.Path("checkpoint"), int(sys.argv[1]), os.environ["SLURM_JOB_ID"]
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
pathlib.Path(f"ran-in-{job}").touch()
step = int(checkpoint.read_text()) if checkpoint.exists() else 0
print("from", step, "in", os.environ["SLURM_JOB_PARTITION"], job)
while step < steps or len(glob.glob("ran-in-*")) < 2:
    step += 1
    if signal.sigtimedwait({signal.SIGTERM}, 0.1):
        checkpoint.write_text(str(step))
        print("saved", step)
        sys.exit()
print("finished")
"""
SPEC = {
    "bundles": [{"resources": {"GPU": 1}, "label_selector": {"type": "fast"}}],
    "fallback_options": [
        {"bundles": [{"resources": {"GPU": 1}, "label_selector": {"type": "slow"}}]}
    ],
    "grace_period": 5,
}


def train(login, seconds=0):
    """Start a job that saves on notice, and that needs some seconds and a second allocation."""
    (login.folder / "train.py").write_text(TRAINER)
    (login.folder / "spec.json").write_text(json.dumps(SPEC))
    return login.start("gcs", "run", "-f", "spec.json", "python", "train.py", seconds * 10)


def check_resumed(lines):
    """Each launch began where the last had saved. Returns the allocations of the launches."""
    words = [line.split()[2:] for line in lines]
    starts, ends = words[::2], words[1::2]
    assert [end[0] for end in ends] == ["saved"] * (len(ends) - 1) + ["finished"], lines
    assert [start[1] for start in starts] == ["0", *(end[1] for end in ends[:-1])], lines
    assert {start[3] for start in starts} == {"slow"}
    return [start[4] for start in starts]


def outlive_time_limit(login, seconds=0, minutes=1, **provider):
    """Returns the number of allocations that the job ran in."""
    login.occupy("fast")
    types = node_type("fast") | node_type("slow", sbatch={"time": minutes}, **provider)
    login.autoscaler(types, pending_timeout=1)
    job = train(login, seconds)
    allocations = check_resumed(job.stdout.readlines())
    assert job.wait() == 0 and len(set(allocations)) == len(allocations) > 1
    eventually(lambda: not login.jobs())
    assert "TIMEOUT" not in {job["state"] for job in login.jobs("all")}
    return len(allocations)


def kill_autoscaler(login, kills, seed):
    """Returns the number of allocations, which is exactly that of the gangs."""
    rng, gangs = random.Random(seed), 0
    # A busy controller takes its time, so many kills come while a command is on its way.
    (slow := login.folder / "slow").mkdir()
    for name in ("sbatch", "scancel"):
        script = (
            f'#!/bin/sh\ninput=$(cat)\nsleep "$LAG"\necho "$input" | {shutil.which(name)} "$@"\n'
        )
        (slow / name).write_text(script)
        (slow / name).chmod(0o755)

    def until(condition):
        nonlocal kills
        while not condition():
            env = ["env", f"PATH={slow}:{login.slurm.env['PATH']}", f"LAG={rng.uniform(0, 1.5)}"]
            autoscaler = login.autoscaler(node_type("wide"), env)
            if (kills := kills - 1) < 0:
                eventually(condition)
            time.sleep(rng.uniform(0, 1) ** 2)
            autoscaler.kill()

    def states():
        return {group["state"] for group in json.loads(login.gcs("list", "--json"))}

    while kills > 0:
        sizes = rng.choice([[1], [2], [3], [1, 2], [1, 1, 1]])
        names = [f"gang-{gangs + number}" for number in range(len(sizes))]
        for name, size in zip(names, sizes, strict=True):
            login.gcs(
                "create", f"--name={name}", f"--bundle={size}xGPU=1", "--strategy=STRICT_SPREAD"
            )
        until(lambda: states() == {"CREATED"})
        assert sum(int(job["nodes"]) for job in login.jobs()) == sum(sizes), login.jobs()
        login.gcs("remove", *names)
        until(lambda: not login.jobs())
        gangs += len(sizes)
        assert len(login.jobs("all")) == gangs, login.jobs("all")
    return gangs


def main():
    parser = argparse.ArgumentParser(prog="make slurm-chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seconds", type=int, default=100, help="of work, under a limit of 60")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    given = parser.parse_args()
    print(f"seed {given.seed}")
    with slurm_site() as slurm:
        with tempfile.TemporaryDirectory() as folder, login_node(slurm, Path(folder)) as login:
            count = outlive_time_limit(login, given.seconds)
        print(f"{given.seconds} s of work took {count} allocations, and lost no step")
        with tempfile.TemporaryDirectory() as folder, login_node(slurm, Path(folder)) as login:
            count = kill_autoscaler(login, given.kills, given.seed)
        print(
            f"through {given.kills} kills, {count} gangs had {count} allocations, and none is left"
        )


if __name__ == "__main__":
    main()
