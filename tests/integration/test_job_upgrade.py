"""Jobs that format version 1 stored. `samples/1-runs` is a data folder that release 0.1.0 left."""

import shutil
import socket
import sqlite3
from contextlib import closing

import pytest

import gcs_client
from gcs.testing import LocalCluster
from gcs_protos.v1.run_service_pb2 import ReadRunLogResponse
from gcs_protos.v1.storage_pb2 import StoredRun
from gcs_protos.v1.work_pb2 import RunProgress, RunSpec
from tests.store.make_sample import SAMPLES
from tests.waiting import eventually


@pytest.fixture
def folder(tmp_path):
    """The sample, with its node at a port that is the test's own, and that refuses."""
    folder = shutil.copytree(SAMPLES / "1-runs", tmp_path / "data", copy_function=shutil.copyfile)
    with socket.socket() as port, closing(sqlite3.connect(folder / "gcs.db")) as db:
        port.bind(("127.0.0.1", 0))
        for key, encoded in db.execute("SELECT * FROM placement_groups").fetchall():
            group = gcs_client.PlacementGroupTableData.FromString(encoded)
            for endpoint in group.endpoints:
                endpoint.address = f"127.0.0.1:{port.getsockname()[1]}"
            db.execute(
                "REPLACE INTO placement_groups VALUES (?, ?)", [key, group.SerializeToString()]
            )
        db.commit()
        db.close()
        yield folder


def test_runs_of_every_state_become_jobs_with_their_logs(folder):
    forever = {"job_retention": 1e9, "run_retention": 1e9}
    with LocalCluster(folder, listen="http://127.0.0.1:0", node_timeout=1, **forever) as cluster:
        client = cluster.client()
        good, bad, waiting, running = map(client.get_job, ("good", "bad", "waiting", "running"))
        assert (good.result(60), good.logs(), good.state()) == (0, "all is well\n", "SUCCEEDED")
        assert (bad.result(60), bad.logs(rank=1), bad.state()) == (3, "oops\n", "FAILED")
        assert client.get_job(bad.record.placement_group_id) == bad
        with pytest.raises(gcs_client.FailedPrecondition, match="did not keep its command"):
            good.rerun()
        assert (waiting.command, dict(waiting.record.spec.env)) == (
            ["/bin/echo", "later"],
            {"WORD": ""},
        )
        assert running.logs() == "step 1\n"
        # Its node never returns.
        eventually(lambda: running.state() == "PENDING" and running.record.restarts == 1)
        assert "unknown" in running.record.attempts[0].cause
        assert not (folder / "runs").exists()


def test_runs_that_were_running_or_waiting_carry_on(gcs_cluster, client, marks):
    script = "echo >> starts; echo one; until [ -e go ]; do sleep 0.02; done; echo $WORD"
    spec = RunSpec(
        command=["sh", "-c", script], env={"WORD": "two"}, cwd={"path": str(marks.folder)}
    )
    gcs_cluster.add_node({"CPU": 1})
    groups = [client.placement_group([{"CPU": 1}], name=name, lifetime="detached") for name in "ab"]
    client.api.start_run(groups[0].id, spec).result()
    job_id, epoch = client.get_job("a").id, groups[0].ready().result().epoch
    eventually(lambda: client.get_job("a").logs() == "one\n")
    node_id = client.nodes()[0].node_id
    gcs_cluster.daemons[0].stop()

    progress = [RunProgress(run_id=job_id, epoch=epoch), RunProgress(run_id="0123456789abcdef")]
    with closing(sqlite3.connect(gcs_cluster.data_dir / "gcs.db")) as db, db:
        db.executescript(
            "DROP TABLE jobs; DROP TABLE ended_jobs; PRAGMA user_version = 1;"
            "CREATE TABLE runs (key INTEGER PRIMARY KEY, record BLOB NOT NULL)"
        )
        for group, known in zip(groups, progress, strict=True):
            run = StoredRun(placement_group_id=group.id, name=group.name, namespace="default")
            run.MergeFrom(StoredRun(spec=spec, remove_group=True, progress=known))
            db.execute("INSERT INTO runs VALUES (NULL, ?)", [run.SerializeToString()])
    (gcs_cluster.data_dir / "spool.db").unlink()
    (logs := gcs_cluster.data_dir / "runs").mkdir()
    page = ReadRunLogResponse(entries=[{"output": {"lines": b"one\n"}}]).SerializeToString()
    with closing(sqlite3.connect(logs / f"{job_id}.db")) as db, db:
        db.execute("CREATE TABLE chunks AS SELECT ? AS end, ? AS chunk", [len(page), page])
        db.execute("CREATE TABLE cursors AS SELECT ? AS source, 1 AS cursor", [f"0/{node_id}"])
    marks.set("go")
    gcs_cluster.start_daemon()

    for job in map(client.get_job, "ab"):
        assert (job.result(60), job.logs()) == (0, "one\ntwo\n")
    assert (marks.folder / "starts").read_text() == "\n\n" and not client.list_placement_groups()
