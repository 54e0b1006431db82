"""The API that any autoscaler stands on, against a real daemon."""

import grpc
import pytest

from gcs_common.model.errors import InvalidArgument, PermissionDenied
from gcs_common.transport.target import Target
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from gcs_protos.v1.autoscaler_service_pb2 import (
    PollClusterRequest,
    ReportAutoscalerRequest,
    ReportAutoscalerResponse,
)
from gcs_protos.v1.autoscaler_service_pb2_grpc import AutoscalerServiceStub
from tests.waiting import eventually


def test_a_view_is_versioned_and_a_long_poll_wakes_on_each_kind_of_change(gcs_cluster):
    client = gcs_cluster.client()
    view = client.api.poll_cluster().result()

    def after(change):
        nonlocal view
        waiting = client.api.poll_cluster(view.version, 60)
        client.nodes()  # Calls start in order, so the poll has arrived.
        assert not waiting.done()
        made = change()
        assert waiting.result(30).version > view.version
        view = client.api.poll_cluster().result()
        return made

    node = after(lambda: gcs_cluster.add_node({"CPU": 1}, simulated=True))
    assert view.time >= view.nodes[0].idle_since > 0
    options = [{"bundles": [{"CPU": 2}]}]
    group = after(lambda: client.placement_group([{"GPU": 1}], fallback_options=options))
    assert [len(request.options) for request in view.requests] == [2]
    after(lambda: client.drain_node(node.id, only_if_idle=True))
    assert view.nodes[0].HasField("drain_deadline")
    for wait in (0, 0.01):
        same = client.api.poll_cluster(view.version, wait).result()
        assert (same.version, len(same.requests), len(same.nodes)) == (view.version, 0, 0)
    after(lambda: client.remove_placement_group(group))
    assert not view.requests

    gcs_cluster.kill_daemon()
    waiting = client.api.poll_cluster(view.version, 60)
    gcs_cluster.start_daemon()
    assert waiting.result(30).version > view.version
    assert waiting.result().cluster_id == view.cluster_id != ""


def test_a_report_ends_patience_wakes_polls_and_can_be_read_back(gcs_cluster):
    client = gcs_cluster.client()
    options = [{"bundles": [{"CPU": 2}]}]
    group = client.placement_group([{"GPU": 1}], fallback_options=options, fallback_after=3600)
    view = client.api.poll_cluster().result()
    waiting = client.api.poll_cluster(view.version, 60)
    remark = {"placement_group_ids": [group.id, "gone"], "status": "UNOBTAINABLE", "detail": "no"}
    report = AutoscalerReport(name="a", options=[remark], node_types=[{"name": "t", "max": 4}])
    client.api.report_autoscaler(report).result()
    assert waiting.result(30).requests[0].allowed_options == [0, 1]
    assert "The autoscaler 'a' cannot get it: no." in str(group.explain())
    (status,) = client.api.list_autoscalers().result()
    assert (status.report, round(status.expire_time - status.report_time)) == (report, 60)

    client.api.report_autoscaler(report, 0.01).result()
    eventually(lambda: not client.api.list_autoscalers().result())
    assert client.pending_resource_requests()[0].allowed_options == [0]


def test_a_view_of_many_messages_reaches_a_default_channel_whole(gcs_cluster):
    client = gcs_cluster.client()
    wide = {"bundles": [{"CPU": 9}], "metadata": {f"k{i}": "x" * 4000 for i in range(8)}}
    groups = client.placement_groups([{"bundles": [{"GPU": 1}], "fallback_options": [wide]}] * 250)
    gcs_cluster.add_nodes(3, {"CPU": 1}, simulated=True)
    target = Target.discover(gcs_cluster.address, gcs_cluster.token)
    credentials = grpc.ssl_channel_credentials(target.token.root_pem)
    with grpc.secure_channel(gcs_cluster.address, credentials) as channel:
        stub = AutoscalerServiceStub(channel)
        parts = list(stub.PollCluster(PollClusterRequest(), metadata=target.metadata))
    assert len(parts) > 2
    assert len({(part.version, part.time) for part in parts}) == 1
    ids = [group.id for group in groups]
    assert [request.placement_group_id for part in parts for request in part.requests] == ids
    view = client.api.poll_cluster().result()
    assert ([request.placement_group_id for request in view.requests], len(view.nodes)) == (ids, 3)


def test_a_plan_counts_hypothetical_nodes_and_leaves_none_behind(gcs_cluster):
    client = gcs_cluster.client()
    gcs_cluster.add_node({"GPU": 8}, {"zone": "a"}, simulated=True)
    node = {"resources": {"GPU": 8}, "labels": {"zone": "a"}}

    def verdict(*nodes):
        selector = {"bundle_label_selector": {"zone": "a"}}
        plan = client.plan([{"GPU": 8}] * 3, hypothetical_nodes=nodes, **selector)
        return plan.options[0].verdict

    assert verdict(node, node) == "FITS_NOW"
    assert verdict(node, {**node, "labels": {"zone": "b"}}) == "INFEASIBLE"
    with pytest.raises(InvalidArgument, match=r"hypothetical_nodes\[1\].resources: GPU is -1"):
        verdict(node, {"resources": {"GPU": -1}})
    with pytest.raises(InvalidArgument, match="1,001 nodes"):
        verdict(*[node] * 1001)
    assert verdict() == "INFEASIBLE"
    assert client.placement_group([{"GPU": 8}] * 3).table().infeasible


def test_bad_calls_are_refused(gcs_cluster):
    admin = gcs_cluster.client()
    for report, ttl, cause in [
        ({}, 1, "report.name: is empty"),
        ({"name": "a"}, float("nan"), "ttl_seconds: is nan"),
        ({"name": "a", "options": [{}]}, 1, r"options\[0\].status: is 0"),
        ({"name": "a", "options": [{"status": 1, "detail": "a\nb"}]}, 1, "not printable"),
        ({"name": "a", "options": [{"placement_group_ids": ["x"] * 10_001}]}, 1, "10,001"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            admin.api.report_autoscaler(AutoscalerReport(**report), ttl).result()
    with pytest.raises(InvalidArgument, match="wait_seconds: is 61"):
        admin.api.poll_cluster(0, 61).result()
    user = gcs_cluster.client(token=admin.create_token("u", "user"))
    with pytest.raises(PermissionDenied):
        user.api.poll_cluster().result()


def test_a_report_that_is_only_validated_changes_nothing(client):
    request = ReportAutoscalerRequest(report=AutoscalerReport(name="dry"), validate_only=True)
    client.api.call(request, ReportAutoscalerResponse).result()
    assert client.api.list_autoscalers().result() == []
