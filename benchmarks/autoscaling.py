"""Planning beside Ray's v2 planner on the same input, and polling a long queue.

The input comes from the real scheduler: random gangs are created on a cluster of three node types
until enough of them wait. Both planners run in this process, and are timed in CPU seconds.
"""

import gc
import logging
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.harness import Form, Row, seconds
from benchmarks.ray_cluster import ray_environment
from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.planner import plan
from gcs.core import GroupSpec, Scheduler, SchedulerSettings
from gcs.testing import LocalCluster
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.nodes import parse_node
from gcs_common.model.requirements import parse_requirements
from gcs_common.model.specs import build_spec
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from gcs_protos.v1.demand_pb2 import GangResourceRequest
from gcs_protos.v1.node_pb2 import NodeSpec
from gcs_protos.v1.spec_pb2 import STRICT_SPREAD

MOST = 100_000
OFFERS = [
    Offer("cpu", {"CPU": 64}, {}, 3, MOST),
    Offer("a100", {"CPU": 64, "GPU": 8}, {ACCELERATOR_TYPE: "A100"}, 20, MOST),
    Offer("h100", {"CPU": 64, "GPU": 8}, {ACCELERATOR_TYPE: "H100"}, 30, MOST),
]


def measure(form: Form) -> Iterator[Row]:
    gangs, nodes = form.pick((5, 10), (100, 1000), (100, 1000))
    # One of Ray's plans takes many seconds, so there are few rounds, each on an input of its own.
    views = [waiting(gangs, nodes, seed) for seed in range(form.pick(1, 1, 3))]
    with ray_environment():
        rounds = [(_timed(_ours(view)), _timed(_rays(view))) for view in views]
    ours, rays = (list(zip(*side, strict=True)) for side in zip(*rounds, strict=True))
    work = f"Plan {gangs:,} gangs on {nodes:,} nodes"
    yield Row(work, "ms", ours[0], rays[0], 100)
    yield Row(f"{work}: bought", "nodes", ours[1], rays[1], 1)

    size = form.pick(50, 2000, 10_000)
    took, _ = _timed(_ours(waiting(size, size, 0)))
    yield Row(f"Plan {size:,} gangs on {size:,} nodes", "ms", [took])
    yield from _polling(form.pick(100, 10_000, 100_000), form.rounds)


def waiting(gangs: int, nodes: int, seed: int) -> PollClusterResponse:
    """The view of a cluster that is so full that this many gangs wait."""
    rng, scheduler = random.Random(seed), Scheduler(SchedulerSettings(), 0)
    for number in range(nodes):
        offer = OFFERS[number % len(OFFERS)]
        spec = NodeSpec(node_id=f"n{number}", resources=offer.resources, labels=offer.labels)
        spec.node_type = offer.name
        scheduler.add_node(parse_node(spec))
    while len(demand := scheduler.demand(0)) < gangs:
        first = len(list(scheduler.specs()))
        numbers = range(first, first + gangs - len(demand))
        scheduler.create([GroupSpec(f"g{n}", n, "", "default", "", _gang(rng)) for n in numbers])
        while scheduler.step().busy:
            pass
    return PollClusterResponse(
        requests=map(GangResourceRequest.FromString, demand),
        nodes=map(scheduler.node_record, scheduler.node_ids),
    )


def _gang(rng: random.Random) -> Any:
    gpus, model = rng.choice([1, 2, 4, 8]), rng.choice([None, "A100", "H100"])
    bundle = {"CPU": 4 * gpus, "GPU": gpus} if model else {"CPU": 8 * gpus}
    arguments = {
        "bundles": [bundle] * rng.choice([1, 2, 4, 8]),
        "strategy": rng.choice(["PACK", "PACK", "PACK", "STRICT_SPREAD"]),
        "bundle_label_selector": model and {ACCELERATOR_TYPE: model},
    }
    return parse_requirements(build_spec(arguments))


def _timed(planner: Callable[[], int]) -> tuple[float, int]:
    gc.collect()
    began = time.process_time()
    bought = planner()
    return (time.process_time() - began) * 1000, bought


def _ours(view: PollClusterResponse) -> Callable[[], int]:
    def run() -> int:
        made = plan(view, OFFERS)
        assert len(made.options) == len(view.requests)
        return made.launches.total()

    return run


def _rays(view: PollClusterResponse) -> Callable[[], int]:
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.schema import AutoscalerInstance
    from ray.core.generated.autoscaler_pb2 import NodeState
    from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

    logging.getLogger("ray").setLevel(logging.ERROR)
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            o.name: NodeTypeConfig(o.name, 0, MOST, resources=o.resources, labels=o.labels)
            for o in OFFERS
        },
        gang_resource_requests=[_rays_gang(gang) for gang in view.requests],
        current_instances=[
            AutoscalerInstance(
                cloud_instance_id=node.node_id,
                ray_node=NodeState(
                    node_id=node.node_id.encode(),
                    total_resources=node.resources_total,
                    available_resources=node.resources_available,
                    labels=node.labels,
                ),
                im_instance=Instance(
                    instance_id=node.node_id,
                    instance_type=node.node_type,
                    status=Instance.RAY_RUNNING,
                    node_kind=NodeKind.WORKER,
                ),
            )
            for node in view.nodes
        ],
    )

    def run() -> int:
        reply = ResourceDemandScheduler().schedule(request)
        assert not reply.infeasible_gang_resource_requests
        return sum(launch.count for launch in reply.to_launch)

    return run


def _rays_gang(gang: GangResourceRequest) -> Any:
    from ray.autoscaler.v2.utils import ResourceRequestUtil as Requests
    from ray.core.generated import autoscaler_pb2, common_pb2

    (option,) = gang.options
    apart = [(Requests.PlacementConstraintType.ANTI_AFFINITY, f"_PG_{gang.placement_group_id}", "")]
    requests = [
        Requests.make(
            dict(bundle.resources),
            apart if option.strategy == STRICT_SPREAD else None,
            [[(key, common_pb2.LABEL_OPERATOR_IN, [value])] for key, value in terms.items()],
        )
        for bundle in option.bundles
        for terms in [bundle.label_selector]
    ]
    selectors = [{"resource_requests": requests}]
    return autoscaler_pb2.GangResourceRequest(requests=requests, bundle_selectors=selectors)


def _polling(gangs: int, rounds: int) -> Iterator[Row]:
    with LocalCluster() as cluster:
        client = cluster.client()
        batch = [{"bundles": [{"GPU": 1}], "lifetime": "detached"}] * min(gangs, 10_000)
        for _ in range(gangs // len(batch)):
            client.placement_groups(batch)
        view = client.api.poll_cluster().result()
        assert len(view.requests) == gangs

        def poll(version: int) -> None:
            client.api.poll_cluster(version).result()

        for what, version in (("a view", 0), ("an unchanged view", view.version)):
            times = [seconds(partial(poll, version)) * 1000 for _ in range(rounds)]
            yield Row(f"Poll {what} of {gangs:,} gangs", "ms", times)
