"""A database and a backup of every format version still load."""

import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest

from gcs.server.recovery.restore import restore
from gcs.store import FORMAT_VERSION, SqliteStore, Standby, Table, migrations, open_store
from gcs.store.backup_file import read_backup
from gcs.testing import LocalCluster
from gcs_client import PlacementGroupTableData as Record
from tests.postgres import query
from tests.store.leading import lead
from tests.store.make_sample import SAMPLES

VERSION_1_SCHEMA = """
    CREATE TABLE gcs_term AS SELECT 1::bigint AS term, 1 AS format_version;
    CREATE TABLE gcs_records (
        kind text COLLATE "C", key bigint, record bytea NOT NULL, PRIMARY KEY (kind, key)
    )
"""


@pytest.fixture
def lay_out(request, tmp_path):
    """Puts a sample where a daemon on `tmp_path` finds it, and returns the store's location."""

    def lay_out(version, kind):
        if kind == "backup":
            with closing(SqliteStore(tmp_path / "gcs.db")) as store:
                restore(read_backup(SAMPLES / f"{version}.backup"), store)
        elif kind == "sqlite":
            shutil.copyfile(SAMPLES / f"{version}.sqlite", tmp_path / "gcs.db")
        else:
            url = request.getfixturevalue("database")
            shutil.copyfile(SAMPLES / "1.sqlite", tmp_path / "source")
            with closing(sqlite3.connect(tmp_path / "source")) as db, psycopg.connect(url) as to:
                to.execute(VERSION_1_SCHEMA)
                for (table,) in db.execute("SELECT name FROM sqlite_master WHERE name != 'term'"):
                    for row in db.execute(f"SELECT * FROM {table}"):
                        to.execute("INSERT INTO gcs_records VALUES (%s, %s, %s)", (table, *row))
            return url
        return tmp_path / "gcs.db"

    return lay_out


def open_and_read(location, table):
    with closing(open_store(location, 60)) as store:
        lead(store)
        return dict(store.read(table))


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "backup"])
def test_a_step_is_applied_exactly_once(kind, lay_out, monkeypatch):
    def step(tables):
        outcomes = tables[Table.OUTCOMES]
        outcomes[0] = outcomes.get(0, b"") + b"migrated"
        tables[Table.NODES].clear()

    monkeypatch.setitem(migrations.STEPS, 2, [*migrations.STEPS[2], step])
    location = lay_out(1, kind)
    assert open_and_read(location, Table.NODES) == {}
    assert open_and_read(location, Table.OUTCOMES)[0] == b"migrated"


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_migration_that_fails_half_way_changes_nothing(kind, lay_out, monkeypatch):
    def step(tables):
        tables[Table.NODES].clear()
        tables[Table.OUTCOMES][2**70] = b"does not fit"

    location = lay_out(1, kind)
    with (
        monkeypatch.context() as patch,
        pytest.raises(Exception, match=r"too large|cannot use|overflow"),
    ):
        patch.setitem(migrations.STEPS, 2, [step])
        open_and_read(location, Table.NODES)
    versions = []
    monkeypatch.setitem(migrations.STEPS, 2, [lambda _: versions.append(1)])
    assert len(open_and_read(location, Table.NODES)) == 2 and versions == [1]


def test_a_standby_leaves_the_format_to_an_older_leader(lay_out):
    url = lay_out(1, "postgres")
    with psycopg.connect(url) as leader, closing(open_store(url, 60)) as standby:
        leader.execute("SELECT pg_advisory_lock('gcs_term'::regclass::oid::int, 1)")
        with pytest.raises(Standby):
            standby.claim()
        assert query(url, "SELECT format_version FROM gcs_term") == [(1,)]
        leader.close()
        lead(standby)
        assert query(url, "SELECT format_version FROM gcs_term") == [(FORMAT_VERSION,)]


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        (1, "postgres"),
        *((v, kind) for v in range(1, FORMAT_VERSION + 1) for kind in ("sqlite", "backup")),
    ],
)
def test_a_daemon_serves_the_sample(version, kind, lay_out, tmp_path):
    location = lay_out(version, kind)
    settings = {
        "store": location if kind == "postgres" else None,
        "node_timeout": 600,
        "job_retention": 1e9,
    }

    # In plaintext, so that the test does not depend on the dates of the sample's authority.
    with LocalCluster(tmp_path, listen="http://127.0.0.1:0", **settings) as cluster:
        client = cluster.client(namespace="team")
        groups = {group.name: group.table() for group in client.list_placement_groups()}
        live, dead = client.nodes()
        job = client.get_job("waiting")
        assert (job.command, job.state()) == (["true"], "PENDING")
        assert len(client.jobs(state="cancelled")) == (version > 1)
        tokens = {token.name for token in client.list_tokens()}
        (team,) = client.quotas()
        (used,) = client.usage(by="namespace,owner")
        assert client.set_quota("team", weight=2).max_priority == (5 if version > 1 else 0)

    states = {name: Record.State.Name(group.state) for name, group in groups.items()}
    assert states == {"placed": "CREATED", "waiting": "PENDING", "paused": "PAUSED"}
    placed = groups["placed"]
    assert placed.scheduling_strategy[placed.active_option_index].name == "halves"
    assert placed.policy.priority == 3
    assert [bundle.node_id for bundle in placed.bundles] == [live.node_id] * 2
    assert (sorted(live.gpus_available), live.labels["zone"], dead.alive) == ([0, 1], "a", False)
    assert ("reader" in tokens) == (kind != "backup")
    assert (team.HasField("quota"), dict(team.held)) == (version > 1, {"GPU": 1})
    # Version 1 knew no owners, and its groups are charged from the upgrade on.
    assert (used.namespace, used.owner) == ("team", placed.owner) and used.hours["GPU"] > 0
    assert bool(placed.owner) == (version > 1)
