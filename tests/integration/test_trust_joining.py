"""Joining from other machines, which are network namespaces that nothing else can reach."""

import re
import stat
import subprocess
import sys

import pytest

from tests.integration.lan import ISOLATED, run_isolated

pytestmark = pytest.mark.usefixtures("namespaces")


def secrets_in(join_file):
    assert stat.S_IMODE(join_file.stat().st_mode) == 0o600
    secrets = re.findall(r"GCS_TOKEN=(\w+)", join_file.read_text())
    assert len(secrets) == 2
    return secrets


def test_the_printed_commands_join_a_node_and_a_client_that_reaches_every_node(tmp_path):
    ran_on = run_isolated("three_machines", tmp_path)
    assert sorted(ran_on.split()) == ["10.9.0.1", "10.9.0.2"]
    log = (tmp_path / "daemon.log").read_text()
    assert "10.9.0.3" in log
    assert not any(secret in log for secret in secrets_in(tmp_path / "data/join.txt"))


def test_output_that_is_no_terminal_gets_no_secret_and_a_restart_keeps_the_commands(tmp_path):
    network = "ip link add lan type veth; ip addr add 10.9.0.1/24 dev lan; ip link set lan up"
    daemon = [sys.executable, "-m", "gcs", "server", "--listen=10.9.0.1:7420", "--no-local"]
    command = [*ISOLATED, "sh", "-ec", f'{network}; exec "$@"', "-", *daemon]
    kept = []
    for _ in range(2):
        with subprocess.Popen([*command, f"--data-dir={tmp_path}"], stdout=subprocess.PIPE) as run:
            printed = [run.stdout.readline().decode() for _ in range(2)]
            run.kill()
            printed += run.stdout.read().decode()
        assert printed[1:] == [
            f"the commands with which nodes and clients join are in {tmp_path}/join.txt\n"
        ]
        kept.append(secrets_in(tmp_path / "join.txt"))
    assert kept[0] == kept[1]
