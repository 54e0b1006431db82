"""Who the bridge of a pool is to the daemon, whichever process plays the part."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from typing import Any

import structlog

from gcs.agent.link.link import Link, NoWork, enroll
from gcs_common.model import labels, limits
from gcs_common.model.errors import AlreadyExists, PermissionDenied
from gcs_common.model.ray_names import BRIDGE_PREFIX
from gcs_common.transport.connection import Connection
from gcs_common.transport.target import Target
from gcs_protos.v1 import autoscaler_service_pb2 as pb
from gcs_protos.v1.node_service_pb2 import EnrollAgentResponse

log = structlog.get_logger()

_SLOW_ATTACHMENT = 3.0


def identify(connection: Connection, pool: str) -> EnrollAgentResponse:
    """Wait for the daemon, and return the identity of the pool's bridge.

    Its id is also the Ray namespace of its native groups. That names the daemon's cluster, so a
    bridge that is pointed at another daemon removes none of them.
    """
    labels.check_value(pool, "pool")
    request = pb.GetPendingGangResourceRequestsRequest(page_size=1)
    try:
        cluster_id = enroll(connection).result().cluster_id
        # A node's token may enroll too, but a bridge must also read demand.
        connection.call(
            request, pb.GetPendingGangResourceRequestsResponse, limits.RETRY_SECONDS
        ).result()
    except PermissionDenied as error:
        raise PermissionDenied(
            f"{error}. The bridge needs a token from `gcs token create NAME --role bridge`"
        ) from None
    agent_id = labels.check_value(f"{BRIDGE_PREFIX}{pool}.{cluster_id}", "pool")
    return EnrollAgentResponse(agent_id=agent_id, cluster_id=cluster_id)


def check_attached(link: Link, pool: str) -> None:
    """Wait for a link's first attachment, and raise if another process has taken its place."""
    outcomes: list[Future[Any]] = [link.attached, link.displaced]
    if not wait(outcomes, _SLOW_ATTACHMENT, FIRST_COMPLETED).done:
        log.warning("waiting for the daemon to take the nodes; after a restore, see `gcs release`")
        wait(outcomes, return_when=FIRST_COMPLETED)
    if link.displaced.done():
        raise AlreadyExists(
            f"another bridge stands for the pool {pool!r}, or for these Ray nodes. Run one bridge "
            f"for each Ray cluster, each with a --pool of its own ({link.displaced.result()})"
        )


def forget(target: Target, pool: str) -> None:
    """Have the daemon declare dead all nodes of a pool whose bridge is away."""
    with closing(Connection(target)) as connection:
        check_attached(Link(connection, identify(connection, pool), NoWork()), pool)
