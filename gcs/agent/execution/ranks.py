"""A node's ranks: where each runs, the variables that torchrun would give it, and its process."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

from gcs.agent.execution import environment
from gcs.agent.execution.bundle import Share
from gcs.agent.execution.output import OutputBuffer
from gcs.agent.execution.process import ProcessTree
from gcs.agent.execution.runtime import GroupRuntime
from gcs.agent.execution.workers import Worker
from gcs_common.transport.trust import Address
from gcs_common.work.frameworks import is_launcher
from gcs_protos.v1.task_service_pb2 import LaunchRanksRequest
from gcs_protos.v1.work_pb2 import Ending, Output

_EXIT_SECONDS = 5.0
_LINE_WAIT = 1.0


def assign_ranks(
    runtime: GroupRuntime, request: LaunchRanksRequest, shares: Sequence[Share], port: int
) -> Iterator[tuple[int, Share, dict[str, str]]]:
    """The node's ranks in order, each with its share and its environment."""
    spec, world_size = request.spec, len(request.setting.roster.node_ids)
    owners = [
        (share, devices)
        for share in shares
        for devices in (zip(share.devices) if spec.per_gpu else [share.devices])
    ]
    # Each rank's first device leads the list, so that local ranks count from 0 and index it.
    firsts = list(dict.fromkeys(devices[0] for _, devices in owners if devices))
    visible = list(dict.fromkeys([*firsts, *(d for _, devices in owners for d in devices)]))
    without_devices = iter(range(len(firsts), len(owners)))
    master = {"MASTER_ADDR": Address.parse(request.setting.roster.address).host}
    master["MASTER_PORT"] = str(port)
    for rank, (share, devices) in enumerate(owners, request.first_rank):
        local_rank = firsts.index(devices[0]) if devices else next(without_devices)
        alone = request.isolated
        numbers = {
            ("RANK", "ROLE_RANK", "GCS_RANK"): rank,
            ("WORLD_SIZE", "ROLE_WORLD_SIZE", "GCS_WORLD_SIZE"): world_size,
            ("LOCAL_RANK",): 0 if alone else local_rank,
            ("LOCAL_WORLD_SIZE",): 1 if alone else len(owners),
            ("GROUP_RANK",): rank if alone else request.node_rank,
            ("GROUP_WORLD_SIZE",): world_size if alone else request.node_count,
            ("TORCHELASTIC_RESTART_COUNT", "GCS_RESTART_COUNT"): request.launch,
            ("TORCHELASTIC_MAX_RESTARTS",): spec.max_restarts,
        }
        sharers = max(len(share.devices), 1) if spec.per_gpu or is_launcher(spec) else 1
        env = {
            **environment.inherited(environment.thread_count(share.resources, sharers)),
            **master,
            "TORCHELASTIC_RUN_ID": request.run_id,
            **({} if spec.per_gpu else _for_torchrun(request, rank, len(devices), master)),
            **spec.env,
            **environment.identity(
                runtime.assignment, request.setting, share.bundle.index, request.epoch
            ),
            **environment.devices(runtime.gpus, devices, devices if alone else visible),
            **{name: str(number) for names, number in numbers.items() for name in names},
        }
        yield rank, share, env


def _for_torchrun(
    request: LaunchRanksRequest, rank: int, gpus: int, master: dict[str, str]
) -> dict[str, str]:
    """The defaults of torchrun's flags, with which each rank's joins the others as one node."""
    signals = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", request.spec.notice_signal or "SIGTERM")
    flags = {
        **master,
        "NNODES": len(request.setting.roster.node_ids),
        "NODE_RANK": rank,
        "NPROC_PER_NODE": gpus or 1,
        "RDZV_ID": request.run_id,
        "SIGNALS_TO_HANDLE": ",".join(dict.fromkeys(signals)),
    }
    return {f"PET_{name}": str(value) for name, value in flags.items()}


class Rank:
    """Buffers one process's output, and reports its exit status once the process has gone."""

    process: ProcessTree

    def __init__(
        self,
        number: int,
        share: Share,
        env: dict[str, str],
        output: OutputBuffer,
        on_end: Callable[[Ending], object],
    ) -> None:
        self.share, self.env = share, env
        self._number = number
        self._output = output
        self._on_end = on_end
        self._parts: list[bytes] = []

    def start(self, request: LaunchRanksRequest, cwd: str, roster: int, deadline: int) -> None:
        """Run the command, or have a new worker call the function."""
        if request.spec.command:
            self.process = ProcessTree(
                request.spec.command, self.env, cwd, line_wait=_LINE_WAIT, deadline=deadline
            )
            self.process.sink = self
            self.process.when_ended(self._on_end)
            return
        environment.check_python(request.setting)
        # Not a spare, since its variables may be some that Python or the linker read as they start.
        self.process = self._worker = Worker(self.env, cwd, _LINE_WAIT, deadline=deadline)
        self._worker.set_up({}, cwd, request.setting.python_path)
        self._worker.call(self, request.spec.function, 0, roster, 0)

    def write(self, stderr: bool, lines: bytes) -> None:
        """See `OutputSink`."""
        self._output.append(Output(rank=self._number, stderr=stderr, lines=lines, time=time.time()))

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
