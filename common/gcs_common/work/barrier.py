"""A rank's side of the gang barrier."""

import logging
from collections.abc import Iterable
from pathlib import Path

from gcs_common.model import limits
from gcs_common.model.errors import (
    BarrierBroken,
    BarrierError,
    BarrierTimeout,
    FailedPrecondition,
    GcsError,
)
from gcs_common.transport.trust import Token
from gcs_common.work.agents import SharedConnection, agent_target
from gcs_common.work.nodes import node_name
from gcs_protos.v1.group_pb2 import NodeEndpoint
from gcs_protos.v1.task_service_pb2 import EnterBarrierRequest, EnterBarrierResponse
from gcs_protos.v1.work_pb2 import Roster

log = logging.getLogger("gcs_client")

_MOST_NAMED = 16


def enter(
    roster_path: str, rank: int, submit_time: float, timeout: float | None, log_interval: float
) -> None:
    """Wait for the other ranks."""
    roster = Roster.FromString(Path(roster_path).read_bytes())
    if not roster.address:
        raise BarrierBroken("the barrier is broken: the bundle of rank 0 is lost")
    request = EnterBarrierRequest(
        scope=roster.scope,
        rank=rank,
        size=len(roster.node_ids),
        submit_time=submit_time,
        timeout=None if timeout is None else limits.check_seconds(timeout, "timeout"),
        report_interval=limits.check_seconds(log_interval, "log_interval"),
    )
    connection = SharedConnection(
        agent_target(Token.parse(roster.token), roster.agent_id, roster.address)
    )
    statuses, cause = connection.stream(request, EnterBarrierResponse), None
    try:
        for status in statuses:
            if status.state == status.PASSED:
                return
            if status.state != status.WAITING:
                raise _failure(status, roster)
            log.warning("rank %d is waiting at the barrier; %s", rank, _facts(status, roster))
    except (BarrierError, FailedPrecondition):
        raise
    except GcsError as error:
        cause = error
    finally:
        statuses.close()
        connection.release()
    raise BarrierBroken(f"the barrier is broken: lost rank 0's {_node(roster, 0)}: {cause}")


def _node(roster: Roster, rank: int) -> str:
    node_id = roster.node_ids[rank]
    return node_name(NodeEndpoint(node_id=node_id, name=roster.node_names.get(node_id, "")))


def _failure(status: EnterBarrierResponse, roster: Roster) -> BarrierError:
    error: BarrierError
    if status.state == status.TIMED_OUT:
        error = BarrierTimeout(f"the barrier timed out; {_facts(status, roster)}")
    else:
        error = BarrierBroken(f"the barrier is broken: {status.cause}; {_facts(status, roster)}")
    error.round = status.round
    error.arrived, error.missing = tuple(sorted(status.arrived)), _missing(status, roster)
    return error


def _missing(status: EnterBarrierResponse, roster: Roster) -> tuple[int, ...]:
    return tuple(rank for rank in range(len(roster.node_ids)) if rank not in status.arrived)


def _facts(status: EnterBarrierResponse, roster: Roster) -> str:
    def name(rank: int) -> str:
        where = f"on {_node(roster, rank)}" if roster.node_ids[rank] else "(lost)"
        when = f" {status.arrived[rank]:.1f} s ago" if rank in status.arrived else ""
        return f"rank {rank} {where}{when}"

    def names(ranks: Iterable[int]) -> str:
        listed = sorted(ranks)
        more = [f"{len(listed) - _MOST_NAMED} more"] * (len(listed) > _MOST_NAMED)
        return ", ".join([*map(name, listed[:_MOST_NAMED]), *more])

    return (
        f"round {status.round} has lasted {max(status.arrived.values(), default=0):.1f} s. "
        f"Missing: {names(_missing(status, roster))}. Arrived: {names(status.arrived)}"
    )
