"""The example of Ray Serve, on a bridged cluster."""

from pathlib import Path

from gcs_common.model.labels import ACCELERATOR_TYPE
from tests.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_replicas_mix_shapes_and_lose_no_request_with_a_kind_of_node(site, add, nodes, monkeypatch):
    from ray import serve

    monkeypatch.syspath_prepend(EXAMPLES)
    import ray_serve

    def shapes():
        answers = [model.generate.remote("hello") for _ in range(8)]
        return {answer.result(timeout_s=90)["shape"] for answer in answers}

    h100 = add({ACCELERATOR_TYPE: "H100"}, GPU=2)
    add({ACCELERATOR_TYPE: "A100"}, GPU=2)
    variables = {**site.cluster.env, "PYTHONPATH": str(EXAMPLES)}
    actor = {**ray_serve.OFF_GPU_NODES, "runtime_env": {"env_vars": variables}}
    serve.start(proxy_location="Disabled")
    try:
        model = serve.run(ray_serve.Model.options(ray_actor_options=actor).bind())
        eventually(lambda: shapes() == {"2 x H100", "1 x A100"})
        groups = site.client.list_placement_groups()
        nodes.remove_node(h100, allow_graceful=False)
        # The engine outlives its killed node for a moment.
        eventually(lambda: shapes() == {"1 x A100"})
        assert [group.ready().result(60).option_index for group in groups] == [1, 1]
    finally:
        serve.shutdown()
    eventually(lambda: not site.client.list_placement_groups())
