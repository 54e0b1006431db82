"""The PostgreSQL store: who leads, and what becomes of those who no longer do."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from gcs.store import Standby, StoreError, Table, leadership, open_store
from gcs_common.model.errors import FailedPrecondition, GcsError
from tests.chaos.faults import frozen
from tests.postgres import daemon_sessions, query, run_postgres
from tests.store.leading import lead

ONE_RECORD = {Table.NODES: {1: b"n"}}


@pytest.fixture
def connect(database):
    with ExitStack() as stack:
        yield lambda url=database: stack.enter_context(closing(open_store(url, 60)))


def test_of_stores_that_start_together_one_leads(connect):
    def leads(_):
        try:
            connect().claim()
        except Standby:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(leads, range(4))) == 1


def test_a_standby_reads_and_inserts_but_commits_only_once_it_leads(connect):
    leader, standby = connect(), connect()
    leader.claim()
    for refused in (standby.claim, standby.check, standby.begin_term, lambda: standby.commit({})):
        with pytest.raises(Standby):
            refused()
    standby.insert(Table.TOKENS, 1, b"t")
    assert leader.read(Table.TOKENS) == standby.read(Table.TOKENS) == [(1, b"t")]
    leader.resign()
    lead(standby)
    standby.commit(ONE_RECORD)
    assert leader.read(Table.NODES) == [(1, b"n")]


def test_a_leader_that_lost_its_lock_is_shut_out_by_the_time_that_another_leads(connect, database):
    former, successor = connect(), connect()
    former.claim()
    former.begin_term()
    former.check()
    query(
        database,
        "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND objid = 1",
    )
    lead(successor)
    with pytest.raises(StoreError, match="no longer leads"):
        former.check()
    with pytest.raises(StoreError):
        former.commit(ONE_RECORD)
    assert successor.read(Table.NODES) == []


def test_a_leader_that_is_stuck_gives_up_its_lock(database, monkeypatch):
    monkeypatch.setattr(leadership, "_NEGLECT_SECONDS", 1)
    with closing(open_store(database, 1)) as stuck, closing(open_store(database, 60)) as successor:
        stuck.claim()
        lead(successor)
        with pytest.raises(StoreError, match="no longer leads"):
            stuck.check()


def test_a_check_ends_although_the_database_is_slower_than_the_lease(connect, monkeypatch):
    monkeypatch.setattr(leadership, "LEASE", 1e-5)
    monkeypatch.setattr(leadership.LeaderLock, "_keep", lambda self: None)
    store = connect()
    store.claim()
    checked = ThreadPoolExecutor(1).submit(store.check)
    assert checked.exception(30) is None


def test_the_term_alone_fences_a_commit(connect, database):
    store = connect()
    store.claim()
    store.begin_term()
    store.commit(ONE_RECORD)
    query(database, "UPDATE gcs_term SET term = term + 1")
    with pytest.raises(StoreError, match="term 1 is over"):
        store.commit({Table.NODES: {1: None, 2: b"new"}})
    with pytest.raises(StoreError, match="term 1 is over"):
        store.begin_term()
    assert store.read(Table.NODES) == [(1, b"n")]


def test_a_frozen_server_is_given_up_on(connect, database):
    store = connect()
    store.claim()
    with frozen(*daemon_sessions(database)), pytest.raises(StoreError, match="did not answer"):
        store.commit(ONE_RECORD)


def test_a_store_leads_again_after_its_connections_are_cut(connect, database):
    store = connect()
    store.claim()
    daemon_sessions(database, "pg_terminate_backend(pid, 60000)")
    with pytest.raises(StoreError, match="cannot use postgresql://"):
        store.commit(ONE_RECORD)
    store.resign()
    lead(store)
    store.commit(ONE_RECORD)
    assert store.read(Table.NODES) == [(1, b"n")]


def test_commits_are_synced_whatever_the_database_prefers(connect, database):
    query(database, f"ALTER DATABASE {database.rpartition('/')[2]} SET synchronous_commit = off")
    store = connect()
    store.claim()
    setting = "current_setting('synchronous_commit')"
    query(database, f"ALTER TABLE gcs_records ADD how text DEFAULT {setting}")
    store.commit({}, sync=False)
    store.commit(ONE_RECORD)
    assert query(database, "SELECT how FROM gcs_records") == [("on",)]


def test_each_schema_is_a_cluster_of_its_own(connect, database):
    query(database, "CREATE SCHEMA other")
    stores = connect(), connect(f"{database}?options=-csearch_path%3Dother,public")
    for store in stores:
        store.claim()
    stores[0].commit(ONE_RECORD)
    assert stores[1].read(Table.NODES) == []


def test_a_newer_format_is_refused_and_left_untouched(connect, database):
    connect()
    query(database, "UPDATE gcs_term SET format_version = 99")
    with pytest.raises(FailedPrecondition, match="format version 99"):
        connect()
    assert query(database, "SELECT * FROM gcs_term") == [(0, 99)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://gcs:hunter2@{server}/postgres", "password authentication failed"),
        ("postgresql://gcs@{server}/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://gcs:a%40hunter2@{server}/postgres", "password authentication failed"),
        ("postgresql://gcs:a@hunter2@{server}/postgres", "is not of the form"),
        ("postgresql://gcs:a/hunter2@{server}/postgres", "is not of the form"),
        ("postgresql://gcs:hunter2%zz@{server}/postgres", "is not of the form"),
        ("postgresql://gcs:hunter2/postgres", "is not of the form"),
        ("postgresql://gcs:hunter2@{server}/postgres?colour=red", "is not of the form"),
        ("mysql://gcs:hunter2@{server}/postgres", "is not of the form"),
    ],
)
def test_no_error_shows_the_password(postgres, url, cause):
    with pytest.raises(GcsError, match=cause) as caught:
        open_store(url.format(server=f"127.0.0.1:{postgres.port}"), 60)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_of_two_hosts_the_primary_is_found(connect):
    with run_postgres() as primary:
        url = primary.new_database()
        with run_postgres(primary) as standby:
            store = connect(url.replace("@", f"@127.0.0.1:{standby.port},"))
            lead(store)
            store.commit(ONE_RECORD)
            assert store.read(Table.NODES) == [(1, b"n")]


@pytest.mark.parametrize("made_by_the_first_release", [False, True])
def test_a_publication_of_all_tables_has_no_effect(connect, database, made_by_the_first_release):
    store = connect()
    if made_by_the_first_release:
        query(database, "ALTER TABLE gcs_term REPLICA IDENTITY DEFAULT")
    query(database.replace("//gcs:", "//admin:"), "CREATE PUBLICATION everything FOR ALL TABLES")
    lead(store)
    store.commit(ONE_RECORD)
    store.commit({Table.NODES: {1: None}, Table.ENDED_JOBS: {1: None}})
    assert (store.begin_term(), store.read(Table.NODES)) == (1, [])
