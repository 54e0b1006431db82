"""The guide's scripts for each cloud. Their `curl` is the test's own, and uses no network."""

import shutil
import subprocess

import pytest

from tests.docs.test_examples import BLOCK, ROOT

CURL = """#!/bin/sh
case "$*" in
  *PUT*/api/token) echo secret;;
  *"token: secret"*/spot/instance-action)
    test -s waited || exit 22
    echo '{"action": "terminate", "time": "2027-01-15T08:02:00Z"}';;
  *"Flavor: Google"*/preempted) test -s waited && echo TRUE || echo FALSE;;
  *) kill $PPID;;
esac
"""


@pytest.mark.parametrize(("cloud", "deadline"), [("aws", "2027-01-15T08:02:00Z"), ("google", "25")])
def test_a_script_waits_for_the_notice_and_prints_the_deadline(cloud, deadline, tmp_path):
    guide = (ROOT / "docs/guides/spot.md").read_text()
    (script,) = (text for _, _, text in BLOCK.findall(guide) if cloud in text)
    for name, text in {"curl": CURL, "sleep": "#!/bin/sh\necho yes > waited\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "grep").symlink_to(shutil.which("grep"))
    command, env = ["/bin/sh", "-c", script], {"PATH": tmp_path}
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == f"{deadline}\n"
    assert (tmp_path / "waited").exists()
