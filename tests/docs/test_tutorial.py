"""The tutorial's commands, typed into one shell, print what the page shows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.docs.test_examples import FILE_NAME, TUTORIAL, blocks
from tests.waiting import eventually

# Ids, dates and the steps that a job has reached differ from run to run.
VARYING = re.compile(r"\b[0-9a-f]{8}\b|\d+-\d+-\d+ [\d:]+|(?<=step )[1-9]\d*")


def shape(output):
    """Its lines in any order, since a job's own and the daemon's are on different streams."""
    return sorted(" ".join(VARYING.sub("_", line).split()) for line in output.splitlines())


@pytest.fixture
def shell(gcs_cluster, tmp_path):
    """Runs commands in one lasting shell, as the daemon's owner, and returns their output."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"PATH": path, "HOME": tmp_path, "GCS_DATA_DIR": gcs_cluster.data_dir}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash"], cwd=tmp_path, env=env, process_group=0, **pipes) as bash:

        def run(commands):
            print(f"{{ {commands}}} < /dev/null &> output; echo $?", file=bash.stdin, flush=True)
            status, output = bash.stdout.readline(), (tmp_path / "output").read_text()
            assert status == "0\n", output
            return output

        yield run
        with suppress(ProcessLookupError):
            os.killpg(bash.pid, signal.SIGKILL)


def test_the_job_falls_back_and_returns(shell, tmp_path):
    steps = blocks(TUTORIAL)
    steps = steps[steps.index(("sh", "gcs server\n")) + 2 :]
    checkpoint, compared = tmp_path / "checkpoint", 0
    for (kind, text), (next_kind, shown) in zip(steps, [*steps[1:], ("", "")], strict=True):
        if kind == "python":
            (tmp_path / FILE_NAME.match(text)[1]).write_text(text)
        elif kind == "sh" and next_kind == "text":
            eventually(lambda text=text, shown=shown: prints(shell, text, shown))
            compared += 1
        elif kind == "sh":
            if text.startswith("kill -9"):
                eventually(lambda: checkpoint.exists() and checkpoint.read_text())
            shell(text)
    assert compared == 6


def prints(shell, commands, shown):
    output = shell(commands)
    print(output)  # For the report of a failure.
    return shape(output) == shape(shown)
