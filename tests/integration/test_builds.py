"""Other builds of Python, and agents that cannot run work."""

import os
import subprocess
import sys

import pytest

from tests.programs import TOOLS, bin_dir

PROGRAM = """
import sys
import gcs_client
from gcs.testing import LocalCluster

def meet():
    gcs_client.barrier(60)
    return sys.prefix

with LocalCluster() as cluster:
    cluster.add_node({"CPU": 2})
    client = cluster.client()
    with client.placement_group([{"CPU": 1}]).executor() as pool:
        print(pool.submit(meet).result(60))
    command = [sys.executable, "-c", "import gcs_client; gcs_client.barrier(60)"]
    print(client.submit(command, [{"CPU": 1}]).result(60))
"""


@pytest.mark.timeout(900)
def test_a_task_and_a_job_run_on_conda_forges_python(tmp_path):
    """Its 3.11 is built for an old C library, and lacks `os.memfd_create` among others."""
    python = bin_dir("python=3.11") / "python"
    install = ["install", "--quiet", "--no-compile", "--editable", TOOLS.parent]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    printed = subprocess.check_output([python, "-c", PROGRAM], cwd=tmp_path, text=True, timeout=300)
    assert printed.split() == [str(python.parent.parent), "0"]


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("del os.pipe2", "no attribute 'pipe2'"),
        ("os.environ['PYTHONPATH'] = sys.argv.pop()", "No module named 'gone'"),
        ("os.getpid = lambda pid=os.getpid(): pid + (1 << 23)", "No such file or directory"),
    ],
    ids=["the agent's Python", "its workers' packages", "its /proc"],
)
def test_an_agent_that_cannot_run_work_exits_with_the_cause(
    shared_cluster, tmp_path, sabotage, cause
):
    (tmp_path / "gcs_common.py").write_text("import gone")
    code = f"import os, sys, gcs.cli; {sabotage}; sys.argv[1:] = ['node']; gcs.cli.main()"
    agent = subprocess.run(
        [sys.executable, "-c", code, tmp_path],
        env=os.environ | shared_cluster.env,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert agent.returncode == 4 and "cannot run work" in agent.stderr and cause in agent.stderr
    assert not shared_cluster.client().nodes()
