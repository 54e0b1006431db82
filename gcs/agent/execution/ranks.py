"""A node's ranks: where each runs, the variables that torchrun would give it, and its process."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from gcs.agent.execution import environment
from gcs.agent.execution.bundle import Share
from gcs.agent.execution.output import OutputBuffer
from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.runtime import GroupRuntime
from gcs.agent.execution.workers import Worker
from gcs_common.transport.trust import Address
from gcs_protos.v1.task_service_pb2 import LaunchRanksRequest
from gcs_protos.v1.work_pb2 import Ending, Output

_EXIT_SECONDS = 5.0


def assign_ranks(
    runtime: GroupRuntime, request: LaunchRanksRequest, shares: Sequence[Share], port: int
) -> Iterator[tuple[int, Share, dict[str, str]]]:
    """The node's ranks in order, each with its share and its environment."""
    spec, roster = request.spec, request.setting.roster
    owners = [
        (share, devices)
        for share in shares
        for devices in (zip(share.devices) if spec.per_gpu else [share.devices])
    ]
    # Each rank's first device leads the list, so that local ranks count from 0 and index it.
    firsts = list(dict.fromkeys(devices[0] for _, devices in owners if devices))
    visible = list(dict.fromkeys([*firsts, *(d for _, devices in owners for d in devices)]))
    without_devices = iter(range(len(firsts), len(owners)))
    for rank, (share, devices) in enumerate(owners, request.first_rank):
        sharers = len(share.devices) if spec.per_gpu else 1
        numbers = {
            ("RANK", "ROLE_RANK", "GCS_RANK"): rank,
            ("WORLD_SIZE", "ROLE_WORLD_SIZE", "GCS_WORLD_SIZE"): len(roster.node_ids),
            ("LOCAL_RANK",): firsts.index(devices[0]) if devices else next(without_devices),
            ("LOCAL_WORLD_SIZE",): len(owners),
            ("GROUP_RANK",): request.node_rank,
            ("GROUP_WORLD_SIZE",): request.node_count,
            ("TORCHELASTIC_RESTART_COUNT", "GCS_RESTART_COUNT"): request.launch,
            ("TORCHELASTIC_MAX_RESTARTS",): spec.max_restarts,
        }
        env = {
            **environment.inherited(environment.thread_count(share.resources, sharers)),
            "MASTER_ADDR": Address.parse(roster.address).host,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_RUN_ID": request.run_id,
            **spec.env,
            **environment.identity(
                runtime.assignment, request.setting, share.bundle.index, request.epoch
            ),
            **environment.devices(runtime.gpus, devices, visible),
            **{name: str(number) for names, number in numbers.items() for name in names},
        }
        yield rank, share, env


class Rank:
    """Buffers one process's output, and reports its exit status once the process has gone."""

    def __init__(
        self, number: int, output: OutputBuffer, on_end: Callable[[Ending], object]
    ) -> None:
        self._number = number
        self._output = output
        self._on_end = on_end
        self._parts: list[bytes] = []

    def start(self, request: LaunchRanksRequest, env: dict[str, str], roster: int) -> ProcessTree:
        """Run the command, or have a new worker call the function."""
        spec, cwd = request.spec, environment.folder(request.spec.cwd)
        if spec.command:
            process = ProcessTree(spec.command, env, cwd)
            process.sink = self
            process.when_ended(self._on_end)
            return process
        environment.check_python(request.setting)
        self._worker = Worker(env, cwd, request.setting.python_path)
        self._worker.call(self, spec.function, 0, roster, 0)
        return self._worker

    def write(self, stderr: bool, lines: bytes) -> None:
        """See `OutputSink`."""
        self._output.append(Output(rank=self._number, stderr=stderr, lines=lines))

    async def room(self) -> None:
        """See `OutputSink`."""
        await self._output.room()

    def take_part(self, part: bytes) -> None:
        """See `Caller`."""
        self._parts.append(part)

    def end(self, status: Ending) -> None:
        """See `Caller`."""
        if status.kind in (Ending.RETURNED, Ending.RAISED):
            status.payload = b"".join([*self._parts, status.payload])
        self._parts.clear()
        self._worker.dismiss()
        asyncio.get_running_loop().call_later(_EXIT_SECONDS, self._worker.kill)
        self._worker.when_ended(lambda _: self._on_end(status))
