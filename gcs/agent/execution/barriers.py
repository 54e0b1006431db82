"""A gang's barrier, which is served by the node of rank 0."""

import asyncio
import time
from typing import Any

from gcs.rpc import Call
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_protos.v1.task_service_pb2 import (
    BreakBarrierRequest,
    EnterBarrierRequest,
    EnterBarrierResponse,
)

_SHORTEST_INTERVAL = 0.05


class Barrier:
    """Rounds of one gang. A round ends for all who wait in it, and then the next can begin."""

    def __init__(self) -> None:
        self._round = 0
        self._waiters: dict[int, tuple[Call[Any], float]] = {}
        self._deaths: dict[int, BreakBarrierRequest] = {}
        """The last of each rank, in the order in which they were reported."""

    def enter(self, call: Call[Any], request: EnterBarrierRequest) -> None:
        """Have a rank wait."""
        if request.rank >= request.size:
            raise InvalidArgument(f"rank: is {request.rank}, must be below {request.size}")
        limits.check_seconds(request.timeout, "timeout")
        limits.check_seconds(request.report_interval, "report_interval")
        if request.rank in self._waiters:
            raise FailedPrecondition(
                f"rank {request.rank} is already waiting at the barrier; a task's rank is its "
                "bundle's index, so each bundle must run one task that enters"
            )
        self._waiters[request.rank] = (call, time.monotonic())
        deaths = (death for death in self._deaths.values() if death.time >= request.submit_time)
        if len(self._waiters) >= request.size:
            self._end_round(EnterBarrierResponse(state=EnterBarrierResponse.PASSED))
            self._round += 1
        elif death := next(deaths, None):
            self.break_round(death.cause)
        else:
            self._keep_informed(call, request)

    def report_death(self, death: BreakBarrierRequest) -> None:
        """Learn that a rank will not come, now or to a later round."""
        if death.rank not in self._waiters or death.scope:
            self._deaths.pop(death.rank, None)
            self._deaths[death.rank] = death
            self.break_round(death.cause)

    def break_round(self, cause: str) -> None:
        """Fail the round for all who wait."""
        self._end_round(self._status(EnterBarrierResponse.BROKEN, cause))

    def _keep_informed(self, call: Call[Any], request: EnterBarrierRequest) -> None:
        async def report() -> None:
            try:
                async with asyncio.timeout(
                    request.timeout if request.HasField("timeout") else None
                ):
                    while True:
                        await asyncio.sleep(max(request.report_interval, _SHORTEST_INTERVAL))
                        call.send(self._status(EnterBarrierResponse.WAITING))
            except TimeoutError:
                self._end_round(self._status(EnterBarrierResponse.TIMED_OUT))

        def leave() -> None:
            reporting.cancel()
            if request.rank in self._waiters:
                cause = f"rank {request.rank} died or left while it waited"
                del self._waiters[request.rank]
                self.report_death(
                    BreakBarrierRequest(rank=request.rank, cause=cause, time=request.submit_time)
                )

        reporting = asyncio.create_task(report())
        call.on_close(leave)

    def _status(
        self, state: EnterBarrierResponse.State.ValueType, cause: str = ""
    ) -> EnterBarrierResponse:
        now = time.monotonic()
        arrived = {rank: now - since for rank, (_, since) in self._waiters.items()}
        return EnterBarrierResponse(state=state, round=self._round, arrived=arrived, cause=cause)

    def _end_round(self, status: EnterBarrierResponse) -> None:
        status.round = self._round
        waiters, self._waiters = self._waiters, {}
        encoded = status.SerializeToString()
        for call, _ in waiters.values():
            call.finish(encoded)
