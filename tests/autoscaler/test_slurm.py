"""The Slurm provider, against a real slurmctld and a slurmd for each node."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from gcs.autoscaler.providers import Launch, OutOfStock, State
from gcs.autoscaler.providers.slurm.options import JobOptions, SlurmOptions
from gcs.autoscaler.providers.slurm.provider import SlurmProvider
from gcs.autoscaler.providers.slurm.script import sbatch_flags
from gcs_common.model.errors import FailedPrecondition
from tests.autoscaler import slurm_trials
from tests.autoscaler.login_node import login_node, node_type, slurm_site
from tests.waiting import eventually


@pytest.fixture(scope="module")
def slurm():
    with slurm_site() as slurm:
        yield slurm


@pytest.fixture
def login(slurm, tmp_path):
    with login_node(slurm, tmp_path) as login:
        yield login
    for log in [tmp_path / "log", *tmp_path.rglob("*.log")]:
        print(log, log.read_text(), sep="\n")


@pytest.fixture
def provider(slurm, tmp_path, monkeypatch):
    """Makes providers in this process. Their commands enter Slurm's namespace."""
    for name in ("sbatch", "squeue", "scancel"):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {shlex.join(slurm.command(name))} "$@"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    yield lambda owner="owner", **options: SlurmProvider(
        SlurmOptions(state_dir=tmp_path / "it's 100%", poll_interval=0, **options), owner
    )
    slurm.run("scancel", f"--user={os.getuid()}")


def launch(*gangs, **options):
    """Jobs that stay pending."""
    options["sbatch"] = {"begin": "now+1hour", **options.get("sbatch", {})}
    resources = {"cpu": 1.5, "GPU": 1.0, "memory": 1e9}
    given = JobOptions(**options)
    return Launch("a.b", resources, {}, given, "http://127.0.0.1:1", "secret", gangs), sum(gangs)


def queue(slurm, fields):
    return slurm.run("squeue", "-h", "--states=PD", "--sort=i", f"--format={fields}").splitlines()


def test_this_slurm_has_no_way_out(slurm):
    assert slurm.run("ip", "-brief", "link", "show", "up").split()[::4] == ["lo"]


def test_a_job_takes_its_fallback_and_moves_before_its_time_limit(login):
    """A limit is at least a minute, so the first allocation is cut short once the job runs."""
    (login.folder / "gcs.sh").write_text("""
        if [ "$1" = slurm-notice ] && mkdir once; then
            until [ -e "ran-in-$SLURM_JOB_ID" ]; do sleep 0.1; done
            scontrol update "JobId=$SLURM_JOB_ID" EndTime=now+20
        fi
        exec gcs "$@"
    """)
    assert slurm_trials.outlive_time_limit(login, minutes=60, command=["sh", "gcs.sh"]) == 2


def test_preemption_is_a_drain_until_the_end_of_the_grace_time(login):
    login.autoscaler(node_type("slow", sbatch={"time": 60}))
    job = slurm_trials.train(login)
    first = job.stdout.readline()
    (taken,) = login.slurm.run("squeue", "-h", "--states=running", "--format=%N").split()
    eventually(lambda: any(map(waits_for_notice, psutil.process_iter(["cmdline"]))))
    login.occupy("urgent", f"--nodelist={taken}")
    assert len(set(slurm_trials.check_resumed([first, *job.stdout]))) == 2
    assert job.wait() == 0
    node = json.loads(login.gcs("nodes", "--all", "--json"))[0]
    assert 200 < node["drain_deadline"] - node["drain_time"] <= 300


def waits_for_notice(process):
    is_command = "slurm-notice" in (process.info["cmdline"] or ())
    return is_command and "sigtimedwait" in Path(f"/proc/{process.pid}/wchan").read_text()


def test_a_gang_is_one_allocation_whose_agents_offer_its_gpus_and_show_no_token(login):
    login.slurm.run("sbatch", "--nodelist=b", "--gres=gpu:1", "-o/dev/null", "--wrap=sleep 3600")
    types = node_type("slow")
    types["slow"]["resources"]["$(touch hacked) 'x\""] = 1
    login.autoscaler(types)
    login.gcs("create", "--name=gang", "--bundle=2xGPU=1", "--wait")
    (job,) = login.jobs()
    assert job["nodes"] == "2"
    said = 'echo "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE$SLURM_PROCID"'
    lines = login.gcs("run", "--group=gang", "sh", "-c", said).splitlines()
    assert sorted(line.split()[2:] for line in lines) == [["b", "1", "2"], ["c", "0", "2"]]
    assert not (login.folder / "hacked").exists()

    (token_file,) = login.folder.rglob("token")
    shown = [
        login.slurm.run("squeue", "--format=%all"),
        login.slurm.run("scontrol", "--details", "show", "job", job["id"]),
        login.slurm.run("scontrol", "write", "batch_script", job["id"], "-"),
        *(" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])),
        *(path.read_text() for path in login.slurm.folder.glob("state/hash*/job*/environment")),
    ]
    assert token_file.read_text().partition(".")[0] not in "".join(shown)
    assert token_file.stat().st_mode & 0o077 == 0
    login.gcs("remove", "gang")
    eventually(lambda: not login.jobs())


def test_killing_the_autoscaler_leaks_no_allocation_and_doubles_none(login):
    assert slurm_trials.kill_autoscaler(login, kills=4, seed=1) > 0


def test_a_job_asks_for_what_its_type_offers(slurm, provider):
    nodes = provider(sbatch={"partition": "fast", "time": "4:00:00", "comment": "a b; $c"})
    nodes.launch(*launch(2, 1, sbatch={"partition": "wide"}))
    nodes.launch(*launch(3, nodes_per_job=2, sbatch={"partition": "slow", "gres": "gpu:2"}))
    assert queue(slurm, "%P %D %c %m %b %l %k") == [
        f"{shape} 2 954M gres:gpu:{gpus} 4:00:00 a b; $c"
        for shape, gpus in [("wide 2", 1), ("wide 1", 1), ("slow 2", 2), ("slow 1", 2)]
    ]


@pytest.mark.parametrize(
    ("given", "asked"),
    [("gpumem:20g", "gpumem:20g,gpu:1"), ("ssd:1,gpu:h100:1",) * 2, ("gres/gpu:1",) * 2],
)
def test_gpus_are_added_to_a_gres_that_lacks_them(given, asked):
    order, _ = launch(1, sbatch={"gres": given})
    assert f"--gres={asked}" in sbatch_flags(order, order.options, "name", 1, Path())


def test_a_users_variables_do_not_divert_the_log(slurm, provider, monkeypatch):
    monkeypatch.setenv("SBATCH_ERROR", "/elsewhere")
    provider().launch(*launch(1))
    (job,) = queue(slurm, "%i")
    assert "elsewhere" not in slurm.run("scontrol", "show", "job", job)


def test_a_later_run_finds_its_own_jobs_whatever_the_users_filters(slurm, provider, monkeypatch):
    provider().launch(*launch(2))
    provider("other").launch(*launch(1))
    monkeypatch.setenv("SQUEUE_STATES", "running")
    first, second = (nodes := provider()).instances()
    assert (first.node_type, first.state, first.allocation) == (
        "a.b",
        State.QUEUED,
        second.allocation,
    )
    late = provider(pending_timeout=0).instances()[0]
    assert late.state is State.DELAYED and "is pending" in late.detail
    nodes.terminate(first.id)
    assert not nodes.instances() and len(provider("other").instances()) == 1


def test_a_refusal_is_a_stock_out_and_a_hopeless_job_is_not_waited_for(provider):
    nodes = provider()
    with pytest.raises(OutOfStock, match="invalid partition specified: none"):
        nodes.launch(*launch(1, sbatch={"partition": "none"}))
    with pytest.raises(OutOfStock, match=r"^sbatch: unrecognized option '--partiton"):
        nodes.launch(*launch(1, sbatch={"partiton": "fast"}))
    nodes.launch(*launch(2, sbatch={"partition": "fast", "begin": False}))
    eventually(lambda: {instance.state for instance in nodes.instances()} == {State.DELAYED})


def test_a_listing_waits_for_an_sbatch_that_is_on_its_way(provider, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    head, _, command = (tmp_path / "sbatch").read_text().partition("\n")
    (tmp_path / "sbatch").write_text(f"{head}\ncat {gate}\n{command}")
    with ThreadPoolExecutor() as threads:
        threads.submit(provider().launch, *launch(1))
        with gate.open("w"):
            listing = threads.submit(provider().instances)
        assert len(listing.result()) == 1


def test_notice_comes_although_the_controller_has_stopped_answering(tmp_path):
    (tmp_path / "squeue").write_text("""#!/bin/sh
        test -e end && echo "squeue: error: Socket timed out on send/recv operation" >&2 && exit 1
        now=$(date +%s); echo $((now + 302)) > end; echo $((now - 3600)) $(cat end)
    """)
    (tmp_path / "squeue").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = [sys.executable, "-m", "gcs", "slurm-notice", "--before=5m"]
    said = subprocess.check_output(command, env=env, cwd=tmp_path, text=True)
    assert said == (tmp_path / "end").read_text()


def test_a_machine_without_slurm_is_told_so(provider, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FailedPrecondition, match="not on PATH"):
        patch.setenv("PATH", "/nowhere")
        provider().instances()
