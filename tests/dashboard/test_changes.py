"""A page stays true while the cluster changes under it, or while nobody looks."""

from contextlib import closing
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from gcs.server.recovery.restore import restore
from gcs.store import SqliteStore
from gcs.testing import LocalCluster
from gcs_client import NotFound
from tests.dashboard.browser import go, link_to
from tests.dashboard.scenes import placed
from tests.integration.lan import run_isolated
from tests.waiting import eventually

# The first test may have to install the browser.
pytestmark = pytest.mark.timeout(900)


def test_history_has_what_happened_while_nobody_looked_and_filters_it(visit):
    with LocalCluster(retention=0) as cluster:
        client, node = cluster.client(), cluster.add_node({"GPU": 1}, simulated=True)
        olga = cluster.client(token=client.create_token("olga", "admin"))
        low = placed(client.placement_group([{"GPU": 1}], name="low", preemptible=True))
        placed(client.placement_group([{"GPU": 1}], name="high", priority=1))
        olga.remove_placement_group(low)
        eventually(lambda: isinstance(client.api.get_group(low.id).exception(), NotFound))

        page = visit(link_to(cluster))
        go(page, "History")
        entries = page.locator(".timeline li")
        expect(entries).to_have_count(7)
        soon = f"{datetime.now() + timedelta(hours=1):%Y-%m-%dT%H:%M}"
        for label, text, count in (
            ("Person", "olga", 1),
            ("Node", node.id[:8], 4),
            ("Group or job", "low", 4),
            ("From", soon, 0),
            ("Until", "2020-01-01T00:00", 0),
        ):
            page.get_by_label(label, exact=True).fill(text)
            expect(entries).to_have_count(count)
            page.get_by_label(label, exact=True).fill("")
            expect(entries).to_have_count(7)
        page.get_by_label("Kind").select_option("evicted")
        expect(entries).to_have_count(1)
        expect(entries).to_contain_text("low gave up option 0: evicted by high")
        entries.get_by_role("link", name="low").click()
        expect(page.locator("main")).to_contain_text("Its record is no longer kept")
        expect(entries.first).to_contain_text("the admin token 'olga' asked for its removal")


def test_a_focused_row_keeps_its_focus_and_a_restore_shows_the_quarantine(gcs_cluster, visit):
    gcs_cluster.add_node({"CPU": 1}, simulated=True)
    with gcs_cluster.client() as client:
        client.placement_group([{"CPU": 1}], name="older")
        page = visit(link_to(gcs_cluster))
        go(page, "Groups")
        expect(page).to_have_title("Groups · gcs")
        page.get_by_role("link", name="older").focus()
        client.placement_group([{"CPU": 1}], name="newer")
        expect(page.locator(".group h3")).to_have_text(["newer", "older"])
        page.keyboard.press("Enter")
        expect(page.locator("h1 .name")).to_have_text("older")
        backup = client.api.take_backup().result()

    gcs_cluster.kill_daemon()
    for file in gcs_cluster.data_dir.glob("gcs.db*"):
        file.unlink()
    with closing(SqliteStore(gcs_cluster.data_dir / "gcs.db")) as store:
        restore(backup, store)
    gcs_cluster.start_daemon()
    expect(visit(link_to(gcs_cluster)).locator(".tile")).to_contain_text("Quarantined")


def test_an_open_page_follows_a_failover(database, alone, visit):
    with LocalCluster(store=database, daemons=2) as cluster:
        client = cluster.client()
        client.placement_group([{"CPU": 1}], name="before")
        page = visit(alone.start("dashboard", env=cluster.env).stdout.readline().strip())
        expect(page.locator(".group h3")).to_have_text(["before"])
        cluster.kill_daemon()
        client.placement_group([{"CPU": 1}], name="after")
        expect(page.locator(".group h3")).to_have_text(["before", "after"])
        expect(page.locator(".timeline p")).to_have_text(["after created", "before created"])
        expect(page.get_by_role("status")).to_have_text("Live")


def test_the_command_shows_a_cluster_from_another_machine(browser, tmp_path):
    """`browser` installs one, which the machines could not."""
    assert run_isolated("remote_dashboard", tmp_path) == "far-away\n"
