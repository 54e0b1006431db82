"""A database and a backup of every format version still load."""

import shutil
from contextlib import closing

import pytest

from gcs.server.recovery.restore import restore
from gcs.store import FORMAT_VERSION, SqliteStore
from gcs.store.backup_file import read_backup
from gcs.testing import LocalCluster
from gcs_client import PlacementGroupTableData as Record
from tests.store.make_sample import SAMPLES


@pytest.mark.parametrize("kind", ["sqlite", "backup"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_daemon_serves_the_sample(version, kind, tmp_path):
    sample = SAMPLES / f"{version}.{kind}"
    if kind == "sqlite":
        shutil.copyfile(sample, tmp_path / "gcs.db")
    else:
        with closing(SqliteStore(tmp_path / "gcs.db")) as store:
            restore(read_backup(sample), store)

    # In plaintext, so that the test does not depend on the dates of the sample's authority.
    with LocalCluster(tmp_path, listen="http://127.0.0.1:0", node_timeout=600) as cluster:
        client = cluster.client(namespace="team")
        groups = {group.name: group.table() for group in client.list_placement_groups()}
        live, dead = client.nodes()
        tokens = {token.name for token in client.list_tokens()}

    states = {name: Record.State.Name(group.state) for name, group in groups.items()}
    assert states == {"placed": "CREATED", "waiting": "PENDING", "paused": "PAUSED"}
    placed = groups["placed"]
    assert placed.scheduling_strategy[placed.active_option_index].name == "halves"
    assert placed.policy.priority == 3
    assert [bundle.node_id for bundle in placed.bundles] == [live.node_id] * 2
    assert (sorted(live.gpus_available), live.labels["zone"], dead.alive) == ([0, 1], "a", False)
    assert ("reader" in tokens) == (kind == "sqlite")
