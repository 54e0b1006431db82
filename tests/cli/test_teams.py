"""`gcs quota` and `gcs usage`, and what other commands say of quota."""

import csv
import io
import re

from gcs_common.model.labels import ACCELERATOR_TYPE

FILE = """
quotas:
  nlp:
    guarantee: {GPU:H100: 4, memory: 1Gi}
    max_time_limit: 2h
  007: {weight: 2}
"""


def cells(table):
    return [re.split(r"  +", line.strip()) for line in table.splitlines()]


def test_quotas_are_set_in_parts_or_applied_whole(gcs, gcs_cluster, tmp_path):
    (tmp_path / "typo.yaml").write_text(FILE.replace("H100", "H10"))
    gcs_cluster.add_node({"GPU": 8, "memory": 2**31}, {ACCELERATOR_TYPE: "H100"}, simulated=True)
    gcs("quota", "set", "nlp", "--guarantee=GPU:H100=16,CPU=1", "--limit=GPU=64", "--weight=2")
    changed = gcs("quota", "set", "nlp", "--guarantee=cpu=none", "--max-priority", "-1")
    assert cells(changed) == [
        ["NAMESPACE", "RESOURCE", "GUARANTEE", "LIMIT", "HELD", "WAITING", "POLICY"],
        ["nlp", "GPU", "-", "64", "-", "-", "weight 2, max priority -1"],
        ["GPU:H100", "16 (8 now)", "-", "-", "-"],
    ]
    typo = gcs.start("quota", "set", "old", "--limit=GPU:H10=1").communicate()[1]
    assert typo.startswith("warning: ") and "did you mean 'GPU:H100'?" in typo
    assert "--weight: is 'heavy'" in gcs("quota", "set", "nlp", "--weight=heavy", code=2)

    def apply(*flags):
        return gcs("quota", "apply", "-f", "-", *flags, stdin=FILE).splitlines()

    dry_run = gcs.start("quota", "apply", "-f", tmp_path / "typo.yaml", "--dry-run")
    assert "did you mean 'GPU:H100'?" in dry_run.communicate()[1]
    assert apply("--prune", "--dry-run")[2] == "removed old (dry run)"
    assert apply() == ["changed nlp", "created 007"]
    assert apply("--prune") == ["unchanged nlp", "unchanged 007", "removed old"]
    gcs("quota", "remove", "007")
    (team,) = gcs.json("quota", "list")
    assert team["quota"] == {
        "namespace": "nlp",
        "guarantee": {"GPU:H100": 4, "memory": 2**30},
        "limit": {},
        "owner_limit": {},
        "weight": 1,
        "max_time_limit": 7200,
    }


def test_a_group_that_quota_holds_back_says_so_everywhere(gcs, gcs_cluster):
    gcs_cluster.add_node({"GPU": 8}, simulated=True)
    admin = gcs_cluster.client()
    admin.set_quota("nlp", limit={"GPU": 2}, max_time_limit=3600)
    gcs.env["GCS_TOKEN"] = admin.create_token("ann", "user", namespace="nlp")
    create = "create", "--name=big", "--bundle=GPU=4"
    created = gcs(*create)
    assert "waits for capacity or quota" in created and "over quota" in created
    admin.set_quota("nlp", max_time_limit=1800)
    assert gcs(*create).startswith("unchanged big")
    assert "0: 1xGPU=4, over quota" in gcs("demand")
    assert cells(gcs("list", "--owner=ann"))[1][1:4] == ["big", "ann", "PENDING"]
    assert ["Owner", "ann"] in cells(gcs("describe", "big"))


def test_a_plan_says_how_much_other_teams_guarantees_leave(gcs, gcs_cluster):
    gcs_cluster.add_node({"GPU": 8}, simulated=True)
    for guaranteed, said in ((8, "all of it is in use"), (6, "only 2 can be had: the rest is")):
        gcs_cluster.client().set_quota("nlp", guarantee={"GPU": guaranteed})
        assert f"It needs 4 GPU, and {said}" in gcs("plan", "--bundle=GPU=4")


def test_usage_is_a_table_json_or_csv_in_which_names_stay_text(gcs, gcs_cluster):
    gcs_cluster.add_node({"GPU": 8, "CPU": 2}, {ACCELERATOR_TYPE: "H100"}, simulated=True)
    owner = '=SUM(1,"2")'
    user = gcs_cluster.client(token=gcs_cluster.client().create_token(owner, "user", namespace="-"))
    assert user.placement_group([{"GPU": 8, "CPU": 2}]).wait()

    table = cells(gcs("usage", "--since=1h", "--by=owner,model"))
    assert table[0] == ["OWNER", "MODEL", "GPU-HOURS", "CPU-HOURS"]
    assert [row[:2] for row in table[1:3]] == [[owner, "-"], [owner, "H100"]]
    user.close()
    (record,) = gcs.json("usage", "--since=2020-01-01")
    written = gcs("usage", "--by=namespace,owner", "--csv")
    assert list(csv.reader(io.StringIO(written), quoting=csv.QUOTE_NONNUMERIC)) == [
        ["namespace", "owner", "GPU_hours", "CPU_hours", "memory_GiB_hours"],
        ["'-", f"'{owner}", *(round(record["hours"][name], 6) for name in ("GPU", "CPU")), 0],
    ]
    assert gcs.json("usage", "--until=2020-01-01T09:30+01:00") == []
    assert "a duration ago" in gcs("usage", "--since=20270101", code=2)
