"""Each screen says what is so, and what the command line says, to admins and to users."""

import re
import signal

import pytest
from playwright.sync_api import expect

from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport
from tests.cli.conftest import Command
from tests.dashboard.browser import go, link_to, open_view
from tests.dashboard.scenes import MARKUP
from tests.dashboard.visitor import Visitor
from tests.waiting import eventually

# The first test may have to install the browser.
pytestmark = pytest.mark.timeout(900)

TABS = ("Overview", "Jobs", "Groups", "Demand", "Nodes", "Teams", "Autoscalers", "History")


@pytest.fixture
def page(visit, troubled):
    return visit(link_to(troubled))


@pytest.fixture
def link_for(troubled, alone):
    """Serves the dashboard under a token."""

    def link_for(token):
        command = alone.start("dashboard", env=troubled.env | {"GCS_TOKEN": token})
        return command.stdout.readline().strip()

    return link_for


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def search(page, text, label="Search"):
    page.get_by_label(label, exact=True).fill(text)


@pytest.mark.parametrize("role", ["admin", "user"])
def test_the_dashboard_and_the_command_line_agree(troubled, link_for, tmp_path, role):
    token = troubled.user if role == "user" else troubled.token
    see = Visitor(link_for(token)).see
    gcs = Command(tmp_path, troubled.env | {"GCS_TOKEN": token})

    def short(items):
        return [item["id"][:8] for item in items]

    listed = gcs("list", "-Aq", "--search=R", "--standing=trouble", "--standing=waiting").split()
    shown = [see(f"groups?q=R&standing={each}")["groups"] for each in ("trouble", "waiting")]
    assert all(shown) and sorted(listed) == sorted(g["id"] for part in shown for g in part)

    status = gcs("status").partition("Groups: ")[2].partition("Pending demand")[0]
    first = [(group["id"][:8], group["state"]) for group in see("overview")["groups"]]
    assert re.findall(r" ([0-9a-f]{8}) .* ([A-Z]{6,}) ", status) == first

    queue = [(r["placement_group_id"], r["place"]) for r in gcs.json("demand")]
    assert [(g["id"], g["place"]) for g in see("demand")["groups"]] == queue[:25]
    client = troubled.client(token=token)
    for group_id, place in queue[-3:]:
        assert client.api.explain_group(group_id).result().place_in_queue == place

    states = [(node["id"][:8], node["state"].upper()) for node in see("nodes")["nodes"]]
    assert re.findall(r"(?m)^([0-9a-f]{8}) +\S+ +([A-Z]+)", gcs("nodes")) == states
    node = see(f"node?id={troubled.ids['real']}")
    described = gcs("nodes", troubled.ids["real"])
    assert bool(node["hidden"]) == ("may not see them" in described) == (role == "user")
    assert bool(re.search("Claimed by +urgent", described)) == (role == "admin")

    assert short(see("jobs")["jobs"]) == [id_[:8] for id_ in gcs("jobs", "-Aq").split()[::-1]]
    logged = [event["description"] for event in gcs.json("events", "--limit=25")]
    assert [event["text"] for event in see("history")["events"]] == logged[::-1]


def test_the_overview_has_trouble_first_small_amounts_and_a_node_with_nothing(page):
    entries = page.locator(".group .who")
    expect(entries.nth(1)).to_contain_text("deafStopping for eviction")
    expect(entries.nth(0)).to_contain_text("nlp/pairRepairing")
    expect(page.locator(".rung.active.trouble")).to_have_count(2)
    expect(card(page, "Memory held")).to_contain_text("48 GiB / 1 TiB")
    expect(page.locator(".tile", has_text="bare")).to_contain_text("No resources")
    expect(page.locator(".tile", has_text="emptied")).to_contain_text("Drained")


def test_a_user_sees_its_true_place_and_is_told_what_is_hidden(troubled, link_for, visit):
    page = visit(link_for(troubled.user))
    go(page, "Demand")
    places = ["807. nlp/run-42", "809. nlp/rising"]
    expect(page.locator(".group h3", has_not_text="pair")).to_have_text(places)
    expect(page.locator(".group", has_text="rising")).to_contain_text("waits to move")
    go(page, "Autoscalers")
    expect(page.locator(".empty")).to_have_text("Autoscalers are hidden from this token.")
    open_view(page, f"node?id={troubled.ids['large']}")
    expect(card(page, "Bundles").locator(".empty")).to_contain_text("may not see them")
    open_view(page, f"node?id={troubled.ids['bare']}")
    expect(card(page, "Bundles").locator(".empty")).to_have_text("No bundles are held.")
    go(page, "Jobs")
    expect(page.locator("tbody .name")).to_have_text(["nlp/train"])
    open_view(page, f"job?id={troubled.client().get_job('deaf').id}")
    expect(card(page, "Hidden")).to_contain_text("good for the namespace 'nlp' alone")


def test_an_empty_list_says_what_is_hidden_from_the_token(troubled, link_for, visit):
    admin = troubled.client()
    page = visit(link_for(admin.create_token("newcomer", "user", namespace="new")))
    hidden = "Other namespaces are hidden from this token."
    none = f"This namespace has no %ss. {hidden}"
    expect(page.locator(".empty")).to_have_text([none % "group", none % "event"])
    for view, said in (
        ("jobs", none % "job"),
        ("groups", none % "group"),
        ("demand", none % "waiting group"),
        ("history", none % "event"),
        ("groups?namespace=nlp", f"No group matches. {hidden}"),
    ):
        open_view(page, view)
        expect(page.locator(".empty")).to_have_text([said])

    page = visit(link_for(admin.create_token("scaler", "autoscaler")))
    go(page, "Jobs")
    expect(card(page, "Jobs")).to_contain_text("may not call ListJobs")
    open_view(page, f"node?id={troubled.ids['dead']}")
    expect(page.locator("h1 .badge")).to_have_text("Dead")


def test_a_page_that_is_refused_says_why_and_is_live(page):
    expect(page.get_by_role("status")).to_have_text("Live")
    # The node is alive, so it must not be shown as one whose record has gone.
    for view, title in (("node?id=large", "Not found"), ("groups?page=0", "Bad address")):
        open_view(page, view)
        page.reload()
        expect(card(page, title)).to_be_visible()
        expect(page.get_by_role("status")).to_have_text("Live")


def test_a_search_finds_what_is_visible_with_true_counts_or_says_that_nothing_matches(page):
    go(page, "Groups")
    search(page, "42")
    # Of 800 ids, some 70 hold these digits.
    names = [f"w{i}" for i in range(803, 0, -1) if "42" in str(i)]
    expect(page.locator(".group h3")).to_have_text(["nlp/run-42", *names])
    expect(page.locator(".choices a").first).to_have_text(f"All{len(names) + 1}")
    page.get_by_label("Namespace").select_option("nlp")
    expect(page.locator(".choices .faint")).to_have_text(["1", "0", "1", "0", "0", "0"])

    for tab, label, noun in (
        ("Demand", "Search", "waiting group"),
        ("Groups", "Search", "group"),
        ("Jobs", "Search", "job"),
        ("History", "Person", "event"),
        ("Nodes", "Search", "node"),
    ):
        go(page, tab)
        expect(page).to_have_title(f"{tab} · gcs")
        search(page, "nobody", label)
        expect(page.locator(".empty")).to_have_text(f"No {noun} matches.")
    search(page, "zone=in(a")
    expect(page.locator(".empty")).to_contain_text("is none of v, !v")


def test_nodes_show_health_measured_use_and_who_has_them(troubled, page):
    go(page, "Nodes")
    row = page.locator("tbody tr")
    expect(row.filter(has_text="sick")).to_contain_text("UnhealthyThe health check fails: the disk")
    expect(row.filter(has_text="measured")).to_contain_text("Reserved by 1 group1 / 250%")
    page.get_by_role("link", name="measured").click()
    expect(card(page, "GPUs").locator("tbody tr").first).to_contain_text("90%8 GiB / 80 GiB")
    expect(card(page, "Bundles").locator("td:first-child")).to_have_text(["half", "whole Reserved"])
    open_view(page, f"node?id={troubled.ids['real']}")
    expect(card(page, "Bundles")).to_contain_text("urgent Claimed for a move")
    open_view(page, f"node?id={troubled.ids['dead']}")
    expect(card(page, "Its groups")).to_contain_text("nlp/pairRepairingLost 1 of the 2 bundles")


def test_a_fourth_kind_of_bundle_is_a_click_away(page):
    open_view(page, "groups?q=run-42")
    page.get_by_role("link", name="+ 1 more bundle").click()
    expect(card(page, "Options").locator(".shape")).to_contain_text("+ 1 × (4 TPU)")  # noqa: RUF001


def test_a_job_has_its_attempts_its_ranks_and_its_output_as_text(troubled, page, link_for, visit):
    go(page, "Jobs")
    expect(page.locator("tbody tr", has_text="deaf").locator(".badge")).to_have_text("Running")
    page.get_by_role("link", name="train").click()
    expect(card(page, "Attempts").locator(".badge")).to_have_text(["Succeeded", "Failed"])
    page.get_by_role("link", name="#0").click()
    expect(card(page, "Ranks").locator("tbody tr").last).to_contain_text("Failed: ")
    page.get_by_role("link", name="Show all").click()
    expect(card(page, "Ranks")).to_contain_text("Of attempt 1")
    card(page, "Ranks").get_by_role("link", name="1", exact=True).click()
    expect(page.locator(".log p:not(.remark) samp")).to_have_text([f"rank 1 says {MARKUP}", "100%"])
    expect(page.locator("main img")).to_have_count(0)

    reader = visit(link_for(troubled.reader))
    expect(reader.get_by_role("status")).to_have_text("Live")
    open_view(reader, page.url.partition("#/")[2])
    expect(card(reader, "Output")).to_contain_text("hidden from this token")
    assert "rank 1 says" not in reader.content()


def test_a_jobs_output_is_live(troubled, page, tmp_path):
    script = f"echo one; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo two"
    job = troubled.client(namespace="live").submit(["sh", "-c", script])
    expect(page.get_by_role("status")).to_have_text("Live")
    open_view(page, f"job?id={job.id}")
    lines = page.locator(".log p:not(.remark) samp")
    expect(lines).to_have_text(["one"])
    (tmp_path / "go").touch()
    expect(lines).to_have_text(["one", "two"])
    expect(page.locator("h1 .badge")).to_have_text("Succeeded")


def test_a_group_leads_to_its_job_whose_output_holds_still_for_a_reader(troubled, page, tmp_path):
    script = f"seq 500; until [ -e {tmp_path}/go ]; do sleep 0.1; done; seq 501 1000"
    job = troubled.client(namespace="live").submit(["sh", "-c", script], name="counter")
    expect(page.get_by_role("status")).to_have_text("Live")
    open_view(page, f"group?id={job.id}")
    page.locator(".facts").get_by_role("link", name="counter").click()
    last = page.locator(".log p:not(.remark) samp").last
    expect(last).to_have_text("500")
    page.locator(".log").evaluate("log => log.scrollTo(0, -1000)")
    (tmp_path / "go").touch()
    expect(card(page, "Output")).to_contain_text("Scroll to the end for newer lines.")
    expect(last).to_have_text("500")
    page.locator(".log").evaluate("log => log.scrollTo(0, 0)")
    expect(last).to_have_text("1000")


def test_a_shared_view_the_search_and_the_scroll_are_kept(troubled, visit):
    link = link_to(troubled)
    page = visit(f"{link.partition('#')[0]}#/groups?q=w1")
    expect(page.locator(".refused")).to_be_visible()
    page.goto(link)
    expect(page.get_by_label("Search")).to_have_value("w1")

    page.locator(".group h3 a").last.scroll_into_view_if_needed()
    assert (depth := page.evaluate("scrollY")) > 0
    page.locator(".group h3 a").last.click()
    expect(card(page, "Options")).to_be_visible()
    page.go_back()
    expect(page.locator(".group")).to_have_count(25)
    assert page.evaluate("scrollY") == depth

    page.get_by_role("link", name="Waiting", exact=False).last.click()
    search(page, "w802")
    expect(page.locator(".group")).to_have_count(1)
    page.go_back()
    expect(page.get_by_label("Search")).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("w1")


def test_every_screen_can_be_reached_and_fits_on_a_phone(troubled, visit):
    troubled.client().api.report_autoscaler(AutoscalerReport(name="long" * 25), 600).result()
    page = visit(link_to(troubled), viewport={"width": 390, "height": 800})
    for tab in TABS:
        expect(page.locator("nav").get_by_role("link", name=tab)).to_be_in_viewport(ratio=1)
        go(page, tab)
        expect(page).to_have_title(f"{tab} · gcs")
        expect(page.get_by_role("status")).to_have_text("Live")
        assert page.evaluate("document.documentElement.scrollWidth") == 390, tab


def test_a_server_that_stalls_is_not_live(troubled, alone, visit):
    command = alone.start("dashboard", env=troubled.env)
    page = visit(command.stdout.readline().strip())
    expect(page.get_by_role("status")).to_have_text("Live")
    command.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("status")).to_have_text("Not live")
    command.send_signal(signal.SIGCONT)
    expect(page.get_by_role("status")).to_have_text("Live")


def test_labels_are_selectors_and_whole_free_gpus_can_be_found(large, visit, alone):
    page = visit(link_to(large))
    go(page, "Nodes")
    search(page, "zone=zone-1")
    expect(page.locator(".pager p")).to_contain_text("25 of 40")
    ids = [node["node_id"][:8] for node in alone.json("nodes", "-lzone=zone-1", env=large.env)]
    expect(page.locator("tbody code")).to_have_text(ids[:25])
    search(page, "h100 zone=in(zone-1, zone-2)")
    expect(page.locator(".pager p")).to_contain_text("25 of 80")

    expect(card(page, "Whole H100 GPUs free")).to_contain_text("2 of 3,840")
    card(page, "Whole H100 GPUs free").click()
    (free,) = alone.json("nodes", "--search=H100", "--free-gpus=1", env=large.env)
    expect(page.locator("tbody code")).to_have_text([free["node_id"][:8]])


def test_the_26th_launch_is_on_the_next_page(large, visit):
    page = visit(link_to(large))
    go(page, "Autoscalers")
    page.get_by_role("link", name="Next").click()
    expect(card(page, "Activity").locator("td:nth-child(4)")).to_have_text(["launch 26"])


def test_teams_have_guarantee_use_and_borrowing_by_model_and_a_plot(large, visit, alone):
    page = visit(link_to(large))
    go(page, "Teams")
    rows = card(page, "Teams").locator("tbody tr", has_text="GPU:H100")
    expect(rows.first.locator("td")).to_contain_text(["3,000", "3,200", "200"])
    expect(rows.last.locator("td")).to_contain_text(["800", "637.5", "0"])
    # It is guaranteed H100s, and no GPUs of any model.
    any_model = card(page, "Teams").locator("tbody tr", has_text="vision").locator("td")
    limits = "1,000900 for each owner"
    expect(any_model).to_have_text(["vision", "GPU", "–", "637.5", "0", limits, "–"])  # noqa: RUF001
    listed = alone("quota", "list", env=large.env)
    assert re.search(r"vision +GPU +- +1000 +900 +637.5 ", listed)
    assert re.search(r"GPU:H100 +3000 +- +- +3200 +200 ", listed)

    page.get_by_role("link", name="Hour").click()
    expect(page.locator(".column")).to_have_count(30)
    expect(page.locator(".plot .legend span")).to_have_text(["nlp", "vision"])
    see = Visitor(link_to(large)).see

    def plotted_as_used():
        plot = (data := see("teams?period=hour&of=GPU:H100"))["plot"]
        *whole, last = plot["series"][0]["held"]
        until = int(data["now"])
        seconds = sum(whole) * 120 + last * (until - plot["start"] - 29 * 120)
        (used,) = large.client().usage(until=until, namespace="nlp")
        return seconds == pytest.approx(used.hours["GPU"] * 3600)

    eventually(plotted_as_used)
    page.get_by_label("Resource").select_option("GPU:A100")
    expect(card(page, "Usage")).to_contain_text("No team held any GPU:A100")
