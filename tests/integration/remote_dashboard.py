"""Runs a browser and `gcs dashboard` on one machine, and their daemon on another."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import gcs_client
from gcs_common.transport.local import Credentials
from tests.dashboard.browser import chromium
from tests.integration.lan import Lan

ADDRESS = "10.9.0.2:7420"


def main(folder, lan):
    server = f"exec gcs server --listen={ADDRESS} --data-dir={folder} --no-local"
    lan.start([*lan.machine(2), server], stdout=subprocess.PIPE).stdout.readline()
    with gcs_client.connect(ADDRESS, token=Credentials.read(folder).token) as admin:
        token = admin.create_token("ann", "user")
        admin.placement_group([{"CPU": 1}], name="far-away")
        command = ["gcs", "dashboard", f"--address={ADDRESS}", f"--token={token}"]
        link = lan.start(command, stdout=subprocess.PIPE).stdout.readline().strip()
        with chromium() as browser:
            page = browser.new_page()
            page.goto(link)
            print(page.locator(".group h3").inner_text(timeout=60_000))


if __name__ == "__main__":
    with ExitStack() as cleanup:
        main(Path(sys.argv[1]) / "data", Lan(cleanup))
