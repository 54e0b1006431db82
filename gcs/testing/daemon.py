"""One daemon of a `LocalCluster`, through any number of restarts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from gcs.testing.process import Process
from gcs_common.model.errors import FailedPrecondition
from gcs_common.transport import local
from gcs_common.transport.target import Target

_CHECK = "/grpc.health.v1.Health/Check"
_HEALTH_TIMEOUT = 1.0


class LocalDaemon:
    """It starts at once, and keeps its first address."""

    def __init__(self, data_dir: Path, log: Path, settings: Mapping[str, Any]) -> None:
        self.data_dir = data_dir
        self.log = log
        self._settings = {"listen": "127.0.0.1:0", "local": False, **settings}
        # A URL may hold a password, and other users can read a command line.
        store = self._settings.pop("store", None)
        self._env = {"GCS_STORE": store} if store else {}
        self._launch()
        self._settings["listen"] = self.address

    @property
    def pid(self) -> int:
        """The id of its latest process."""
        return self._process.pid

    @property
    def running(self) -> bool:
        """Whether that process has yet to end."""
        return self._process.running

    def serves(self) -> bool:
        """Whether it answers a health check with SERVING, as only a leader does."""
        target = Target.discover(self.address, self.token)
        with target.open(target.addresses[0]) as channel:
            check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_CHECK)
            try:
                answer = HealthCheckResponse.FromString(check(b"", timeout=_HEALTH_TIMEOUT))
            except grpc.RpcError:
                return False
        return answer.status == HealthCheckResponse.SERVING

    def start(self) -> None:
        """Start it again, on the same address and data."""
        if self.running:
            raise FailedPrecondition("the daemon is running")
        self._launch()

    def kill(self) -> None:
        """Send it SIGKILL."""
        self._process.kill()

    def stop(self) -> None:
        """Have it shut down."""
        self._process.stop()

    def _launch(self) -> None:
        flags = [_flag(*item) for item in {**self._settings, "data_dir": self.data_dir}.items()]
        self._process = Process(["server", *flags], self.log, self._env)
        self._process.ready()
        credentials = local.Credentials.read(self.data_dir)
        assert credentials is not None
        self.address, self.token = credentials.address, credentials.token


def _flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"
