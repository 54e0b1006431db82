"""Nodes as agent processes on this machine."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import platformdirs
import psutil
from pydantic import Field

from gcs.autoscaler.providers import Instance, Launch, Options, OutOfStock, Provider, State
from gcs.autoscaler.providers.paths import ShellPath
from gcs.config.model import Model

_STOP_SECONDS = 10.0


class LocalOptions(Options):
    """The `provider` section."""

    log_dir: ShellPath | None = None
    """Where the agents' log goes. Default: the user's log folder."""

    @classmethod
    def advice(cls, key: str, known: list[str]) -> str:
        """This provider is the default, so the key may be meant for another."""
        return f"the provider is 'local' unless `type` names another; {super().advice(key, known)}"


class LocalTypeOptions(Model):
    """A node type's `provider` section."""

    stock: Annotated[int, Field(ge=0)] | None = None
    """How many there are to be had, for rehearsing a stock-out."""


@dataclass
class _AgentProcess:
    process: psutil.Process
    node_type: str
    kill_at: float | None = None


class LocalProvider(Provider):
    """An agent has a session of its own, and is known again by its command line."""

    options = LocalOptions
    type_options = LocalTypeOptions

    def __init__(self, options: LocalOptions, owner: str) -> None:
        super().__init__(options, owner)
        folder = options.log_dir or platformdirs.user_log_path("gcs")
        self._log = folder / f"{owner}.log"

    def instances(self) -> list[Instance]:
        return [self._inspect(instance_id, agent) for instance_id, agent in self._known().items()]

    def launch(self, launch: Launch, count: int) -> None:
        stock = launch.options.stock
        held = sum(agent.node_type == launch.node_type for agent in self._known().values())
        # The autoscaler's own token and settings are not for its nodes, nor for their work.
        env = {key: value for key, value in os.environ.items() if not key.startswith("GCS_")}
        self._log.parent.mkdir(parents=True, exist_ok=True)
        for number in range(held, held + count):
            if stock is not None and number >= stock:
                raise OutOfStock(f"its stock is {stock}")
            instance_id = self.new_id()
            with self._log.open("ab") as log:
                process = psutil.Popen(
                    [sys.executable, "-P", "-m", "gcs", *launch.arguments(instance_id)],
                    env={**env, "GCS_TOKEN": launch.token},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self._agents[instance_id] = _AgentProcess(process, launch.node_type)

    def terminate(self, instance_id: str) -> None:
        if (agent := self._agents.get(instance_id)) and agent.kill_at is None:
            agent.kill_at = time.monotonic() + _STOP_SECONDS
            with suppress(psutil.NoSuchProcess):
                agent.process.send_signal(signal.SIGINT)
                agent.process.resume()

    @cached_property
    def _agents(self) -> dict[str, _AgentProcess]:
        """At first, those that earlier runs left."""
        agents = {}
        for process in psutil.process_iter(["cmdline", "uids"]):
            flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
            instance_id = flags.get("--instance-id", "")
            if instance_id.rpartition("-")[0] == self.owner and _is_own_agent(process):
                agents[instance_id] = _AgentProcess(process, flags.get("--node-type", ""))
        return agents

    def _known(self) -> dict[str, _AgentProcess]:
        """One that has ended by itself is kept, as a failure, until it is terminated."""
        for instance_id, agent in list(self._agents.items()):
            if agent.kill_at is not None and _has_ended(agent.process):
                del self._agents[instance_id]
        return self._agents

    def _inspect(self, instance_id: str, agent: _AgentProcess) -> Instance:
        if agent.kill_at is None:
            state = State.FAILED if _has_ended(agent.process) else State.UP
            return Instance(instance_id, agent.node_type, state, f"see {self._log}")
        if time.monotonic() > agent.kill_at:
            with suppress(psutil.NoSuchProcess):
                agent.process.kill()
        return Instance(instance_id, agent.node_type, State.STOPPING)


def _is_own_agent(process: psutil.Process) -> bool:
    """Rule out other users' processes, and an agent's forks, which share its command line."""
    try:
        mine: bool = process.info["uids"].real == os.getuid()
        parent = process.parent()
        return mine and (parent is None or parent.cmdline() != process.info["cmdline"])
    except (psutil.AccessDenied, psutil.ZombieProcess):
        return mine
    except psutil.NoSuchProcess:
        return False


def _has_ended(process: psutil.Process) -> bool:
    if isinstance(process, psutil.Popen):
        return process.poll() is not None
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
