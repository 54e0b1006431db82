"""The SQLite store."""

import sqlite3
from contextlib import closing

import pytest

from gcs.store import SqliteStore, StoreError, Table
from gcs_common.model.errors import FailedPrecondition


def test_a_commit_that_fails_leaves_nothing(tmp_path):
    with closing(SqliteStore(tmp_path / "db")) as store:
        store._db.execute("PRAGMA max_page_count = 20")
        with pytest.raises(StoreError, match="full"):
            store.commit({Table.NODES: {1: b"fits"}, Table.GROUPS: {1: bytes(1 << 20)}})
        assert store.read(Table.NODES) == []


def test_a_commit_is_synced_again_after_one_that_was_not(tmp_path):
    with closing(SqliteStore(tmp_path / "db")) as store:
        store.commit({}, sync=False)
        store.commit({})
        assert store._db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


def test_an_empty_file_that_others_can_read_is_made_private_before_it_is_used(tmp_path):
    (tmp_path / "db").touch()
    (tmp_path / "db").chmod(0o644)
    with closing(SqliteStore(tmp_path / "db")):
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_a_newer_foreign_or_damaged_file_is_refused_and_left_untouched(tmp_path):
    newer, foreign, damaged = (tmp_path / name for name in "abc")
    SqliteStore(newer).close()
    for path, statement in ((newer, "PRAGMA user_version = 99"), (foreign, "CREATE TABLE t (x)")):
        with closing(sqlite3.connect(path)) as db:
            db.execute(statement)
    damaged.write_bytes(b"not a database" * 100)
    causes = {newer: "format version 99", foreign: "not a gcs-placement", damaged: "not a database"}
    for path, cause in causes.items():
        before = path.read_bytes()
        with pytest.raises(FailedPrecondition, match=cause):
            SqliteStore(path)
        assert path.read_bytes() == before


def test_a_file_with_a_spoiled_page_is_refused_and_left_untouched_with_its_log(tmp_path):
    with closing(SqliteStore(tmp_path / "live")) as store:
        store.commit({Table.GROUPS: dict.fromkeys(range(1000), b"record" * 10)})
        store._db.execute("PRAGMA wal_checkpoint")
        store.commit({Table.NODES: {1: b"only in the log"}})
        files = {
            tmp_path / f"copy{suffix}": (tmp_path / f"live{suffix}").read_bytes()
            for suffix in ("", "-wal")
        }
    files[tmp_path / "copy"] = files[tmp_path / "copy"][:-4096] + bytes(4096)
    for path, content in files.items():
        path.write_bytes(content)
    with pytest.raises(FailedPrecondition, match=r"damaged|malformed"):
        SqliteStore(tmp_path / "copy")
    assert {path: path.read_bytes() for path in files} == files
