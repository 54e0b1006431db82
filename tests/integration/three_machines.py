"""Runs in a network namespace of its own, and joins a node and a client from two more."""

import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.integration.lan import Lan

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


def main(folder, lan):
    start, stack = lan.start, lan.stack
    node_machine, client_machine = lan.machine(2), lan.machine(3)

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


if __name__ == "__main__":
    with ExitStack() as cleanup:
        main(Path(sys.argv[1]), Lan(cleanup))
