"""Nodes that speak the agent's protocol, many to a connection, and run nothing."""

from collections.abc import Mapping
from contextlib import suppress

from gcs.agent.link.link import Link, NoWork, enroll, new_node_id
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_protos.v1.node_pb2 import NodeSpec

_TIMEOUT = 120.0
_NODES_PER_REPORT = 1000


class SimulatedAgent:
    """One agent, in this process, for any number of simulated nodes."""

    def __init__(self, target: Target) -> None:
        self._connection = Connection(target)
        self._link = Link(self._connection, enroll(self._connection).result(_TIMEOUT), NoWork())

    def add_nodes(
        self,
        count: int,
        resources: Mapping[str, float],
        labels: Mapping[str, str],
        hostname: str = "simulated",
    ) -> list[str]:
        """Register nodes, and return their ids."""
        specs = [
            NodeSpec(node_id=new_node_id(), resources=resources, labels=labels, hostname=hostname)
            for _ in range(count)
        ]
        for start in range(0, count, _NODES_PER_REPORT):
            self._link.add_nodes(specs[start : start + _NODES_PER_REPORT]).result(_TIMEOUT)
        return [spec.node_id for spec in specs]

    def kill_nodes(self, node_ids: list[str]) -> None:
        """Have the daemon know these nodes dead: now, or as soon as it can be reached."""
        retired = self._link.retire_nodes(node_ids)
        while not retired.done() and self._connection.last_error is None:
            with suppress(TimeoutError):
                retired.result(0.05)

    def close(self) -> None:
        """Fall silent."""
        self._link.close()
