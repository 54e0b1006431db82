"""Other processes, for simulated nodes and for load, so that neither slows the measuring client."""

import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from gcs import logs
from gcs.testing import LocalCluster
from gcs.testing.simulated import SimulatedAgent
from gcs_common.transport.target import Target

NODES_PER_AGENT = 500

_agents: list[tuple[SimulatedAgent, list[str]]] = []


def helper_process(workers: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


class Fleet:
    """Simulated nodes in one other process, with a connection for each `NODES_PER_AGENT`."""

    def __init__(self, cluster: LocalCluster, process: ProcessPoolExecutor) -> None:
        self._target = Target.discover(cluster.address, cluster.token)
        self._process = process

    def add(
        self, count: int, resources: Mapping[str, float], labels: Mapping[str, str] = {}
    ) -> None:
        self._process.submit(_add, self._target, count, resources, labels).result()

    def kill(self, count: int) -> None:
        """Kill the oldest nodes."""
        self._process.submit(_kill, count).result()


@contextmanager
def fleet(cluster: LocalCluster) -> Iterator[Fleet]:
    with helper_process() as process:
        process.submit(logs.configure, logs.LogFormat.CONSOLE, logs.LogLevel.ERROR)
        yield Fleet(cluster, process)


def _add(
    target: Target, count: int, resources: Mapping[str, float], more: Mapping[str, str]
) -> None:
    for start in range(0, count, NODES_PER_AGENT):
        agent = SimulatedAgent(target)
        labels = {"rack": f"r{len(_agents)}", **more}
        _agents.append(
            (agent, agent.add_nodes(min(NODES_PER_AGENT, count - start), resources, labels))
        )


def _kill(count: int) -> None:
    for agent, node_ids in _agents:
        doomed, node_ids[:] = node_ids[:count], node_ids[count:]
        count -= len(doomed)
        if doomed:
            agent.kill_nodes(doomed)
