"""How long each `gcs` command takes, from start to exit, on a small cluster and on a large one."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Form, Row, seconds
from gcs.testing import LocalCluster

_TARGET_MS = 300
_NODE = {"CPU": 64, "GPU": 8, "memory": 512 << 30}
_SPEC = """
name: from-file
bundles: [{resources: {GPU: 16}}]
fallback_options: [{bundles: [{resources: {GPU: 1, memory: 16Gi}, count: 2}]}]
"""
# In an order that leaves the cluster as it was.
_COMMANDS = (
    "--help",
    "plan -f SPEC",
    "create -f SPEC",
    "create --name from-flags -b CPU=1",
    "wait from-file",
    "status",
    "list",
    "list --json",
    "nodes",
    "demand",
    "describe from-file",
    "explain from-file",
    "history from-file",
    "pause from-file",
    "resume from-file",
    "remove from-file from-flags",
    "drain NODE",
    "undrain NODE",
)


def measure(form: Form) -> Iterator[Row]:
    yield from _measure(form.rounds, nodes=3, target=_TARGET_MS)
    if form is not Form.TINY:
        yield from _measure(form.pick(1, 1, 5), nodes=form.pick(0, 1000, 10_000), target=None)


def _measure(rounds: int, nodes: int, target: float | None) -> Iterator[Row]:
    """Each node holds a group, and a tenth as many wait."""
    with LocalCluster() as cluster:
        node = cluster.add_nodes(nodes, _NODE, {"zone": "a"}, simulated=True)[0]
        client = cluster.client()
        for group in client.placement_groups([{"bundles": [{"GPU": 6}]}] * nodes):
            group.wait()
        client.placement_groups([{"bundles": [{"GPU": 16}]}] * (nodes // 10 + 1))
        spec = cluster.log_dir / "spec.yaml"
        spec.write_text(_SPEC)
        words = {"SPEC": str(spec), "NODE": node.id}
        run = partial(
            subprocess.run, env=os.environ | cluster.env, stdout=subprocess.DEVNULL, check=True
        )
        times = defaultdict(list)
        for _ in range(rounds):
            for command in _COMMANDS:
                arguments = [words.get(word, word) for word in command.split()]
                taken = seconds(partial(run, [sys.executable, "-m", "gcs", *arguments]))
                times[command].append(taken * 1000)
    for command in _COMMANDS:
        yield Row(f"`gcs {command}`, {nodes:,} nodes", "ms", times[command], target=target)
