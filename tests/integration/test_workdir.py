"""Sending a folder with a job or an executor."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gcs_client
from gcs_common.model import limits
from gcs_common.work.manifest import digest_of
from gcs_protos.v1 import run_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Manifest, ManifestEntry
from tests.waiting import eventually

CPU = {"CPU": 1}
LIST = "find . ! -type d | LC_ALL=C sort"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(folder, *words):
    subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)


def output(job):
    assert job.result(60) == 0, job.record.reason
    return job.logs()


@pytest.mark.parametrize("repository", [False, True])
def test_what_git_ignores_is_left_out(place, tmp_path, repository):
    files = dict.fromkeys(["a.py", "x.log", "data/big", "sub/keep", "sub/skip", "nested/n.py"], "")
    write(tmp_path, files | {".gitignore": "*.log\ndata/\n", "sub/.gitignore": "skip\n"})
    git(tmp_path / "nested", "init")
    expected = [".gitignore", "a.py", "nested/n.py", "sub/.gitignore", "sub/keep"]
    if repository:
        git(tmp_path, "init")
        write(tmp_path, {"deleted": "", "tracked.log": ""})
        git(tmp_path, "add", "--force", "deleted", "tracked.log")
        (tmp_path / "deleted").unlink()
        expected.append("tracked.log")
        assert output(place.client.submit(LIST, workdir=tmp_path / "data")) == "./big\n"
    assert output(place.client.submit(LIST, workdir=tmp_path)).split() == [
        f"./{n}" for n in expected
    ]


def test_rules_from_above_hold_in_a_folder_that_is_itself_ignored(place, tmp_path):
    files = ["scratch/a.py", "scratch/.env", "scratch/x.ckpt", "scratch/data/b", "only/.env"]
    rules = "\ufeff.env\r\n/data\r\nscratch/\r\n"
    write(tmp_path, dict.fromkeys(files, "") | {".gitignore": rules})
    git(tmp_path, "init")
    write(tmp_path, {".git/info/exclude": "*.ckpt"})
    assert output(place.client.submit(LIST, workdir=tmp_path / "scratch")) == "./a.py\n./data/b\n"
    with pytest.raises(ValueError, match="no file that git does not ignore"):
        place.client.submit(LIST, workdir=tmp_path / "only")


def test_a_listing_that_git_cannot_complete_is_an_error(place, tmp_path, monkeypatch):
    write(tmp_path, {".gitignore": ".env", "sub/.env": "", "sub/a.py": ""})
    git(tmp_path, "init")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    write(tmp_path, {".git/index": "damaged"})
    with pytest.raises(ValueError, match=r"git cannot list it: .*index"):
        place.client.submit(LIST, workdir=tmp_path / "sub")
    # Root can read any folder, so this stands in for git as another user meets it.
    warning = "warning: could not open directory 'locked/': Permission denied"
    write(tmp_path, {"bin/git": f'#!/bin/sh\nprintf "a.py\\0"; echo "{warning}" >&2'})
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with pytest.raises(ValueError, match="'locked/': Permission denied"):
        place.client.submit(LIST, workdir=tmp_path / "sub")


def test_links_mean_on_a_node_what_they_did_here(place, tmp_path, caplog):
    code = tmp_path / "code"
    write(tmp_path, {"code/real": "sent\n", "code/data/f": "", "shared/f": "shared\n"})
    git(code, "init"), git(code, "add", ".")
    shutil.rmtree(code / "data")
    (code / "data").symlink_to("../shared")
    (code / "absolute").symlink_to(code / "real")
    (code / "roundabout").symlink_to("../code/real")
    gate = tmp_path / "go"
    command = f"until [ -e {gate} ]; do sleep 0.02; done; cat absolute roundabout data/f"
    job = place.client.submit(command, workdir=code)
    write(tmp_path, {"code/real": "edited\n", "go": ""})
    assert output(job) == "sent\nsent\nshared\n"
    assert "'data' is a link to" in caplog.text


@pytest.mark.parametrize("sent", [True, False])
def test_what_a_job_wrote_in_a_temporary_folder_is_kept_and_its_log_says_where(
    place, tmp_path, sent
):
    write(code := tmp_path / "code", {"a.py": "", "lib/b.py": "", "notes": ""})
    script = (
        "mkdir out .venv __pycache__; echo weights > out/model.pt; echo >> notes; "
        "touch .venv/pyvenv.cfg .venv/x __pycache__/a.pyc"
    )
    request = pb.SubmitJobRequest(spec={"command": ["sh", "-c", script]})
    request.group.scheduling_strategy.add(bundles=[{"resources": CPU}])
    record = place.client.api.submit_job(request, workdir=code if sent else None).result()
    said = output(place.client.get_job(record.job_id))
    kept = Path(re.search(r"wrote 'out/model.pt' and 1 more in .*?:(\S+)\. ", said)[1])
    eventually(lambda: sorted(path.name for path in kept.iterdir()) == ["notes", "out"])
    assert (kept / "out/model.pt").read_text() == "weights\n"


def test_files_arrive_as_they_are_and_each_attempt_gets_them_afresh(place, tmp_path):
    big = os.urandom(5 << 19)
    script = (
        "#!/bin/sh\ncat ../note; echo spoiled > ../note; sha256sum < ../link; ls ..|wc -l; exit 1"
    )
    write(
        tmp_path, {"bin/run": script, "note": "first\n", "big": big, "empty": "", "a b\n\udcff": ""}
    )
    (tmp_path / "bin/run").chmod(0o755)
    (tmp_path / "link").symlink_to("big")
    os.mkfifo(tmp_path / "pipe")
    job = place.client.submit(["./run"], workdir=tmp_path, cwd="bin/", max_restarts=1)
    write(tmp_path, {"note": "edited\n"})
    once = f"first\n{digest_of(big).hex()}  -\n7\n"
    assert job.result(60) == 1 and job.logs().count(once) == 2
    again = job.rerun()
    assert again.result(60) == 1 and again.logs().count(once) == 2


def test_a_second_run_sends_only_what_changed_and_a_snapshot_survives_a_restart(
    gcs_cluster, client, tmp_path, monkeypatch
):
    write(folder := tmp_path / "code", {"weights": os.urandom(3 << 20), "run.sh": "echo 1"})
    first = client.submit("sh run.sh; pwd", workdir=folder)
    write(folder, {"run.sh": "echo 2"})
    sent, call = [], client.api.call
    monkeypatch.setattr(client.api, "call", lambda r, t: sent.append(r) or call(r, t))
    second = client.submit("sh run.sh", workdir=folder)
    assert [list(r.chunks) for r in sent if isinstance(r, pb.PutChunksRequest)] == [[b"echo 2"]]
    gcs_cluster.kill_daemon(), gcs_cluster.start_daemon()
    gcs_cluster.add_node(CPU)
    said, place = output(first).split()
    assert (said, output(second)) == ("1", "2\n")
    eventually(lambda: not os.path.lexists(place))


def test_a_file_may_grow_while_it_is_sent(place, tmp_path, monkeypatch):
    def grow_and_call(*arguments, call=place.client.api.call):
        with (tmp_path / "nohup.out").open("a") as log:
            log.write("more\n")
        return call(*arguments)

    write(tmp_path, {"nohup.out": "begun\n"})
    monkeypatch.setattr(place.client.api, "call", grow_and_call)
    assert output(place.client.submit("cat nohup.out", workdir=tmp_path)) == "begun\n"


def test_too_much_is_refused_before_it_is_read_with_the_largest_files_named(place, tmp_path):
    for name, size in (("model.pt", 1 << 40), ("small", 1), ("data.bin", 1 << 30)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    with pytest.raises(
        ValueError, match=r"limit is 512 MiB. The largest are 'model.pt' .* 'data.bin'"
    ):
        place.client.submit("true", workdir=tmp_path)
    for keywords, cause in [
        ({"workdir": tmp_path / "small"}, "is not a folder"),
        ({"workdir": tmp_path, "cwd": "../up"}, "within that"),
        ({"workdir": tmp_path, "cwd": "/tmp"}, "within that"),
    ]:
        with pytest.raises(gcs_client.InvalidArgument, match=cause):
            place.client.submit("true", **keywords)


@pytest.mark.parametrize(
    "entries",
    [
        *(
            [{"path": path}]
            for path in (b"../up", b"/etc/x", b"a/../../b", b"", b"a//b", b"a\0", b".")
        ),
        [{"path": b"link", "link": b"/tmp"}, {"path": b"link/through"}],
        [{"path": b"link", "link": b"/tmp/x"}, {"path": b"link"}],
        [{"path": b"short", "size": 5}],
        [{"path": b"name", "size": 1, "chunks": [b"../../x"]}],
        [{"path": b"%d" % n} for n in range(limits.SNAPSHOT_FILES + 1)],
    ],
    ids=lambda entries: repr(entries[0]["path"]),
)
def test_a_manifest_that_could_write_outside_its_folder_is_refused(place, entries):
    manifest = Manifest(entries=[ManifestEntry(**entry) for entry in entries]).SerializeToString()
    put = place.client.api.call(pb.PutSnapshotRequest(manifest=manifest), pb.PutSnapshotResponse)
    assert type(put.exception()) is gcs_client.InvalidArgument


def test_functions_import_from_a_workdir_and_not_from_the_original(two_nodes, start, tmp_path):
    program = """if True:
        import gcs_client, os, helper
        group = gcs_client.connect().placement_group([{"CPU": 1}])
        with group.executor(workdir=".") as pool:
            os.rename("helper.py", "moved.py")
            print(pool.submit(helper.read).result())
        os.rename("moved.py", "helper.py")
        print(*group.run(helper.read, workdir="."))
    """
    helper = (
        "import os\n"
        "def read(): return open('data').read(), __file__.startswith(os.getcwd()), os.getcwd()"
    )
    write(
        tmp_path,
        {
            "main.py": f"import os; os.chdir({str(tmp_path)!r})\n{program}",
            "helper.py": helper,
            "data": "x",
        },
    )
    out, err = start(two_nodes, tmp_path / "main.py").communicate()
    assert [line[:12] for line in out.splitlines()] == ["('x', True, "] * 2, err
    assert str(tmp_path) not in out


def test_work_never_starts_in_the_agents_own_folder(gcs_cluster, client, tmp_path, monkeypatch):
    write(tmp_path, {"agent/train.py": "print('stale')", "client/train.py": ""})
    monkeypatch.chdir(tmp_path / "agent")
    group = client.placement_group([{"CPU": 1, "own": 1}])
    monkeypatch.chdir(tmp_path / "client")
    job, pool = client.submit([sys.executable, "train.py"]), group.executor()
    relative = client.submit([sys.executable, "train.py"], cwd=".")
    monkeypatch.chdir(tmp_path / "agent")
    (tmp_path / "client").rename(tmp_path / "unseen")
    gcs_cluster.add_node({"CPU": 2, "own": 1})
    assert job.result(60) == 2 and "stale" not in job.logs() and "--workdir" in job.record.reason
    assert relative.result(60) == 1 and "has no folder" in relative.record.reason
    with pool:
        assert pool.submit(os.listdir).result() == []
