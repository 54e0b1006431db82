"""Runs in a network namespace of its own, and unplugs a daemon and three nodes from its switch."""

import os
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

import gcs_client
from gcs_common.transport.local import Credentials
from tests.integration.checkpoints import Checkpoint
from tests.integration.lan import Lan
from tests.integration.marks import is_running
from tests.waiting import eventually

TIMEOUT, DAEMON, NODES = 5, 2, (3, 4, 5)
ADDRESS, CPU = f"10.9.0.{DAEMON}:7420", [{"CPU": 1}]


def main(folder, lan):
    def start(number, command):
        log = lan.stack.enter_context((folder / f"{number}.log").open("w"))
        words = [*lan.machine(number), f"exec gcs {command}"]
        return lan.start(words, stdout=subprocess.PIPE, stderr=log).stdout

    def logged(text, numbers=NODES):
        return sum((folder / f"{number}.log").read_text().count(text) for number in numbers)

    flags = f"--listen={ADDRESS} --data-dir={folder}/data --node-timeout={TIMEOUT}"
    start(DAEMON, f"server {flags} --no-local --no-dashboard").readline()
    os.environ.update(GCS_ADDRESS=ADDRESS, GCS_TOKEN=Credentials.read(folder / "data").token)
    for output in [start(n, f"node --no-detect --cpus=3 --name=n{n}") for n in NODES]:
        assert "is ready" in output.readline()

    # A job, a gang that its client drives, and a task, all on the first node.
    client = gcs_client.connect()
    others = [node.node_id for node in client.nodes() if node.name != f"n{NODES[0]}"]
    for node_id in others:
        client.cordon_node(node_id)
    checkpoints = of_job, of_gang, of_task = [Checkpoint(folder / name) for name in "abc"]
    job = client.submit(of_job.command, CPU, max_restarts=1)
    gang = client.placement_group(CPU)
    threading.Thread(target=lambda: gang.run(of_gang.command, max_restarts=1), daemon=True).start()
    client.placement_group(CPU).executor(max_retries=1).submit(subprocess.call, of_task.command)
    first = [eventually(checkpoint.writers) for checkpoint in checkpoints]
    for node_id in others:
        client.uncordon_node(node_id)

    def work_for(seconds):
        end = time.monotonic() + seconds
        eventually(lambda: all(checkpoint.written_at() > end for checkpoint in checkpoints))

    work_for(TIMEOUT / 2)
    lan.unplug(DAEMON)
    eventually(lambda: logged("waiting for peers", [DAEMON]) >= len(NODES))
    work_for(TIMEOUT / 2)
    lan.plug_in(DAEMON)
    eventually(lambda: logged("attached to the daemon again") >= len(NODES))
    assert not logged("frozen")
    print("the daemon's absence froze nothing")

    # The daemon gives nobody up, since it cannot tell this from the last.
    for number in NODES:
        lan.unplug(number)
    eventually(lambda: logged("work is frozen") >= len(NODES))
    eventually(lambda: all(checkpoint.is_frozen() for checkpoint in checkpoints))
    for number in NODES:
        lan.plug_in(number)
    work_for(TIMEOUT / 2)
    eventually(lambda: logged("thawed") >= len(NODES))
    history = client.get_placement_group(job.id).history
    eventually(lambda: "THAWED" in [event.kind for event in history()])
    assert [checkpoint.writers() for checkpoint in checkpoints] == first
    print("frozen work went on")

    lan.unplug(NODES[0])
    eventually(lambda: all(len(checkpoint.writers()) > 1 for checkpoint in checkpoints))
    lan.plug_in(NODES[0])
    eventually(lambda: not any(is_running(pid) for (pid,) in first))
    assert [len(checkpoint.writers()) for checkpoint in checkpoints] == [2, 2, 2]
    eventually(lambda: sum(node.alive for node in client.nodes()) == len(NODES))
    print("replaced work never wrote again")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Lan(ExitStack()))
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)  # The work is endless, and the namespace takes every process with it.
