"""Takes the README's picture, of simulated GPU nodes: `python -m tests.dashboard.picture`."""

from contextlib import closing, contextmanager
from pathlib import Path

from gcs import logs
from gcs.testing import LocalCluster
from gcs.testing.simulated import SimulatedAgent
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.transport.target import Target
from tests.dashboard.browser import chromium, link_to

PICTURE = Path(__file__).parents[2] / "docs/images/dashboard.png"
MACHINES = {"H100": (4, 8), "A100": (5, 8), "L40S": (3, 4)}
"""How many nodes there are of each model, and how many GPUs each has."""


def option(name, count, gpus, model, **more):
    return {
        "name": name,
        "bundles": [{"GPU": gpus, "CPU": 12 * gpus, "memory": int(96 * gpus) << 30}] * count,
        "bundle_label_selector": {ACCELERATOR_TYPE: model},
        **more,
    }


def ask(client, name, primary, *fallbacks):
    return client.placement_group(**primary | {"name": name}, fallback_options=fallbacks)


@contextmanager
def gpu_cluster():
    with (
        LocalCluster() as cluster,
        closing(SimulatedAgent(Target.discover(cluster.address, cluster.token))) as agent,
    ):
        for model, (count, gpus) in MACHINES.items():
            resources = {"GPU": gpus, "CPU": 16 * gpus, "memory": 128 * gpus << 30}
            for index in range(count):
                labels = {ACCELERATOR_TYPE: model, "zone": f"us-east-1{'ab'[index % 2]}"}
                agent.add_nodes(1, resources, labels, f"{model.lower()}-{index + 1:02}")
        client = cluster.client()
        half, wide = option("half", 3, 4, "H100"), option("wide", 7, 4, "A100")
        slow, cheap = option("slow", 3, 4, "L40S"), option("cheap", 4, 1, "L40S")
        placed = [
            ask(client, "pretrain-70b", option("", 3, 8, "H100"), half),
            ask(client, "embeddings", option("", 7, 0.5, "L40S")),
            ask(client, "reward-model", option("", 1, 6, "H100")),
            ask(client, "notebooks", option("", 5, 0.25, "L40S")),
            ask(client, "finetune-13b", option("", 2, 8, "H100"), wide, slow),
            ask(client, "eval-suite", option("", 4, 1, "H100"), cheap),
        ]
        assert all(group.wait() for group in placed)
        ask(client, "rl-rollouts", option("", 6, 8, "H100"), option("smaller", 2, 8, "A100"))
        yield cluster


def main():
    logs.configure(logs.LogFormat.CONSOLE, logs.LogLevel.ERROR)
    with gpu_cluster() as cluster, chromium() as browser:
        page = browser.new_page(viewport={"width": 1340, "height": 764})
        page.goto(link_to(cluster))
        page.locator(".group", has_text="rl-rollouts").locator(".fits_later").wait_for()
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
