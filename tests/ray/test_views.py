"""Nodes and waiting groups as Ray's autoscaler is told of them."""

from gcs.ray.rotation import Rotation
from gcs.ray.views import gang_request, node_states
from gcs_common.model.demand import PresentNodes
from gcs_common.model.labels import ACCELERATOR_TYPE, NODE_ID
from gcs_protos.ray.autoscaler_pb2 import NodeState
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse
from tests.core.world import World, gpu, option


def test_a_cordoned_node_has_nothing_free_and_a_reserved_one_is_not_idle():
    idle = {"alive": True, "idle_since": 1, "resources_available": {"CPU": 2}}
    nodes = [idle, idle | {"cordoned": True}, idle | {"reservation_count": 1}]
    states = node_states(PollClusterResponse(nodes=nodes, time=2))
    assert [(state.status, dict(state.available_resources)) for state in states] == [
        (NodeState.IDLE, {"CPU": 2}),
        (NodeState.IDLE, {}),
        (NodeState.RUNNING, {"CPU": 2}),
    ]


def test_a_gang_is_shown_only_where_and_as_far_as_quota_would_let_it_run():
    world = World()
    world.add_node("idle", GPU=8)
    world.set_quota("a", guarantee={"GPU": 8})
    world.set_quota("b", limit={"GPU": 8, "GPU:A100": 0})
    for _ in range(2):
        world.create(option(gpu(8), on={ACCELERATOR_TYPE: "in(A100,H100)"}), namespace="b")
    rotation = Rotation(patience=60, limit=10)
    rotation.update(world.demand(), 0)
    (entry,) = rotation.shown.values()
    present = PresentNodes([world.scheduler.node_record("idle")], world.now)
    (request,) = gang_request(entry, present).requests
    assert [
        (c.label_key, c.operator == c.IN, c.label_values)
        for c in request.label_selectors[0].label_constraints
    ] == [(ACCELERATOR_TYPE, True, ["H100"]), (NODE_ID, False, ["idle"])]
