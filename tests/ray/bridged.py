"""A daemon, a Ray cluster, and the bridge between them."""

import os
import secrets

from gcs.testing.process import Process
from tests.waiting import eventually

LIGHT = {
    # Ray would otherwise start a worker for every CPU that a node declares.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A refused connection fails a check at once, and a busy machine still has time to answer.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "300",
    "RAY_health_check_failure_threshold": "3",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "120000",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",
}


class Bridged:
    def __init__(self, cluster, ray_address, *flags):
        self.cluster, self.client = cluster, cluster.client()
        self.arguments = ["ray", "bridge", f"--ray-address={ray_address}", *flags]
        self.start_bridge()

    @property
    def env(self):
        return os.environ | self.cluster.env

    def start_bridge(self, wait=True):
        token = self.client.create_token(f"bridge-{secrets.token_hex(4)}", "bridge")
        env = self.cluster.env | {"GCS_TOKEN": token}
        self.bridge = Process(self.arguments, self.cluster.log_dir / "bridge.log", env)
        if wait:
            self.bridge.ready()

    def close(self):
        self.bridge.stop()

    def node(self, node_id):
        """The daemon's record of a node, once there is one."""
        return eventually(lambda: next((n for n in self.client.nodes() if n.node_id == node_id), 0))


def native_groups(*states):
    """Ray's records of the placement groups that have not been removed."""
    import ray

    records = ray.util.placement_group_table().values()
    live = [record for record in records if record["state"] != "REMOVED"]
    return [record for record in live if not states or record["state"] in states]
