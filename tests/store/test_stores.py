"""What holds for every store."""

import os
from contextlib import ExitStack, closing

import pytest

from gcs.store import JobQuery, StoreError, Table, open_store
from gcs_protos.v1.storage_pb2 import StoredJob
from tests.store.leading import lead


@pytest.fixture(params=["sqlite", "postgres"])
def reopen(request, tmp_path):
    """Closes the store, if it is open, and opens it again as its leader."""
    location = tmp_path / "db" if request.param == "sqlite" else request.getfixturevalue("database")
    with ExitStack() as stack:

        def reopen():
            stack.close()
            store = stack.enter_context(closing(open_store(location, 60)))
            lead(store)
            return store

        yield reopen


def test_commits_and_terms_outlast_the_connection(reopen):
    store = reopen()
    assert store.begin_term() == 1
    store.commit({Table.GROUPS: {2: b"b", 1: b"a", 3: b"c"}, Table.NODES: {1: b"n"}})
    store.commit({Table.GROUPS: {2: b"B", 3: None, 4: None}}, sync=False)
    store = reopen()
    assert store.begin_term() == 2
    assert store.read(Table.GROUPS) == [(1, b"a"), (2, b"B")]
    assert store.read(Table.NODES) == [(1, b"n")]


def test_a_term_can_jump_but_never_goes_back(reopen):
    store = reopen()
    assert [store.begin_term(at_least) for at_least in (2**40, 5)] == [2**40, 2**40 + 1]


def test_any_bytes_come_back_as_they_were(reopen):
    store = reopen()
    records = {0: b"", 9: b"\x00'\"\\%s;", 10: os.urandom(5 << 20), 2**63 - 1: bytes(range(256))}
    for table in set(Table) - {Table.ENDED_JOBS}:
        store.commit({table: records})
        assert store.read(table) == list(records.items())


def test_a_long_table_is_read_whole(reopen):
    store, records = reopen(), {key: b"%d" % key for key in range(10_000)}
    store.commit({Table.GROUPS: records})
    assert store.read(Table.GROUPS) == list(records.items())


def test_a_commit_may_be_empty_or_only_delete(reopen):
    store = reopen()
    store.commit({Table.NODES: {1: b"n"}, Table.GROUPS: {1: b"g"}})
    store.commit({})
    store.commit({Table.NODES: {1: None}})
    assert (store.read(Table.NODES), store.read(Table.GROUPS)) == ([], [(1, b"g")])


def test_a_commit_that_fails_half_way_leaves_nothing(reopen):
    store = reopen()
    with pytest.raises((StoreError, OverflowError)):
        store.commit({Table.NODES: {1: b"fits"}, Table.GROUPS: {2**70: b"does not"}})
    assert reopen().read(Table.NODES) == []


def test_an_insert_keeps_the_first_record(reopen):
    store = reopen()
    for record in (b"first", b"second"):
        store.insert(Table.CLUSTER, 0, record)
    assert store.read(Table.CLUSTER) == [(0, b"first")]


def test_ended_jobs_are_found_by_their_columns_and_commit_with_the_rest(reopen):
    def job(key):
        record = {"job_id": f"{key:02}ab", "namespace": "ab"[key % 2], "name": f"'%{key % 3}"}
        more = {"state": 3 + key % 2, "placement_group_id": "shared" if key < 3 else f"{key:02}ab"}
        return StoredJob(record=record | more).SerializeToString()

    store = reopen()
    store.commit({Table.ENDED_JOBS: {key: job(key) for key in range(1, 13)}, Table.JOBS: {1: b"j"}})
    store.commit({Table.ENDED_JOBS: {12: None}})
    with pytest.raises((StoreError, OverflowError)):
        store.commit({Table.ENDED_JOBS: {11: None, 13: job(13)}, Table.JOBS: {2**70: b""}})
    store = reopen()
    assert store.read(Table.ENDED_JOBS) == [(key, job(key)) for key in range(1, 12)]
    for query, keys in [
        (JobQuery(3), [11, 10, 9]),
        (JobQuery(9, after=4, before=9, state=3, array_id=""), [8, 6]),
        (JobQuery(9, namespace="b", name="'%1"), [7, 1]),
        (JobQuery(9, group_id="shared"), [2, 1]),
        (JobQuery(9, id_prefix="10a"), [10]),
        (JobQuery(9, id_prefix="1", namespace="b"), [11]),
    ]:
        assert store.find_jobs(query) == [(key, job(key)) for key in keys], query
