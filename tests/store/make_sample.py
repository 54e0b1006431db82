"""Writes the present format's samples: `python -m tests.store.make_sample`.

A released format's samples must never change. The keys in them belong to no real cluster.
"""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from gcs.store import FORMAT_VERSION, Table
from gcs.testing import LocalCluster
from gcs_protos.v1.work_pb2 import RunSpec

SAMPLES = Path(__file__).parent / "samples"


def fill(cluster):
    """A record in each table, and a group in each lasting state."""
    cluster.add_node({"CPU": 4, "GPU": 2}, {"zone": "a"}, simulated=True)
    cluster.add_node({"CPU": 1}, simulated=True).kill()
    client = cluster.client(namespace="team")
    client.create_token("reader", "read-only")
    client.set_quota("team", guarantee={"GPU": 1}, limit={"CPU": 4}, max_priority=5)

    def create(name, bundles, **more):
        return client.placement_group(bundles, name=name, lifetime="detached", **more)

    fallback = {"bundles": [{"GPU": 0.5}] * 2, "strategy": "STRICT_PACK", "name": "halves"}
    assert create("placed", [{"GPU": 8}], fallback_options=[fallback], priority=3).wait()
    waiting = create("waiting", [{"CPU": 1}], bundle_label_selector={"zone": "b"})
    client.api.start_run(waiting.id, RunSpec(command=["true"]), remove_group=False).result()
    client.submit("true", after="waiting").cancel()
    create("paused", [{"CPU": 64}]).pause()
    client.remove_placement_group(create("removed", [{"CPU": 1}]))


def main():
    SAMPLES.mkdir(exist_ok=True)
    database, backup = (SAMPLES / f"{FORMAT_VERSION}.{kind}" for kind in ("sqlite", "backup"))
    backup.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with LocalCluster(folder) as cluster:
            fill(cluster)
            command = [sys.executable, "-m", "gcs", "backup", backup]
            subprocess.run(command, env=cluster.env, check=True)
            backup.chmod(0o644)
        with closing(sqlite3.connect(Path(folder) / "gcs.db")) as db:
            for table in Table:
                assert db.execute(f"SELECT * FROM {table}").fetchone(), f"{table} is empty"
        shutil.copyfile(Path(folder) / "gcs.db", database)


if __name__ == "__main__":
    main()
