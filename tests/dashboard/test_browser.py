"""The dashboard as its viewers meet it, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from gcs.testing import LocalCluster
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from tests.dashboard.browser import go, link_to
from tests.dashboard.picture import gpu_cluster
from tests.dashboard.scenes import MARKUP

# The first test may have to install the browser.
pytestmark = pytest.mark.timeout(900)


def test_a_group_is_followed_from_waiting_to_removed_without_a_reload(gcs_cluster, visit):
    page, client = visit(link_to(gcs_cluster)), gcs_cluster.client()
    expect(page.get_by_text("No groups yet")).to_be_visible()
    assert "code" not in page.url

    group = client.placement_group(
        [{"GPU": 8}], name="train", fallback_options=[{"name": "small", "bundles": [{"GPU": 0.5}]}]
    )
    entry = page.locator(".group", has_text="train")
    expect(entry.locator(".badge")).to_have_text("Infeasible")
    expect(page.locator("nav .badge")).to_have_text("1")

    node = gcs_cluster.add_node({"GPU": 2}, simulated=True)
    expect(entry.locator(".badge")).to_have_text("On fallback")
    expect(entry.locator(".verdict")).to_have_text(["Fits no present nodes", "Active"])
    expect(entry.locator(".rung.active")).to_contain_text("small")
    expect(entry.locator(".reasons")).to_contain_text("needs 8 GPUs")
    expect(page.get_by_title("50% held")).to_have_count(1)
    expect(page.get_by_title(": 0% held")).to_have_count(1)

    entry.get_by_role("link", name="train").click()
    expect(page.locator("tbody")).to_contain_text("0.5 GPU")
    node.kill()
    expect(page.locator(".timeline .lost")).to_contain_text("Lost option 1 (small)")
    client.remove_placement_group(group)
    expect(page.locator("h1 .badge")).to_have_text("Removed")
    go(page, "History")
    expect(page.locator(".timeline li").first).to_contain_text("train removed")


def test_a_reservation_a_time_limit_and_a_cordon_are_shown(visit):
    with LocalCluster(starvation_after=0) as cluster:
        node, client = cluster.add_node({"GPU": 8}, simulated=True), cluster.client()
        assert client.placement_group([{"GPU": 2}], name="small").wait()
        client.placement_group([{"GPU": 8}], name="big", time_limit=5400)
        page = visit(link_to(cluster))
        page.locator(".group").get_by_role("link", name="big").click()
        expect(page.locator(".heading")).to_contain_text("Reserved nodes: ")
        expect(page.locator(".heading")).to_contain_text("In its way is small.")
        expect(page.locator(".facts")).to_contain_text("Time limit1.5 h")
        go(page, "Overview")
        page.locator(".tile").click()
        expect(page.locator(".facts")).to_contain_text("1 groupKept free for them6 GPU")
        client.cordon_node(node.id)
        expect(page.locator("h1 .badge")).to_have_text("Cordoned")


def test_a_visitor_without_a_fresh_link_is_refused(gcs_cluster, visit):
    gcs_cluster.client().placement_group([{"CPU": 1}], name="secret-plans")
    link = link_to(gcs_cluster)
    first = visit(link)
    expect(first.locator(".group")).to_contain_text("secret-plans")

    for address, cause in (
        (link.partition("code=")[0], "It takes a link"),
        (link, "has been used"),
    ):
        stranger = visit(address)
        expect(stranger.locator(".refused")).to_contain_text(cause)
        assert "secret-plans" not in stranger.content()
    stranger.goto(link_to(gcs_cluster))
    expect(stranger.locator(".group")).to_contain_text("secret-plans")

    first.reload()
    expect(first.locator(".group")).to_contain_text("secret-plans")
    assert first.context.cookies() == []
    gcs_cluster.kill_daemon()
    expect(first.get_by_role("status")).to_have_text("Not live")
    expect(first.get_by_role("alert")).to_contain_text("gcs dashboard prints its new link")


def test_markup_in_names_is_shown_as_text_on_every_screen(gcs_cluster, visit):
    client = gcs_cluster.client()
    gcs_cluster.add_node({"CPU": 1}, simulated=True)
    options = [{"name": MARKUP, "bundles": [{"CPU": 1}]}]
    group = client.placement_group([{"CPU": 2}], name="<script>", fallback_options=options)
    client.placement_group([{"CPU": 2}], name=MARKUP)
    activity = {"placement_group_ids": [group.id], "status": "LAUNCHING", "detail": MARKUP}
    kind = {"name": "<script>", "running": 1, "max": 3, "shortage": MARKUP}
    report = AutoscalerReport(name=MARKUP, options=[activity], node_types=[kind])
    client.api.report_autoscaler(report, 600).result()

    page = visit(link_to(gcs_cluster))

    def check(landmark, text):
        expect(page.get_by_role("heading", name=landmark, exact=True).first).to_be_visible()
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("main img, body script")).to_have_count(0)

    check("CPUs held", "<script>")
    page.locator(".group").get_by_role("link", name="<script>").click()
    check("Options", MARKUP)
    page.locator("tbody").get_by_role("link").click()
    check("Resources", "<script>")
    for tab, landmark in (("Demand", "Pending demand"), ("Autoscalers", "Activity")):
        go(page, tab)
        check(landmark, MARKUP)
    expect(page.locator("tbody tr").last).to_contain_text("Launching<script>")
    go(page, "History")
    check("History", MARKUP)
    page.goto(f"{page.url.partition('#')[0]}#/node?id={MARKUP}")
    check("Not found", MARKUP)


def test_ten_thousand_nodes_are_mapped_paged_and_searched(gcs_cluster, visit):
    gcs_cluster.add_nodes(9_999, {"GPU": 8}, simulated=True)
    odd = gcs_cluster.add_node({"CPU": 4}, {"rack": "r7"}, simulated=True)
    page = visit(link_to(gcs_cluster))
    expect(page.locator(".map p")).to_have_text(["GPU9,999 nodes", "CPU1 node"])
    assert page.locator("*").count() < 500
    page.get_by_label("Use of each CPU node").click(position={"x": 1, "y": 1})
    expect(page.locator(".facts")).to_contain_text(odd.id)

    go(page, "Nodes")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".pager p")).to_contain_text("50 of 10,000")
    page.get_by_role("searchbox").press_sequentially("rack=r7", delay=30)
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("searchbox")).to_have_value("rack=r7")
    expect(page.get_by_role("searchbox")).to_be_focused()


def test_the_cluster_in_the_readme_shows_what_it_is_meant_to(visit):
    with gpu_cluster() as cluster:
        badges = visit(link_to(cluster)).locator(".group .badge")
        expect(badges).to_have_text(["Waiting"] + ["On fallback"] * 2 + ["On primary"] * 4)
