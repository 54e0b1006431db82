"""The benchmarks that run in virtual time, on inputs small enough to work out by hand."""

import pytest

from benchmarks import jobs, packing, replay, starvation, trace

NODES = """\
sn,cpu_milli,memory_mib,gpu,model
lean,16000,65536,2,P100
rich,96000,65536,2,T4
"""
PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time
a,8000,1024,2,1000,P100,0,6000
b,4000,1024,1,500,P100|V100,600,1200
c,4000,0,0,0,,700,800
d,4000,1024,1,1000,T4,6000,6600
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "openb_node_list_gpu_node.csv").write_text(NODES)
    (tmp_path / "openb_pod_list_tiny.csv").write_text(PODS)
    return tmp_path


def table(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[1:]]
    return {title: cells for title, *cells in rows}


def test_packing_reports_the_share_of_gpus_that_is_allocated(folder, capsys):
    pods = "cpu_milli,memory_mib,num_gpu,gpu_milli\n1000,1024,1,600\n"
    (folder / "openb_pod_list_shares.csv").write_text(pods)
    packing.main([str(folder), "--lists", "shares", "--seeds", "2"])
    assert table(capsys) == {"shares": ["60.00 (60.00-60.00)"] * 2 + ["", ""]}


def test_packing_offers_up_to_130_percent_of_capacity(folder):
    offered = packing.arrivals(trace.read_pods(folder, "tiny"), capacity=100, seed=0)
    demand = sum(dict(option.bundles[0].resources).get("GPU", 0) for option in offered) / 10_000
    assert 128 < demand <= 130


@pytest.mark.parametrize(
    ("patience", "run"), [(None, (6000, 6600, 0)), (0, (600, 1800, 1)), (60, (660, 1860, 1))]
)
def test_a_replayed_pod_waits_or_falls_back(folder, patience, run):
    runs = replay.replay(trace.read_nodes(folder), trace.read_pods(folder, "tiny"), patience, 2)
    assert len(runs) == 4
    assert [tuple(other) for pod, *other in runs if pod.gpus == 0.5] == [run]


def test_replay_reports_waiting_time(folder, capsys):
    replay.main([str(folder), "--list", "tiny", "--seeds", "1", "--load", "0.1"])
    waits = {title: cells[0] for title, cells in table(capsys).items()}
    assert waits == {
        "No fallbacks": "22.5 min",
        "Fallbacks": "0.0 min",
        "Fallbacks after 10 min": "2.5 min",
    }


@pytest.mark.parametrize("benchmark", [packing, replay])
def test_a_folder_without_the_trace_is_refused(tmp_path, capsys, benchmark):
    with pytest.raises(SystemExit):
        benchmark.main([str(tmp_path)])
    assert "are: none" in capsys.readouterr().err


JOBS = """\
arrival,duration,gpus,namespace,priority,preemptible,time_limit
100,50,8,b,1,0,
0,1000,12,a,0,1,
200,500,4,a,0,0,40
"""


@pytest.mark.parametrize("text", [JOBS, JOBS.replace(",", ";").replace("time_l", "Time L")])
def test_jobs_are_replayed_with_evictions_and_time_limits(tmp_path, capsys, text):
    (tmp_path / "jobs.csv").write_text(text)
    jobs.main([str(tmp_path / "jobs.csv"), "--nodes=2", f"--out={tmp_path / 'out.csv'}"])
    rows = (tmp_path / "out.csv").read_text().split()
    assert rows == ["start,end", "100.0,150.0", "0.0,1110.0", "200.0,240.0"]
    assert table(capsys)["Over 8 GPUs"] == ["1", "110 s", "110 s", "1", "0"]


def test_a_replayed_team_reclaims_its_guarantee(tmp_path):
    (tmp_path / "jobs.csv").write_text("arrival,duration,gpus,namespace\n0,1000,8,a\n100,50,8,b\n")
    (tmp_path / "teams.csv").write_text("namespace,gpus\nb,8\n")
    files = [f"--guarantees={tmp_path / 'teams.csv'}", f"--out={tmp_path / 'out.csv'}"]
    jobs.main([str(tmp_path / "jobs.csv"), "--nodes=1", "--preemptible", *files])
    assert (tmp_path / "out.csv").read_text().split() == ["start,end", "0.0,1110.0", "100.0,150.0"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [("0,x,1,a", "jobs.csv:2: duration"), ("0,1,17,a", "can never run"), ("", "no rows")],
)
def test_a_job_that_cannot_be_replayed_is_refused(tmp_path, capsys, row, cause):
    (tmp_path / "jobs.csv").write_text(f"arrival,duration,gpus,namespace\n{row}\n")
    with pytest.raises(SystemExit):
        jobs.main([str(tmp_path / "jobs.csv"), "--nodes=2"])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("priority", "drains"), [(100, 1.3), (0, 2.3)])
def test_a_gang_behind_jobs_of_an_hour_waits_for_its_node_to_drain(priority, drains):
    waits = [starvation.wait_of(4, 1, 3600, priority, seed) for seed in range(10)]
    assert sum(waits) / 10 < drains * starvation.drain_time(1, 3600)
