"""Nodes as Ray's autoscaler is told of them."""

from gcs.ray.views import node_states
from gcs_protos.ray.autoscaler_pb2 import NodeState
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse


def test_a_cordoned_node_has_nothing_free_and_a_reserved_one_is_not_idle():
    idle = {"alive": True, "idle_since": 1, "resources_available": {"CPU": 2}}
    nodes = [idle, idle | {"cordoned": True}, idle | {"reservation_count": 1}]
    states = node_states(PollClusterResponse(nodes=nodes, time=2))
    assert [(state.status, dict(state.available_resources)) for state in states] == [
        (NodeState.IDLE, {"CPU": 2}),
        (NodeState.IDLE, {}),
        (NodeState.RUNNING, {"CPU": 2}),
    ]
