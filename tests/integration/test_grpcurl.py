"""The gRPC page's shell session works as it is written."""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests import programs

PAGE = Path(__file__).parents[2] / "docs" / "reference/grpc.md"


def test_grpcurl_manages_a_group_a_job_and_a_quota(gcs_cluster, client):
    gcs_cluster.add_node({"CPU": 1})
    script = "\n".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    path = [programs.bin_dir("grpcurl"), Path(sys.executable).parent, os.environ["PATH"]]
    env = {"PATH": ":".join(map(str, path)), "GCS_DATA_DIR": str(gcs_cluster.data_dir)}

    output = subprocess.check_output(["bash", "-ec", script], env=env, text=True, timeout=120)

    created, demand, removed, *_ = map(json.loads, re.split(r"\n(?=\{)", output))
    (group,) = created["groups"]
    assert group["state"] == "PENDING" and "bundles" not in group
    assert demand["requests"][0]["options"] == group["scheduling_strategy"]
    assert removed == {}
    table = client.get_placement_group(group["placement_group_id"]).table()
    assert table.state == table.REMOVED
    assert '"state": "SUCCEEDED"' in output
    assert base64.b64encode(b"hello\n").decode() in output
    assert [team.namespace for team in client.quotas() if team.quota.limit] == ["nlp"]
