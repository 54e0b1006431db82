"""Machines on one network, which are network namespaces that nothing else can reach."""

import os
import signal
import subprocess
import sys
from pathlib import Path

# When the first process of a PID namespace ends, so do all the others.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def run_isolated(module, *arguments):
    """Run a neighbour of this module on a machine of its own, and return what it prints."""
    command = [*ISOLATED, sys.executable, "-m", f"tests.integration.{module}", *arguments]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2], env=env)


class Lan:
    """Makes the isolated machine that it runs on 10.9.0.1, and the switch for the others."""

    def __init__(self, stack):
        self.stack = stack
        for words in ("link add lan type bridge", "addr add 10.9.0.1/24 dev lan"):
            ip(words)
        ip("link set lan up"), ip("link set lo up")

    def start(self, command, **keywords):
        process = self.stack.enter_context(subprocess.Popen(command, text=True, **keywords))
        self.stack.callback(process.send_signal, signal.SIGINT)
        return process

    def machine(self, number):
        """The words that run a shell command on a new machine."""
        hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self.start(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.readline()
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net", "sh", "-ec"]
        ip(f"link add port{number} type veth peer name lan netns {holder.pid}")
        ip(f"link set port{number} master lan up")
        setup = f"ip addr add 10.9.0.{number}/24 dev lan; ip link set lan up; ip link set lo up"
        subprocess.check_call([*inside, setup])
        return inside

    def unplug(self, number):
        """Have the switch drop all to and from a machine, whose own link stays up."""
        ip(f"link set port{number} nomaster")

    def plug_in(self, number):
        ip(f"link set port{number} master lan")


def ip(words):
    subprocess.check_call(["ip", *words.split()])
