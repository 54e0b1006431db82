"""The asyncio handle to a job."""

import asyncio
import subprocess
from asyncio import wrap_future
from collections.abc import Iterable
from typing import Self

from gcs_client.job import JobHandle, text_of
from gcs_common.work import runs


class Job(JobHandle):
    """As `gcs_client.Job`, which documents each method."""

    async def state(self) -> str:
        return await wrap_future(self._state())

    async def result(self, timeout: float | None = None) -> int:
        try:
            return (await asyncio.wait_for(wrap_future(self._ended()), timeout)).exit_code
        except TimeoutError:
            raise self._timeout(timeout) from None

    async def logs(
        self, *, rank: int | None = None, attempt: int | None = None, tail: int | None = None
    ) -> str:
        return text_of([page async for page in self._log(rank, attempt, tail)])

    async def members(self, *, state: str | Iterable[str] = ()) -> list[Self]:
        return await wrap_future(self._members(state))

    async def cancel(self, *, kill: bool = False) -> None:
        self._keep(await wrap_future(self._api.cancel_job(self.id, kill=kill)))

    async def rerun(self) -> Self:
        return type(self)(self._api, await wrap_future(self._api.rerun_job(self.id)))

    async def exec(
        self, command: runs.Command, *, rank: int = 0, input: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        return await asyncio.to_thread(self._exec, command, rank, input)
