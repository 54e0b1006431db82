"""The main job, on real processes: a group takes its best option, loses it, and falls back.

Then a team borrows another's GPUs, and moves to its fallback when they are reclaimed.
"""

import os

from rich.console import Console

import gcs_client
from gcs.testing import LocalCluster
from gcs_client import PlacementGroupTableData

TYPE = "ray.io/accelerator-type"
REQUEST = {
    "bundles": [{"GPU": 8, "CPU": 32}],
    "bundle_label_selector": {TYPE: "H100"},
    "fallback_options": [
        {
            "bundles": [{"GPU": 4, "CPU": 16}] * 4,
            "bundle_label_selector": {TYPE: "in(A100,L40S)"},
            "strategy": "SPREAD",
        }
    ],
}

console = Console(highlight=False, markup=False, soft_wrap=True)


def step(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def say(text: str) -> None:
    console.print(f"   {text}")


def show(group: gcs_client.PlacementGroup, names: dict[str, str]) -> None:
    table = group.table()
    state = PlacementGroupTableData.State.Name(table.state)
    option = table.active_option_index if table.HasField("active_option_index") else None
    nodes = [names[bundle.node_id] for bundle in table.bundles]
    say(f"{table.name}: {state}, option {option}, epoch {table.epoch}, bundles on {nodes}")


def whereabouts(task: int) -> str:
    context, gpus = gcs_client.context(), os.environ["CUDA_VISIBLE_DEVICES"]
    return f"task {task}: option {context.option_index}, bundle {context.bundle_index}, GPUs {gpus}"


def run_tasks(group: gcs_client.PlacementGroup) -> None:
    with group.executor(resources={"GPU": 4}) as pool:
        for line in pool.map(whereabouts, range(2)):
            say(line)


def share_between_teams(cluster: LocalCluster, names: dict[str, str]) -> None:
    step("7. Clear the cluster. Guarantee the H100s to the team nlp. The team vision borrows them.")
    admin = cluster.client()
    admin.remove_placement_groups(admin.list_placement_groups())
    admin.set_quota("nlp", guarantee={"GPU:H100": 8})
    vision, nlp = cluster.client(namespace="vision"), cluster.client(namespace="nlp")
    segment = vision.placement_group(**REQUEST, name="segment", preemptible=True)
    placements = segment.placements()
    next(placements)
    show(segment, names)

    step("8. The team nlp asks for its H100s. The borrower moves to its fallback.")
    pretrain = nlp.placement_group(**REQUEST | {"fallback_options": []}, name="pretrain")
    pretrain.ready().result()
    next(placements)
    show(pretrain, names)
    show(segment, names)
    for event in segment.history()[-2:]:
        say(f"segment {event}")


def main() -> None:
    step(
        "1. Start a daemon, one node of 8 H100s and four of 4 A100s. (The GPUs are only declared.)"
    )
    with LocalCluster() as cluster, cluster.client() as client:
        h100 = cluster.add_node({"GPU": 8, "CPU": 32}, {TYPE: "H100"})
        a100s = cluster.add_nodes(4, {"GPU": 4, "CPU": 16}, {TYPE: "A100"})
        names = {h100.id: "h100-0"} | {node.id: f"a100-{n}" for n, node in enumerate(a100s)}
        say(f"The daemon serves on {cluster.address}, with TLS and a token.")

        step("2. Ask for one H100 node, otherwise four A100 nodes, and run tasks there.")
        train = client.placement_group(**REQUEST, name="train")
        placements = train.placements()
        next(placements)
        show(train, names)
        run_tasks(train)

        step("3. Kill the H100 node. The group considers all of its options again.")
        h100.kill()
        next(placements)
        show(train, names)
        run_tasks(train)

        step("4. Ask for a second such group. It waits, and an autoscaler sees every option.")
        evaluate = client.placement_group(**REQUEST, name="evaluate")
        show(evaluate, names)
        for request in client.pending_resource_requests():
            for index, option in enumerate(request.options):
                resources = dict(sorted(option.bundles[0].resources.items()))
                selector = option.bundles[0].label_selector[TYPE]
                say(f"demand, option {index}: {len(option.bundles)} x {resources} on {selector}")

        step("5. A new H100 node joins.")
        names[cluster.add_node({"GPU": 8, "CPU": 32}, {TYPE: "H100"}).id] = "h100-1"
        evaluate.ready().result()
        show(evaluate, names)

        step("6. Kill the daemon with SIGKILL, and start it again.")
        cluster.kill_daemon()
        cluster.start_daemon()
        for group in client.list_placement_groups():
            show(group, names)

        share_between_teams(cluster, names)


if __name__ == "__main__":
    main()
