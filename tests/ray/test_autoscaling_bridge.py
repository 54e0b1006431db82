"""The demand of waiting groups, as a Ray cluster's own autoscaler sees it through the bridge."""

from contextlib import ExitStack, closing

from benchmarks.ray_cluster import autoscaling_ray_cluster
from gcs.testing import LocalCluster
from tests.ray.bridged import LIGHT, Bridged, native_groups
from tests.waiting import eventually


def test_the_fallbacks_nodes_are_launched_when_no_node_type_serves_the_primary():
    node_types = {"small": {"resources": {"CPU": 1}, "max_workers": 4}}
    with ExitStack() as cleanup:
        address = cleanup.enter_context(autoscaling_ray_cluster(node_types, **LIGHT))
        import ray

        ray.init(address, _node_ip_address="127.0.0.1", logging_level="ERROR")
        cleanup.callback(ray.shutdown)
        cluster = cleanup.enter_context(LocalCluster())
        client = cleanup.enter_context(closing(Bridged(cluster, address))).client

        group = client.placement_group(
            [{"GPU": 8}],
            fallback_options=[{"bundles": [{"CPU": 1}] * 2, "strategy": "STRICT_SPREAD"}],
            fallback_after=3600,
        )
        assert group.ready().result(120).option_index == 1
        assert sorted(node["Resources"].get("CPU", 0) for node in ray.nodes()) == [0, 1, 1]

        hopeless = client.placement_group([{"GPU": 8}])
        eventually(lambda: [g["bundles"] for g in native_groups("PENDING")] == [{0: {"GPU": 8}}])
        client.remove_placement_groups([group, hopeless])
        eventually(lambda: not native_groups())

        # The idle nodes are another team's, so this needs a new one although Ray has room.
        client.set_quota("other", guarantee={"CPU": 2})
        outsider = client.placement_group([{"CPU": 1}])
        assert outsider.wait(120)
        assert sum(node["Resources"].get("CPU", 0) for node in ray.nodes()) == 3
        client.remove_placement_group(outsider)
        eventually(lambda: not native_groups())
