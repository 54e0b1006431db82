"""Which snapshots a daemon keeps when they do not all fit."""

import os
from contextlib import closing

import pytest

from gcs.server.jobs.logs import Logs
from gcs.server.jobs.snapshots import Snapshots
from gcs.server.jobs.spool_file import SpoolFile
from gcs_common.model.errors import FailedPrecondition, NotFound, PermissionDenied
from gcs_common.work.manifest import CHUNK_BYTES, digest_of
from gcs_protos.v1.work_pb2 import Manifest

HOUR = 3600
A, B, C, D = (os.urandom(CHUNK_BYTES) for _ in range(4))


@pytest.fixture
def store(tmp_path):
    """Has room for three chunks."""
    with closing(SpoolFile(tmp_path / "spool.db", 7 * CHUNK_BYTES)) as file:
        store = Snapshots(file, Logs(file, bool), lambda _: False, lambda group: group == "live")
        yield store


def put(store, now, *chunks, group_id="", namespace="team"):
    entry = {"path": b"file", "chunks": map(digest_of, chunks), "size": sum(map(len, chunks))}
    manifest = Manifest(entries=[entry]).SerializeToString()
    if store.put(namespace, manifest, group_id, now).missing:
        store.put_chunks(namespace, chunks)
    known = store.put(namespace, manifest, group_id, now)
    assert not known.missing
    return known.snapshot_id


def test_the_least_recently_used_goes_but_not_the_chunks_that_another_shares(store):
    old, used = put(store, 0, A, B), put(store, HOUR, B, C)
    new = put(store, 2 * HOUR, D)
    assert [store.touch("team", id_, 2 * HOUR) for id_ in (old, used, new)] == [False, True, True]
    assert store.read("team", used, [digest_of(B)]).chunks == [B]
    with pytest.raises(NotFound, match="missing"):
        store.read("team", old, [])


def test_one_that_is_in_use_or_has_just_come_stays_and_a_newcomer_is_refused(store):
    pinned, fresh = put(store, 0, A, B, group_id="live"), put(store, HOUR, C)
    put(store, 0, A, B, group_id="removed")
    assert store.read("team", pinned, [], "live").manifest
    with pytest.raises(PermissionDenied):
        store.read("team", fresh, [], "live")
    with pytest.raises(FailedPrecondition, match=r"do not fit.*spool_limit"):
        put(store, HOUR + 1, D)
    store.expire(before=2 * HOUR, now=2 * HOUR)
    assert [store.touch("team", id_, 2 * HOUR) for id_ in (pinned, fresh)] == [True, False]


def test_namespaces_share_nothing(store):
    theirs = put(store, 0, A)
    manifest = store.read("team", theirs, []).manifest
    assert store.put("other", manifest, "", 0).missing == [digest_of(A)]
    with pytest.raises(NotFound):
        store.read("other", theirs, [digest_of(A)])
