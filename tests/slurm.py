"""A real slurmctld, and a slurmd for each node, in a network namespace of their own.

This Slurm has no authentication, so nothing outside the namespace may reach it. Whatever its jobs
talk to must run in there too: start it with `Slurm.command`.
"""

import getpass
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.programs import from_debian
from tests.waiting import eventually

SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
"""
_FIRST_PORT = 17001
_PACKAGES = ["slurmctld", "slurmd", "slurm-client", "iproute2"]


class Slurm:
    def __init__(self, folder, pid):
        self.folder = folder
        """Holds `slurm.conf` and the logs."""
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
        """The variables that Slurm's commands need. `gcs` and `python` are on this PATH too."""
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        self._enter = ["nsenter", f"--target={pid}", "--net", *user]

    def command(self, *words):
        """The words that run a command in the namespace, with `env`, as the same process."""
        variables = [f"{name}={value}" for name, value in self.env.items()]
        return [*self._enter, "env", *variables, *map(str, words)]

    def run(self, *words, **keywords):
        """Run a command in the namespace, and return its output."""
        keywords.setdefault("timeout", 120)
        return subprocess.check_output(self.command(*words), text=True, **keywords)


@contextmanager
def run_slurm(nodes=None, settings=()):
    """Run one for the length of a block. Its jobs end with it.

    `nodes` maps each name to its words in slurm.conf, such as `CPUs=4 Gres=gpu:2`. `settings` are
    further lines of that file. Unless they define a partition, all nodes are in `main`.
    """
    nodes = nodes or {"n1": "CPUs=4"}
    # conda-forge's build cannot load its own plugins.
    slurmctld, slurmd = (from_debian([name], _PACKAGES) for name in ("slurmctld", "slurmd"))
    # Not under pytest's folder: the paths of Slurm's sockets must stay short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as scratch:
        folder = Path(scratch)
        folder.chmod(0o755)
        _configure(folder, nodes, settings)
        daemons = [[slurmctld, "-D"], *([slurmd, "-D", "-N", name] for name in nodes)]
        script = [
            "ip link set lo up",
            # Slurm resolves no address on a machine whose only one is 127.0.0.1.
            "ip addr add 127.0.0.2/8 dev lo",
            *(f"{shlex.join(daemon)} >/dev/null 2>&1 &" for daemon in daemons),
            # The shell is process 1. When its input closes, every process in the namespace ends.
            "echo; cat",
        ]
        user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        isolated = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with subprocess.Popen(
            [*isolated, "sh", "-ec", "\n".join(script)],
            env={"PATH": f"{os.environ['PATH']}:/usr/sbin", "SLURM_CONF": folder / "slurm.conf"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as holder:
            assert holder.stdout.readline(), "the namespace could not be made"
            slurm = Slurm(folder, holder.pid)
            idle = ["sinfo", "--noheader", "--Node", "--responding", "--states=idle", "--format=%N"]
            eventually(lambda: set(slurm.run(*idle).split()) == set(nodes))
            yield slurm


def _configure(folder, nodes, settings):
    host = socket.gethostname().partition(".")[0]
    lines = [SETTINGS.format(host=host, user=getpass.getuser(), folder=folder), *settings]
    devices = []
    for port, (name, words) in enumerate(nodes.items(), _FIRST_PORT):
        lines.append(f"NodeName={name} NodeAddr=127.0.0.1 Port={port} RealMemory=65536 {words}")
        (folder / f"spool-{name}").mkdir()
        # Slurm numbers only the GPUs that have a device file.
        if count := int(words.partition("Gres=gpu:")[2].partition(" ")[0] or 0):
            for index in range(count):
                (folder / f"{name}-gpu{index}").symlink_to("/dev/null")
                devices.append(f"NodeName={name} Name=gpu File={folder}/{name}-gpu{index}\n")
    if not any(line.startswith("PartitionName=") for line in settings):
        lines.append("PartitionName=main Nodes=ALL Default=YES")
    (folder / "state").mkdir()
    (folder / "slurm.conf").write_text("\n".join([*lines, ""]))
    (folder / "gres.conf").write_text("".join(devices))
