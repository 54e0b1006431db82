"""Quotas and usage, through a real daemon."""

import asyncio
import math
import time
from datetime import UTC, date, datetime

import pytest

import gcs_client
from gcs.testing import LocalCluster
from gcs_client import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_protos.v1 import quota_service_pb2 as pb
from gcs_protos.v1.quota_pb2 import Quota
from tests.integration.test_backup import gcs, restore_in_place
from tests.waiting import eventually

GPU = [{"GPU": 1}]


def member(cluster, team, name):
    return cluster.client(token=cluster.client().create_token(name, "user", namespace=team))


def quotas(client):
    return {team.namespace: team.quota for team in client.quotas() if team.HasField("quota")}


@pytest.fixture(scope="module")
def admin(shared_cluster):
    shared_cluster.add_node({"GPU": 8, "licence": 1}, {ACCELERATOR_TYPE: "H100"}, simulated=True)
    return shared_cluster.client()


def test_a_team_reclaims_its_guarantee_and_the_borrowers_work_moves_to_its_fallback(gcs_cluster):
    nodes = {m: gcs_cluster.add_node({"GPU": 2}, {ACCELERATOR_TYPE: m}) for m in ("H100", "A100")}
    gcs_cluster.client().set_quota("nlp", guarantee={"GPU:H100": 2})
    ann, bob = member(gcs_cluster, "nlp", "ann"), member(gcs_cluster, "vision", "bob")
    on_h100 = {"bundles": [{"GPU": 2}], "bundle_label_selector": {ACCELERATOR_TYPE: "H100"}}

    firm = bob.placement_group(**on_h100)
    assert firm.explain().options[0].verdict == "OVER_QUOTA"
    assert "would run now if it were preemptible" in str(firm.explain())
    bob.remove_placement_group(firm)
    borrower = bob.placement_group(
        **on_h100, fallback_options=[{"bundles": GPU}], preemptible=True, priority=2_000_000_000
    )
    placements = borrower.placements()
    assert next(placements).option_index == 0
    assert ann.placement_group(**on_h100).wait(60)
    assert next(placements).bundles[0].node_id == nodes["A100"].id
    with borrower.executor() as pool:
        assert pool.submit(abs, -1).result(60) == 1
    assert "evicted by the team nlp" in str(gcs_client.history_of(borrower.table()))

    assert borrower.table().owner == "bob"
    assert {team.namespace: dict(team.held) for team in bob.quotas()} == {
        "nlp": {"GPU": 2, "GPU:H100": 2},
        "vision": {"GPU": 1, "GPU:A100": 1},
    }
    assert [(u.namespace, u.owner, u.model) for u in bob.usage(by="namespace,owner,model")] == [
        ("nlp", "", "H100"),
        ("vision", "bob", "A100"),
        ("vision", "bob", "H100"),
    ]
    with pytest.raises(PermissionDenied):
        bob.set_quota("vision", weight=100)
    with pytest.raises(PermissionDenied):
        bob.remove_quota("nlp")


@pytest.mark.parametrize("loss", ["restart", "failover", "restore"])
def test_quotas_and_usage_outlive_groups_and_the_daemon(loss, request, tmp_path):
    shared = (
        {"store": request.getfixturevalue("database"), "daemons": 2} if loss == "failover" else {}
    )
    with LocalCluster(**shared) as cluster:
        cluster.add_node({"GPU": 8}, simulated=True)
        client = cluster.client()
        client.set_quota("gone", weight=2)
        kept = client.set_quota("default", limit={"GPU": 3}, max_priority=0)
        client.remove_quota("gone")
        ended = client.placement_group([{"GPU": 1}] * 3)
        assert ended.wait()
        client.remove_placement_group(ended)
        running = client.placement_group([{"GPU": 2}], lifetime="detached")
        assert running.wait()
        moment = math.ceil(time.time())
        eventually(lambda: time.time() > moment)
        before, (team,) = client.usage(until=moment, by="owner"), client.quotas()

        if loss == "restore":
            gcs("backup", tmp_path / "backup", cluster=cluster)
            client.close()
            restore_in_place(cluster, tmp_path / "backup")
            client = cluster.client()
        else:
            cluster.kill_daemon()
            if loss == "restart":
                cluster.start_daemon()

        assert quotas(client) == {"default": kept}
        assert client.usage(until=moment, by="owner") == before and before[0].hours["GPU"] > 0
        assert client.quotas()[0].recent_share >= team.recent_share > 0
        (since,) = client.usage(moment, end := time.time())
        assert since.hours["GPU"] * 3600 == pytest.approx(2 * (end - moment), abs=0.05)
        assert client.plan([{"GPU": 2}]).options[0].verdict != "FITS_NOW"


def test_jobs_have_owners_and_keep_to_their_teams_priority_and_time_limit(admin, shared_cluster):
    admin.set_quota("lab", max_priority=1, max_time_limit=3600)
    ann, nowhere = member(shared_cluster, "lab", "ann"), [{"TPU": 1}]
    first = ann.submit("true", nowhere, name="first", priority=1)
    for later in ({}, {"after": ["first"]}, {"array": "0-1"}):
        with pytest.raises(InvalidArgument, match=r"priority: is 2, .* at most 1"):
            ann.submit("true", nowhere, priority=2, **later)
        with pytest.raises(InvalidArgument, match=r"time_limit: is 3,601 s, .* at most 3,600 s"):
            ann.submit("true", nowhere, time_limit=3601, **later)
    ann.submit("true", nowhere, name="array", array="0-1")
    groups = [group.table() for group in ann.list_placement_groups()]
    assert [(g.name, g.owner, g.policy.time_limit) for g in groups] == [
        (name, "ann", 3600) for name in ("first", "array_0", "array_1")
    ]
    first.cancel()
    first.result(60)
    admin.set_quota("lab", max_priority=0)
    with pytest.raises(InvalidArgument, match="priority: is 1"):
        ann.api.rerun_job("first").result()


def test_an_accepted_job_is_brought_within_a_quota_that_is_lowered_before_its_turn(
    admin, shared_cluster
):
    client = shared_cluster.client(namespace="lowered")
    client.submit("true", [{"TPU": 1}], name="array", array="0-1%1", priority=5, time_limit=900)
    admin.set_quota("lowered", max_priority=-1, max_time_limit=60)
    client.get_job("array_0").cancel()
    (second,) = eventually(
        lambda: [g for g in client.list_placement_groups() if g.name == "array_1"]
    )
    assert (second.table().policy.priority, second.table().policy.time_limit) == (-1, 60)


def test_a_group_that_quota_refuses_does_not_fail_other_tasks_calls(admin, shared_cluster):
    async def main():
        address, token = shared_cluster.address, shared_cluster.token
        async with gcs_client.aio.connect(address, token=token, namespace="tasks") as client:
            calls = [client.placement_group([{"TPU": 1}], priority=p) for p in (0, 11, 10)]
            first, refused, last = await asyncio.gather(*calls, return_exceptions=True)
            assert isinstance(refused, InvalidArgument) and "priority: is 11" in str(refused)
            assert await client.list_placement_groups() == [first, last]

    admin.set_quota("tasks", max_priority=10)
    asyncio.run(main())


def test_a_users_job_is_logged_under_its_own_namespace(shared_cluster):
    member(shared_cluster, "logged", "lou").submit("true", [{"TPU": 1}])
    log = (shared_cluster.log_dir / "daemon.log").read_text().splitlines()
    (line,) = (line for line in log if "SubmitJob" in line and "by='lou'" in line)
    assert "namespace='logged'" in line


def test_a_mistyped_team_or_size_gets_a_warning_also_in_a_dry_run(admin):
    admin.create_token("vic", "user", namespace="vision")

    def warnings(*teams, **terms):
        given = [Quota(namespace=team, **terms) for team in teams]
        return list(admin.api.set_quotas(given, validate_only=True).result().warnings)

    for slip in ("vison", " vision"):
        (warning,) = warnings(slip)
        assert warning.endswith("no token and no usage; did you mean 'vision'?")
    assert warnings("vision", "vision2", "chemistry") == []
    assert warnings("vision", limit={"memory": 16})[-1].endswith("16 bytes; did you mean 16Gi?")
    assert "vision" not in quotas(admin)


def test_a_namespaces_live_jobs_are_bounded_although_they_have_no_groups_yet(gcs_cluster):
    client = gcs_cluster.client()
    client.submit("true", name="first")

    def submit(array=None, command="true"):
        return client.submit(command, array=array, after=["first"])

    arrays = [submit("1-100000"), submit("1-100000"), submit("1-100000%49995")]
    submit()
    gcs_cluster.kill_daemon()
    gcs_cluster.start_daemon()
    with pytest.raises(FailedPrecondition, match="250,001 live jobs, and the limit is 250,000"):
        submit()
    gcs_cluster.client(namespace="other").submit("true")
    for array in arrays:
        array.cancel()
        array.result(60)
    large = "true " + "x" * 100_000
    for _ in range(2):
        submit("1-1000", large)
    with pytest.raises(FailedPrecondition, match="bytes of live jobs, and the limit is"):
        submit("1-1000", large)


def test_setting_a_quota_changes_only_what_is_given_and_is_logged(admin, shared_cluster):
    admin.set_quota("merged", guarantee={"gpu:H100": 4, "licence": 1}, limit={"GPU": 8}, weight=2)
    changed = admin.set_quota(
        "merged", guarantee={"GPU:H100": 6, "licence": None}, weight=None, max_priority=0
    )
    assert changed == quotas(admin)["merged"]
    assert changed == Quota(
        namespace="merged", guarantee={"GPU:H100": 6}, limit={"GPU": 8}, weight=1, max_priority=0
    )
    with pytest.raises(InvalidArgument, match="GPU is 6, which is above its limit of 5"):
        admin.set_quota("merged", limit={"GPU": 5})
    assert not admin.set_quota("merged", limit=None).limit
    log = (shared_cluster.log_dir / "daemon.log").read_text().splitlines()
    assert any("UpdateQuota" in line and "weight: 2" in line and "by=" in line for line in log)


def test_several_changes_take_effect_together_and_once(admin):
    admin.set_quota("old-team", weight=3)
    with pytest.raises(NotFound, match="'old-taem' has no quota; did you mean 'old-team'"):
        admin.api.set_quotas([Quota(namespace="new")], ["old-taem"]).result()
    with pytest.raises(InvalidArgument, match="'new' twice"):
        admin.api.set_quotas([Quota(namespace="new")], ["new"]).result()
    assert "new" not in quotas(admin)
    request = pb.SetQuotasRequest(
        request_id="r", quotas=[{"namespace": "new"}], remove=["old-team"]
    )
    admin.api.call(request, pb.SetQuotasResponse).result()
    admin.set_quota("new", weight=5)
    admin.api.call(request, pb.SetQuotasResponse).result()
    assert quotas(admin)["new"].weight == 5 and "old-team" not in quotas(admin)


@pytest.mark.parametrize(
    ("key", "warning"),
    [
        ("GPU:H10", "the GPU model 'H10'; did you mean 'GPU:H100'?"),
        ("GPU:h100", "the GPU model 'h100'; did you mean 'GPU:H100'?"),
        ("H100", "the resource 'H100'; did you mean 'GPU:H100'?"),
        ("license", "the resource 'license'; did you mean 'licence'?"),
        ("TPU", "the resource 'TPU'"),
    ],
)
def test_a_key_that_no_node_has_gets_a_warning(admin, caplog, key, warning):
    admin.set_quota("typo", limit={key: 1, "GPU:H100": 1, "licence": 1})
    admin.remove_quota("typo")
    assert caplog.messages == [f"the quota of 'typo': no node has {warning}"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.set_quota("", weight=1), "namespace: is empty"),
        (lambda c: c.set_quota("a", limits={}), "limits: is not part of a quota"),
        (lambda c: c.set_quota("a", limit=8), "limit: is 8, must be a dict"),
        (lambda c: c.set_quota("a", limit={"GPU": "8"}), "limit: GPU: is '8', must be a number"),
        (lambda c: c.set_quota("a", limit={"GPU": -1}), "limit: GPU is -1"),
        (lambda c: c.set_quota("a", limit={"GPU:": 1}), "names no model"),
        (lambda c: c.set_quota("a", weight=0), "weight: is 0"),
        (lambda c: c.set_quota("a", max_priority=2**31), "max_priority: is 2147483648"),
        (lambda c: c.usage("7d"), "since: is '7d', must be a number"),
        (lambda c: c.usage(math.nan), "since: is nan"),
        (lambda c: c.usage(2, 1), "since: is later than until"),
        (lambda c: c.usage(by=["team"]), "by: 'team' is not one of namespace, owner, model"),
    ],
)
def test_a_bad_argument_is_named(admin, call, cause):
    with pytest.raises(InvalidArgument, match=cause):
        call(admin)


def test_asyncio_has_the_same_calls_and_usage_comes_in_pages(admin, shared_cluster):
    since = {"x": datetime(2020, 1, 1, tzinfo=UTC), "y": date(2020, 1, 1)}

    async def main(team):
        address, token = shared_cluster.address, shared_cluster.token
        async with gcs_client.aio.connect(address, token=token, namespace=team) as client:
            await client.set_quota(team, limit={"licence": 0})
            group = await client.placement_group([{"licence": 1}])
            assert {t.namespace: t.waiting for t in await client.quotas()}[team] == {"licence": 1}
            await client.remove_quota(team)
            assert await group.wait(60)
            return await client.usage(since[team], namespace=team)

    assert [asyncio.run(main(team))[0].namespace for team in "xy"] == ["x", "y"]
    request, names = pb.ListUsageRequest(by=["namespace"], page_size=1), []
    while not names or request.page_token:
        page = admin.api.call(request, pb.ListUsageResponse).result()
        names.append([record.namespace for record in page.records])
        request.page_token = page.next_page_token
    assert names == [["x"], ["y"]]
