"""A daemon and its nodes as real processes on loopback."""

import itertools
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import gcs_client
from gcs.testing.daemon import LocalDaemon
from gcs.testing.process import Process
from gcs.testing.simulated import SimulatedAgent
from gcs_common.model.arguments import amounts
from gcs_common.model.errors import InvalidArgument, Unavailable
from gcs_common.model.labels import ADMINS_ONLY
from gcs_common.model.nodes import parse_node
from gcs_common.transport.target import Target
from gcs_protos.v1.node_pb2 import NodeSpec

_LEADER_TIMEOUT = 60.0


@dataclass(frozen=True)
class LocalNode:
    """A node of a `LocalCluster`. `pid` is its agent's, or None if it is simulated."""

    id: str
    pid: int | None
    kill: Callable[[], None] = field(repr=False)
    """Call it to end the node without warning."""


class LocalCluster:
    """A daemon on a free port, from now until `close`. `settings` are those of `gcs server`.

    With a PostgreSQL `store` there may be several `daemons`, of which the first leads at first.
    """

    def __init__(
        self, data_dir: str | Path | None = None, *, daemons: int = 1, **settings: Any
    ) -> None:
        if daemons < 1 or (daemons > 1 and not settings.get("store")):
            raise InvalidArgument("daemons: must be 1, or more with a PostgreSQL store")
        self._numbers = itertools.count(1)
        self._clients: list[gcs_client.Client] = []
        self.daemons: list[LocalDaemon] = []
        """Each has `kill()`, `stop()` and `start()`."""
        with ExitStack() as cleanup:
            logs = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gcs-"))
            self.log_dir: Path = Path(logs)
            """Holds `daemon.log` and `nodes.log` until the cluster closes."""
            self.data_dir: Path = Path(data_dir or self.log_dir / "data")
            for index in range(daemons):
                folder = self.data_dir / f"daemon-{index}" if index else self.data_dir
                log = self.log_dir / (f"daemon-{index}.log" if index else "daemon.log")
                self.daemons.append(LocalDaemon(folder, log, settings))
                cleanup.callback(self.daemons[-1].stop)
            self.address: str = ",".join(daemon.address for daemon in self.daemons)
            self.token: str = self.daemons[0].token
            """An admin token."""
            self._cleanup = cleanup.pop_all()

    @property
    def daemon_pid(self) -> int:
        """The id of the first daemon's latest process."""
        return self.daemons[0].pid

    @property
    def env(self) -> dict[str, str]:
        """The variables with which a child process finds this cluster."""
        return {"GCS_ADDRESS": self.address, "GCS_TOKEN": self.token}

    def client(self, **arguments: Any) -> gcs_client.Client:
        """A new client, which is closed with the cluster. It takes `connect`'s keywords."""
        self._clients.append(gcs_client.connect(self.address, **{"token": self.token, **arguments}))
        return self._clients[-1]

    def add_node(
        self,
        resources: Mapping[str, float],
        labels: Mapping[str, str] | None = None,
        simulated: bool = False,
    ) -> LocalNode:
        """Add a node with exactly these resources, and return once it is registered."""
        return self.add_nodes(1, resources, labels, simulated)[0]

    def add_nodes(
        self,
        count: int,
        resources: Mapping[str, float],
        labels: Mapping[str, str] | None = None,
        simulated: bool = False,
    ) -> list[LocalNode]:
        """Add nodes that are alike: agent processes, or simulated nodes that run no tasks."""
        resources, labels = amounts(resources, "resources"), labels or {}
        parse_node(NodeSpec(node_id="new", resources=resources, labels=labels))
        if simulated:
            ids = self._simulator.add_nodes(count, resources, labels)
            return [LocalNode(id_, None, partial(self._simulator.kill_nodes, [id_])) for id_ in ids]
        arguments = [
            *("node", "--no-detect"),
            *(f"--resource={name}={amount!r}" for name, amount in resources.items()),
            *(f"--label={key}={value}" for key, value in {ADMINS_ONLY: "false", **labels}.items()),
        ]
        agents = []
        for _ in range(count):
            # A name of its own, so that it inherits no drain from a node that was killed.
            name = f"--name={socket.gethostname()}-local-{next(self._numbers)}"
            agents.append(Process([*arguments, name], self.log_dir / "nodes.log", self.env))
            self._cleanup.callback(agents[-1].stop)
        return [LocalNode(agent.ready()[1], agent.pid, agent.kill) for agent in agents]

    def leader(self) -> LocalDaemon:
        """Wait until a daemon serves, and return it."""
        deadline = time.monotonic() + _LEADER_TIMEOUT
        while time.monotonic() < deadline:
            for daemon in self.daemons:
                if daemon.running and daemon.serves():
                    return daemon
            time.sleep(0.05)
        raise Unavailable("no daemon serves")

    def kill_daemon(self) -> None:
        """Send the first daemon SIGKILL."""
        self.daemons[0].kill()

    def start_daemon(self) -> None:
        """Start the first daemon again, on the same address and data."""
        self.daemons[0].start()

    def close(self) -> None:
        """Close the clients, then stop the nodes and the daemon."""
        with self._cleanup:
            for client in self._clients:
                if not any(daemon.running for daemon in self.daemons):
                    client.api.close()  # So that it does not wait for a daemon to end its lease.
                client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @cached_property
    def _simulator(self) -> SimulatedAgent:
        simulator = SimulatedAgent(Target.discover(self.address, self.token))
        self._cleanup.callback(simulator.close)
        return simulator
