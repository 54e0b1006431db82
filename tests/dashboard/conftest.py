import pytest
from playwright.sync_api import expect

from tests.cli.conftest import alone as alone
from tests.dashboard import scenes
from tests.dashboard.browser import chromium

expect.set_options(timeout=60_000)


# Playwright keeps an event loop running in this thread, which other modules' tests must not meet.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def troubled():
    with scenes.troubled() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def large():
    with scenes.large() as cluster:
        yield cluster


@pytest.fixture
def visit(browser):
    """Opens a link in a new profile. No page may fail, break its policy, or ask another origin."""
    contexts, faults = [], []

    def open_link(link, **profile):
        origin = link.partition("/#")[0] + "/"
        contexts.append(browser.new_context(**profile))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent))
        page.goto(link)
        return page

    yield open_link
    for context in contexts:
        context.close()
    assert not faults
