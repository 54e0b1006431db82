"""Headless Chromium, and links for it to open."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from gcs.dashboard.passes import FOLDER, Passes
from tests.programs import from_debian


def link_to(cluster):
    return Passes(cluster.data_dir / FOLDER).link()


def go(page, tab):
    page.locator("nav").get_by_role("link", name=tab).click()


def open_view(page, view):
    page.goto(f"{page.url.partition('#')[0]}#/{view}")


@contextmanager
def chromium():
    names = ["chromium", "chromium-browser", "google-chrome"]
    program = from_debian(names, ["chromium", "fonts-inter"])
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        with playwright.chromium.launch(executable_path=program, args=flags) as browser:
            yield browser
