"""What an open dashboard and a scrape cost a large cluster, and how fast each answers."""

import json
import re
import time
from collections.abc import Iterator
from functools import partial
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from benchmarks.fleet import fleet, helper_process
from benchmarks.harness import Form, Row, alternate, seconds
from benchmarks.scale import GROUPS_PER_NODE, NODE, bystander_latency, populate
from gcs.dashboard.passes import FOLDER, Passes
from gcs.testing import LocalCluster

SCREENS = ("overview", "groups?q=7f", "nodes?q=rack", "teams", "history", "history?group=a*")


def fetch(url: str, secret: str, method: str = "GET") -> bytes:
    request = Request(url, headers={"Authorization": f"Bearer {secret}"}, method=method)
    with build_opener(ProxyHandler({})).open(request) as response:
        return response.read()


def watch(url: str, secret: str, times: int) -> None:
    """Ask once a second, as the page does. The first answers may be that it is still loading."""
    while times:
        try:
            fetch(url, secret)
            times -= 1
        except HTTPError as error:
            if error.code != 503:
                raise
        time.sleep(1)


def measure(form: Form) -> Iterator[Row]:
    size, times = form.pick(10, 1_000, 10_000), form.pick(1, 2, 30)
    held = f"{size:,} nodes holding {size * GROUPS_PER_NODE:,} groups"
    with (
        LocalCluster(metrics_listen="http://127.0.0.1:0") as cluster,
        fleet(cluster) as nodes,
        helper_process() as viewer,
    ):
        nodes.add(size, NODE)
        populate(cluster.client(), size * GROUPS_PER_NODE)
        bystander, daemon = cluster.client(namespace="other"), psutil.Process(cluster.daemon_pid)
        site, code = Passes(cluster.data_dir / FOLDER).link().split("/#code=")
        session = json.loads(fetch(f"{site}/api/session", code, "POST"))["session"]
        log = (cluster.log_dir / "daemon.log").read_text()
        metrics = re.findall(r"http://\S+/metrics", log)[0]

        def run(*work: object) -> None:
            viewer.submit(*work).result()

        overview = partial(run, watch, f"{site}/api/overview", session)
        run(watch, metrics, cluster.token, 0)
        for name, disturb in {
            "nobody looks": partial(time.sleep, times),
            "the dashboard loads": partial(overview, 1),
            "the dashboard is open": partial(overview, times),
            "metrics are scraped each second": partial(run, watch, metrics, cluster.token, times),
        }.items():
            latency = bystander_latency(bystander, disturb)
            yield Row(f"Others' 99th percentile while {name}; {held}", "ms", [latency], target=100)
        daemon.cpu_percent()
        overview(times)
        yield Row("Daemon's CPU while the dashboard is open", "% of a core", [daemon.cpu_percent()])
        (process,) = daemon.children()
        yield Row("Memory of the dashboard's process", "MB", [process.memory_info().rss / 1e6])
        reads = {f"Dashboard's {screen}": (f"{site}/api/{screen}", session) for screen in SCREENS}
        for name, arguments in {**reads, "A scrape": (metrics, cluster.token)}.items():
            (taken,) = alternate(form.rounds, partial(seconds, partial(fetch, *arguments)))
            yield Row(name, "ms", [1000 * each for each in taken])
