"""What all commands share: help, errors, text on a terminal, and settings."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gcs.cli import COMMANDS, app, output, text
from gcs.config.amounts import parse_amount
from gcs_common.transport.local import Credentials


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    assert app([name, "--help"], prog_name="gcs", standalone_mode=False) == 0
    assert capsys.readouterr().out.startswith(f"Usage: gcs {name}")


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (["--help"], {"rich", "grpc", "google", "asyncio"}),
        (["status"], {"rich"}),
        (["plan", "-b", "CPU=1"], {"rich"}),
        (["create", "-b", "CPU=1"], {"rich"}),
    ],
)
def test_commands_import_only_what_they_use(gcs, arguments, unused):
    command = [sys.executable, "-X", "importtime", "-m", "gcs", *arguments]
    log = subprocess.run(command, env=gcs.env, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +([\w.]+)$", log, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"ruamel", "numpy", "structlog", "cryptography", *unused}
    assert not imported & {"cloudpickle", "gcs_client.work", "gcs_common.work.machine"}


def test_errors_name_the_next_step(alone):
    assert "`gcs up`" in alone("list", code=5)
    assert "Did you mean 'remove'?" in alone("delete", code=2)
    assert "Did you mean 'cancel'?" in alone("stop", "train", code=2)
    assert "as in --bundle 2xGPU=8" in alone("run", "--gpus=8", "--", "true", code=2)
    assert "--bundle" not in alone("list", "--gpus=8", code=2)
    assert "--bundle 2xCPU=1" in alone("create", code=2)
    assert "such as 30, 90s, 5m, 2h or 7d" in alone("wait", "a", "--timeout", "soon", code=2)


def test_stray_bytes_in_an_argument_and_a_full_disk_are_one_line_each(gcs):
    refusal = gcs("node", "--no-detect", "--label", b"zone=\xe9", code=2)
    assert refusal == "error: '\\udce9' is not valid Unicode\n"
    refusal = gcs("release", b"\xe9", code=3)
    assert refusal == "error: no node is called '\\udce9'. `gcs nodes` shows them\n"
    with Path("/dev/full").open("w") as full:
        listing = gcs.start("list", "--json", stdout=full)
    assert listing.stderr.read() == "error: [Errno 28] No space left on device\n"
    assert listing.wait() == 1


def test_a_daemon_that_is_away_or_refuses_the_token(gcs, gcs_cluster):
    client = gcs_cluster.client()
    reader = {"GCS_TOKEN": client.create_token("reader", "read-only")}
    assert gcs("run", "true", env=reader, code=6) == (
        "error: the read-only token 'reader' may not call SubmitJob, "
        "which takes a token with the role admin or user\n"
    )
    half = {"GCS_TOKEN": reader["GCS_TOKEN"].partition(".")[0]}
    assert "Copy the whole token" in gcs("list", env=half, code=6)
    client.revoke_token("reader")
    assert "not valid" in gcs("list", env=reader, code=6)
    gcs_cluster.kill_daemon()
    assert "Is the daemon running? `gcs up`" in gcs("list", code=5)
    beyond_loopback = gcs_cluster.address.replace("127.0.0.1", "0.0.0.0")
    assert "--listen" in gcs("list", "--address", beyond_loopback, code=5)


def test_a_job_of_another_namespace_is_pointed_out_to_those_who_may_see_it(gcs, gcs_cluster):
    gcs("run", "--detach", "--name=train", "--namespace=vision", "true")
    assert "add --namespace vision" in gcs("cancel", "train", code=3)
    ann = {"GCS_TOKEN": gcs_cluster.client().create_token("ann", "user", namespace="nlp")}
    assert "vision" not in gcs("cancel", "train", env=ann, code=3)


def test_users_text_stays_text_in_a_table(capsys):
    output.table(("A", "B"), [("\x1b[2J\n[red]", "x"), ("日本語", "\u202ey")])
    assert capsys.readouterr().out.splitlines() == [
        "A               B",
        r"\x1b[2J\n[red]  x",
        r"日本語          \u202ey",
    ]


@pytest.mark.parametrize("typed", ["0", "999", "16Gi", "128G", "1.5Gi", "500M", "1Ti", "1000Gi"])
def test_memory_is_shown_as_it_was_typed(typed):
    assert text.amount("memory", parse_amount("memory", typed)) == typed


def test_a_flag_overrides_a_variable_which_overrides_the_file(alone):
    folder = alone.folder / "etc"
    folder.mkdir()
    (folder / "gcs.yaml").write_text("listen: 127.0.0.1:0\ndata_dir: file\nlog_format: json\n")

    def data_dir(*flags, **env):
        daemon = alone.start("server", *flags, env={"GCS_CONFIG": "etc/gcs.yaml", **env})
        address = daemon.stdout.readline().split()[-1]
        daemon.terminate()
        assert daemon.communicate()[1].startswith("{")
        found = alone.folder.rglob("credentials.json")
        latest = max(found, key=lambda path: path.stat().st_mtime).parent
        assert Credentials.read(latest).address == address
        return str(latest.relative_to(alone.folder))

    assert data_dir() == "etc/file"
    assert data_dir(GCS_DATA_DIR="variable") == "variable"
    assert data_dir("--data-dir", "flag", GCS_DATA_DIR="variable") == "flag"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("node_timout: 5", "node_timout: is not a known key; did you mean 'node_timeout'?"),
        ("node_timeout: 0s", "node_timeout: must be above 0"),
        ("hold_timeout: 0", "hold_timeout: must be above 0"),
        ("max_grace_period: soon", "max_grace_period: is 'soon', must be a duration"),
        ("listen: 127.0.0.1:x", "listen: "),
    ],
)
def test_a_wrong_setting_is_reported_with_its_line(alone, line, message):
    (alone.folder / "gcs.yaml").write_text(f"local: no\n{line}\n")
    assert f"gcs.yaml:2: {message}" in alone("server", "--config", "gcs.yaml", code=2)
