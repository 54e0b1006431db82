"""What a task, a rank or a command can learn of where it runs."""

import json
import os
import select
from collections.abc import Mapping
from functools import cache

from gcs_common.model.errors import FailedPrecondition


class Notice:
    """An event that is set while the work should save itself and return.

    It is cleared if the move is called off.
    """

    def __init__(self, path: str) -> None:
        self.seen = False
        """Whether this task has found it set."""
        self._flag = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def is_set(self) -> bool:
        """Whether a notice is in force."""
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for a notice, and return False if none comes in time."""
        poll = select.poll()
        poll.register(self._flag, select.POLLIN)
        is_set = bool(poll.poll(None if timeout is None else max(timeout, 0) * 1000))
        self.seen |= is_set
        return is_set

    def __bool__(self) -> bool:
        return self.is_set()


class Context:
    """The `GCS_*` variables of this process, with its notice and its barrier."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.group_id = env["GCS_GROUP_ID"]
        self.group_name = env["GCS_GROUP_NAME"]
        self.option_index = int(env["GCS_OPTION_INDEX"])
        self.option_name = env["GCS_OPTION_NAME"]
        self.option_metadata: dict[str, str] = json.loads(env["GCS_OPTION_METADATA"])
        self.bundle_index = int(env["GCS_BUNDLE_INDEX"])
        self.bundle_count = int(env["GCS_BUNDLE_COUNT"])
        self.epoch = int(env["GCS_EPOCH"])
        """A task's is the epoch of its bundle, and a rank's that of the placement."""
        self.node_id = env["GCS_NODE_ID"]
        self.devices = tuple(filter(None, env["GCS_DEVICES"].split(",")))
        """This process's own GPUs, as `CUDA_VISIBLE_DEVICES` names them."""
        self.rank = int(env["GCS_RANK"])
        """A task's is the index of its bundle."""
        self.world_size = int(env["GCS_WORLD_SIZE"])
        self.restart_count = int(env["GCS_RESTART_COUNT"])
        """How often the gang has been launched before."""
        self.job_id = env.get("GCS_JOB_ID")
        """None for a task, and in `group.run`."""
        self.array_index = int(env["GCS_ARRAY_INDEX"]) if "GCS_ARRAY_INDEX" in env else None
        self._files = env["GCS_AGENT_FILES"]
        self.notice = Notice(f"{self._files}/{env['GCS_NOTICE_FILE']}")
        self._roster, self._submit_time = int(env["GCS_ROSTER_FILE"]), 0.0

    def barrier(self, timeout: float | None = None, *, log_interval: float = 10) -> None:
        """Wait until every rank has called this as often, and log who is missing while it lasts.

        Raises `BarrierTimeout` in all that wait, or `BarrierBroken` once a missing rank has ended.
        """
        from gcs_common.work import barrier  # It needs gRPC, which most tasks do without.

        roster = f"{self._files}/{self._roster}"
        barrier.enter(roster, self.rank, self._submit_time, timeout, log_interval)

    def begin_task(self, roster: int, submit_time: float) -> None:
        """The worker calls this before each task."""
        if roster != self._roster:
            os.environ["GCS_ROSTER_FILE"] = str(roster)  # For the task's own subprocesses.
        self._roster, self._submit_time = roster, submit_time
        self.notice.seen = False

    def __getstate__(self) -> dict[str, object]:
        """Only the facts travel, so that a task may return its context."""
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "notice"}

    def __repr__(self) -> str:
        return f"Context({', '.join(f'{k}={v!r}' for k, v in self.__getstate__().items())})"


@cache
def context() -> Context:
    """The context of the task or rank that calls this."""
    if "GCS_AGENT_FILES" not in os.environ:
        raise FailedPrecondition("there is a context only inside work that runs in a group")
    return Context(os.environ)


def barrier(timeout: float | None = None, *, log_interval: float = 10) -> None:
    """Short for `context().barrier(...)`."""
    context().barrier(timeout, log_interval=log_interval)
