"""Submits a job for each gang's nodes, and finds its jobs again by their names."""

import fcntl
import math
import os
import re
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import platformdirs
import structlog

from gcs.autoscaler.providers import Instance, Launch, OutOfStock, Provider, State
from gcs.autoscaler.providers.slurm import commands
from gcs.autoscaler.providers.slurm.options import JobOptions, SlurmOptions
from gcs.autoscaler.providers.slurm.script import batch_script, sbatch_flags
from gcs.store.files import write_private
from gcs_common.model.errors import FailedPrecondition, Unavailable
from gcs_common.transport.trust import Address

log = structlog.get_logger()

_NAME = re.compile(r"(?P<owner>[^.]+)\.(?P<type>.+)\.(?P<nodes>\d+)n\.\w+")
_ENDING = {"COMPLETING", "SIGNALING", "STAGE_OUT"}
_HOPELESS = re.compile(r"Partition|BadConstraints|Invalid|NotAllowed|PerJob|PerNode|JobHeld")
"""Reasons for which Slurm keeps a job pending that will not start until someone steps in."""


class _SlurmJob(NamedTuple):
    id: str
    state: str
    reason: str
    submit_time: float


class SlurmProvider(Provider):
    """A job's name holds all that a later run must know. An instance is its name and a number."""

    options = SlurmOptions
    type_options = JobOptions

    def __init__(self, options: SlurmOptions, owner: str) -> None:
        super().__init__(options, owner)
        self._options = options
        folder = options.state_dir or platformdirs.user_state_path("gcs") / "slurm"
        self._folder = folder.absolute() / owner
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise FailedPrecondition(f"cannot make {self._folder}: {error.strerror}") from None
        self._jobs: dict[str, _SlurmJob] = {}
        self._listed_at = -math.inf

    def instances(self) -> list[Instance]:
        if time.monotonic() - self._listed_at >= self._options.poll_interval:
            self._jobs, self._listed_at = self._list(), time.monotonic()
        return [instance for name, job in self._jobs.items() for instance in self._nodes(name, job)]

    def launch(self, launch: Launch, count: int) -> None:
        job, token_file = self._options.for_type(launch.options), self._folder / "token"
        write_private(token_file, launch.token.encode())
        address = ",".join(map(_from_compute_nodes, launch.address.split(",")))
        script = batch_script(replace(launch, address=address), job, token_file)
        refusals: dict[int, str] = {}
        for gang in launch.gangs or [count]:
            most = job.nodes_per_job or gang
            for nodes in (min(most, gang - first) for first in range(0, gang, most)):
                # A limit that refuses one gang may still allow a smaller one.
                if nodes < min(refusals, default=math.inf):
                    try:
                        self._submit(launch, job, nodes, script)
                    except commands.Refused as refusal:
                        refusals[nodes] = str(refusal)
        if refusals:
            raise OutOfStock(refusals[min(refusals)])

    def terminate(self, instance_id: str) -> None:
        name = instance_id.rpartition(".")[0]
        if (job := self._jobs.get(name)) and job.state not in _ENDING:
            # One that has started since the listing may have work by now.
            only_if = ["--state=PENDING"] if job.state == "PENDING" else []
            self._run("scancel", f"--user={os.getuid()}", f"--name={name}", *only_if)
            self._jobs[name] = job._replace(state="COMPLETING")

    def _list(self) -> dict[str, _SlurmJob]:
        flags = ["--noheader", "--all", f"--user={os.getuid()}", "--sort=i"]
        jobs = {}
        for line in self._run("squeue", *flags, "--format=%j|%i|%T|%V|%r").splitlines():
            name, *fields = line.split("|", 4)
            if (match := _NAME.fullmatch(name)) and match["owner"] == self.owner:
                job_id, state, submit_time, reason = fields
                jobs[name] = _SlurmJob(job_id, state, reason, float(submit_time))
        return jobs

    def _nodes(self, name: str, job: _SlurmJob) -> list[Instance]:
        match = _NAME.fullmatch(name)
        assert match
        state, detail = State.UP, f"see {self._folder}/{job.id}.log"
        if job.state in _ENDING:
            state = State.STOPPING
        elif job.state == "PENDING":
            state = State.QUEUED
            waited = time.time() - job.submit_time
            if waited > self._options.pending_timeout or _HOPELESS.search(job.reason):
                state, detail = State.DELAYED, f"Slurm job {job.id} is pending: {job.reason}"
        numbers = range(int(match["nodes"]))
        return [Instance(f"{name}.{n}", match["type"], state, detail, name) for n in numbers]

    def _submit(self, launch: Launch, job: JobOptions, nodes: int, script: str) -> None:
        name = f"{self.owner}.{launch.node_type}.{nodes}n.{secrets.token_hex(4)}"
        flags = sbatch_flags(launch, job, name, nodes, self._folder)
        try:
            said = self._run("sbatch", *flags, script=script)
        except Unavailable:
            self._listed_at = -math.inf  # Slurm may have taken the job all the same.
            raise
        job_id = said.strip().rpartition("\n")[2].partition(";")[0]
        self._jobs[name] = _SlurmJob(job_id, "PENDING", "None", time.time())
        log.info("submitted", slurm_job=job_id, node_type=launch.node_type, nodes=nodes)

    def _run(self, *words: str, script: str = "") -> str:
        """The command shares a lock, so a new run waits for an `sbatch` that outlived the last."""
        with (self._folder / "lock").open("w") as lock:
            with suppress(OSError):  # Some parallel file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            return commands.run(*words, script=script, pass_fds=[lock.fileno()])


@cache
def _from_compute_nodes(given: str) -> str:
    """A daemon that the autoscaler reaches on loopback is on this machine, which has a name."""
    address = Address.parse(given)
    if address.plaintext or not address.is_loopback:
        return given
    named = address._replace(host=socket.gethostname())
    with suppress(OSError), socket.create_connection((named.host, named.port), timeout=5):
        return str(named)
    log.warning(
        "nodes on other machines cannot reach the daemon; start it with --listen 0.0.0.0:PORT, "
        "or set node_address"
    )
    return given
