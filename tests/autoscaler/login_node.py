"""A daemon, an autoscaler and a user's commands, beside a real Slurm."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.slurm import run_slurm

NODES = dict.fromkeys("abc", "CPUs=4 Gres=gpu:2")
SETTINGS = [
    # Trials count the jobs that have ended. Slurm takes 0 for 2 s, whatever its manual says.
    "MinJobAge=86400",
    "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0",
    "PreemptType=preempt/partition_prio",
    "PreemptMode=CANCEL",
    "PartitionName=fast Nodes=a",
    "PartitionName=slow Nodes=b,c Default=YES GraceTime=300",
    "PartitionName=wide Nodes=ALL",
    "PartitionName=urgent Nodes=ALL PriorityTier=9",
]


def slurm_site():
    return run_slurm(NODES, SETTINGS)


def node_type(partition, most=4, **provider):
    provider["sbatch"] = {"partition": partition, **provider.get("sbatch", {})}
    offered = {"resources": {"CPU": 2, "GPU": 1}, "labels": {"type": partition}}
    return {partition: {**offered, "max": most, "provider": provider}}


class LoginNode:
    def __init__(self, slurm, folder, stack):
        self.slurm, self.folder, self._stack = slurm, folder, stack
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GCS_")}
        self.env = inherited | {"GCS_DATA_DIR": str(folder / "data"), "HOME": str(folder)}
        self.log = stack.enter_context((folder / "log").open("a"))
        self._earlier = set()
        self._earlier = {job["id"] for job in self.jobs("all")}

    def start(self, *words):
        """Start a command, which is killed at the end."""
        how = {"env": self.env, "cwd": self.folder, "stderr": self.log, "text": True}
        process = subprocess.Popen(self.slurm.command(*words), stdout=subprocess.PIPE, **how)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def gcs(self, *arguments):
        return self.slurm.run("gcs", *arguments, env=self.env, cwd=self.folder)

    def autoscaler(self, node_types, before=(), **provider):
        """Start one, behind the words `before`, and return its process once it is ready."""
        provider = {"type": "slurm", "poll_interval": 0, **provider}
        config = {"provider": provider, "node_types": node_types, "idle_timeout": 0}
        (self.folder / "slurm.json").write_text(json.dumps(config))
        process = self.start(*before, "gcs", "autoscaler", "--config=slurm.json")
        assert "is ready" in process.stdout.readline(), (self.folder / "log").read_text()
        return process

    def occupy(self, partition, *flags):
        """Have someone else's job take a whole node."""
        flags = [f"--partition={partition}", "--exclusive", "--output=/dev/null", *flags]
        self.slurm.run("sbatch", *flags, "--wrap=sleep 3600")

    def jobs(self, states="pending,running,completing"):
        """The autoscaler's jobs, oldest first."""
        keys = {"id": "%i", "name": "%j", "partition": "%P", "nodes": "%D", "state": "%T"}
        flags = [
            "--noheader",
            f"--states={states}",
            "--sort=i",
            f"--format={' '.join(keys.values())}",
        ]
        lines = self.slurm.run("squeue", *flags).splitlines()
        jobs = (dict(zip(keys, line.split(), strict=True)) for line in lines)
        return [j for j in jobs if j["name"].startswith("gcs-") and j["id"] not in self._earlier]


@contextmanager
def login_node(slurm, folder):
    """Run a daemon for the length of a block. All jobs are cancelled at its end."""
    with ExitStack() as stack:
        stack.callback(slurm.run, "scancel", f"--user={os.getuid()}")
        login = LoginNode(slurm, folder, stack)
        daemon = login.start("gcs", "server", "--listen=0.0.0.0:7420", "--no-local")
        assert "is ready" in daemon.stdout.readline()
        yield login
