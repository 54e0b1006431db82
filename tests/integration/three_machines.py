"""Runs in a network namespace of its own, and joins a node and a client from two more."""

import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

CLIENT = """
import gcs_client, psutil
def own_address(_):
    return psutil.net_if_addrs()["lan"][0].address
with gcs_client.connect() as client:
    group = client.placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD")
    for index in range(2):
        with group.executor(bundle_index=index) as pool:
            print(pool.submit(own_address, None).result(60))
"""


def main(folder, stack):
    def start(command, **keywords):
        process = stack.enter_context(subprocess.Popen(command, text=True, **keywords))
        stack.callback(process.send_signal, signal.SIGINT)
        return process

    def machine(number):
        """The words that run a shell command on a new machine of the same network."""
        hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = start(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.readline()
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net", "sh", "-ec"]
        ip(f"link add port{number} type veth peer name lan netns {holder.pid}")
        ip(f"link set port{number} master lan up")
        setup = f"ip addr add 10.9.0.{number}/24 dev lan; ip link set lan up; ip link set lo up"
        subprocess.check_call([*inside, setup])
        return inside

    for words in ("link add lan type bridge", "addr add 10.9.0.1/24 dev lan"):
        ip(words)
    ip("link set lan up"), ip("link set lo up")
    node_machine, client_machine = machine(2), machine(3)

    terminal, screen = pty.openpty()
    up = ["gcs", "up", "--listen=0.0.0.0:7420", f"--data-dir={folder}/data", "--no-local"]
    log = stack.enter_context((folder / "daemon.log").open("w"))
    for_users = "--label=gcs-placement/admins-only=false"  # Both nodes see the daemon's files.
    start([*up, "--no-detect", "--cpus=1", for_users], stdout=screen, stderr=log)
    os.close(screen)
    printed = ""
    while not re.search(r"node \w+ is ready", printed):
        printed += os.read(terminal, 4096).decode()
    node_line, client_line = (line for line in printed.splitlines() if "GCS_TOKEN" in line)

    node = f"exec env {node_line} --no-detect --cpus=1 {for_users}"
    assert "is ready" in start([*node_machine, node], stdout=subprocess.PIPE).stdout.readline()
    python = shlex.join([sys.executable, "-c", CLIENT])
    subprocess.check_call([*client_machine, f"{client_line}; {python}"], cwd=folder)


def ip(words):
    subprocess.check_call(["ip", *words.split()])


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with ExitStack() as cleanup:
        main(Path(sys.argv[1]), cleanup)
