"""What `sbatch` is given for an allocation that runs one agent on each of its nodes."""

import math
import re
import shlex
from pathlib import Path

from gcs.autoscaler.providers import Launch
from gcs.autoscaler.providers.slurm.options import JobOptions
from gcs_common.model.quantities import CPU, GPU, MEMORY, canonical_name

# Slurm signals only a step's own task, so the agent takes the shell's place. Lightning and JAX
# would mistake the step's ranks for those of the work.
_ON_EACH_NODE = """\
GCS_TOKEN=$(cat "$0") || exit
export GCS_TOKEN GCS_INSTANCE_ID="$SLURM_JOB_NAME.$SLURM_NODEID"
unset SLURM_NTASKS SLURM_NPROCS SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_STEP_NODELIST
exec "$@"
"""
# The agents that are left go on when one ends or its machine fails.
_SRUN = "srun --whole --cpu-bind=none --mpi=none --export=ALL --label --kill-on-bad-exit=0 --wait=0"


def sbatch_flags(launch: Launch, job: JobOptions, name: str, nodes: int, log: Path) -> list[str]:
    """Ask for what the type offers, unless its own options say how. `log` is a folder."""
    amounts = {canonical_name(resource): amount for resource, amount in launch.resources.items()}
    options = dict(job.sbatch)
    if cpus := amounts.get(CPU):
        _unless_given(options, "cpus-per-task", str(math.ceil(cpus)), "cpus-per-gpu")
    if memory := amounts.get(MEMORY):
        _unless_given(options, "mem", f"{math.ceil(memory / 2**20)}M", "mem-per-")
    gres = options.get("gres", "")
    counted = "gpu" in re.split("[,:/]", str(gres)) or any("gpus-per-" in key for key in options)
    if (gpus := amounts.get(GPU)) and isinstance(gres, str) and not counted:
        options["gres"] = f"{gres},gpu:{gpus:.0f}".lstrip(",")
    options |= {
        "job-name": name,
        "nodes": str(nodes),
        "ntasks-per-node": "1",
        "output": f"{str(log).replace('%', '%%')}/%j.log",
        **dict.fromkeys(["no-requeue", "no-kill", "parsable"], True),
    }
    return [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items() if v is not False]


def batch_script(launch: Launch, job: JobOptions, token_file: Path) -> str:
    """Slurm shows a script to its owner and may archive it, so the token stays in its file."""
    notice = shlex.join(["exec", *job.command, "slurm-notice", f"--before={job.drain_before}"])
    arguments = [word for word in launch.arguments("") if word != "--instance-id="]
    agent = [*job.command, *arguments, f"--notice-command={notice}"]
    task = shlex.join(["/bin/sh", "-c", _ON_EACH_NODE, str(token_file), *agent])
    return f"#!/bin/bash\nset -e\n{job.setup}\nexec {_SRUN} --no-kill {task}\n"


def _unless_given(options: dict[str, str | bool], name: str, value: str, rival: str) -> None:
    if not any(option.startswith(rival) for option in options):
        options.setdefault(name, value)
