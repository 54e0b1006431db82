"""One launch of a gang: starts its ranks, follows them, and stops them all if one must."""

import math
import time
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import TypeAlias

from gcs_common.model.errors import (
    FailedPrecondition,
    GcsError,
    GroupMoved,
    InvalidArgument,
    NodeLost,
)
from gcs_common.transport import retries
from gcs_common.transport.calls import ClientCall
from gcs_common.transport.trust import Token
from gcs_common.work import exits
from gcs_common.work.agents import SharedConnection
from gcs_common.work.exits import succeeded
from gcs_common.work.nodes import (
    ANSWER_SECONDS,
    NO_AGENTS,
    UNREACHABLE_SECONDS,
    NodeBundles,
    bundles_by_node,
    setting_of,
)
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.work_pb2 import Ending

Wake: TypeAlias = SimpleQueue[None]
OnNews: TypeAlias = Callable[[str, pb.LaunchRanksResponse], object]
"""Takes a node's id and its news, on the connection's thread."""


class NodeRanks(ClientCall[pb.LaunchRanksResponse]):
    """One node's ranks. The connection's thread writes its fields, and then wakes the reader."""

    request: pb.LaunchRanksRequest

    def __init__(
        self, launch: "GangLaunch", node: NodeBundles, request: pb.LaunchRanksRequest
    ) -> None:
        super().__init__(request, pb.LaunchRanksResponse, retries.always)
        self.node = node
        self.node_id = node.endpoint.node_id
        self.connection: SharedConnection | None = None
        self.call_id = 0
        self.master_port = 0
        self.over = False
        self.error: GcsError | None = None
        """Why it is over without an ending for each rank."""
        self.trouble: GcsError | None = None
        self.troubled_since = self.gone_since = math.inf
        self._launch = launch

    def received(self, response: pb.LaunchRanksResponse) -> None:
        launch = self._launch
        self.trouble, self.troubled_since = None, math.inf
        self.request.cursor, self.request.follow_only = response.cursor, True
        launch.on_news(self.node_id, response)
        for ending in response.endings:
            launch.endings.setdefault(ending.rank, ending)
        if response.endings or response.master_port != self.master_port:
            self.master_port = response.master_port
            launch.wake.put(None)

    def interrupted(self, error: GcsError) -> None:
        self.trouble, self.troubled_since = error, min(self.troubled_since, time.monotonic())
        self._launch.wake.put(None)

    def ended(self, error: GcsError | None) -> None:
        if error is not None and not isinstance(error, InvalidArgument):
            error = GroupMoved(f"node {self.node_id} no longer has the gang's ranks: {error}")
        self.error, self.over = error, True
        self._launch.wake.put(None)

    def check(self, record: PlacementGroupTableData, now: float) -> None:
        """Give up on a node that will not answer. A connection that returns loses nothing."""
        if not self.node.is_held(record):
            self.gone_since = min(self.gone_since, now)
            lost = self.trouble is not None or now - self.gone_since > ANSWER_SECONDS
        else:
            lost = not self.sent and now - self.troubled_since > UNREACHABLE_SECONDS
        if lost and self.connection is not None:
            self.connection.cancel(self.call_id)
            self.error = NodeLost(f"lost node {self.node_id}: {self.trouble or 'it fell silent'}")
            self.over = True


class GangLaunch:
    """The first node is started alone: it picks rank 0's port, and keeps rival gangs out."""

    def __init__(
        self,
        record: PlacementGroupTableData,
        token: Token,
        ranks: dict[int, int],
        shared: pb.LaunchRanksRequest,
        wake: Wake,
        on_news: OnNews,
    ) -> None:
        """`ranks` has the count for each bundle that has any, and `shared` the run's own fields."""
        self.wake = wake
        self.on_news = on_news
        self.endings: dict[int, Ending] = {}
        """By rank, in the order in which they became known."""
        self.node_ids: list[str] = []
        """The node of each rank."""
        self.parts: list[NodeRanks] = []
        self._token = token
        self._shared = shared
        self._stopped = False
        self._reported: set[int] = set()
        nodes = bundles_by_node(record, ranks).values()
        for node_rank, node in enumerate(nodes):
            if not node.endpoint.address:
                raise FailedPrecondition(NO_AGENTS)
            request = pb.LaunchRanksRequest(
                bundles=node.claims, first_rank=len(self.node_ids), node_rank=node_rank
            )
            self.parts.append(NodeRanks(self, node, request))
            self.node_ids += [node.endpoint.node_id] * sum(
                ranks[c.bundle_index] for c in node.claims
            )
        self._scope = f"{shared.run_id}/{shared.launch}"
        shared.epoch, shared.node_count = record.epoch, len(nodes)
        shared.setting.CopyFrom(setting_of(record, token, self._scope, self.node_ids))

    @property
    def cost_work(self) -> bool:
        """Whether ranks may have run, and were not let finish under a notice."""
        ran = [p for p in self.parts if p.master_port or (p.sent and isinstance(p.error, NodeLost))]
        known = list(self.endings.values())
        return any(p.error for p in ran) or (bool(ran) and not all(e.gave_way for e in known))

    @property
    def loss(self) -> Exception | None:
        """Why ranks were lost through no fault of their own, if any were."""
        errors: list[Exception] = [part.error for part in self.parts if part.error]
        released = (e for e in list(self.endings.values()) if e.kind == Ending.RELEASED)
        errors += [exits.error_of(e, self.name(e.rank)) for e in released if not e.gave_way]
        return errors[0] if errors else None

    def name(self, rank: int) -> str:
        """A rank, for people to read."""
        return f"rank {rank} on node {self.node_ids[rank]}"

    def step(self, record: PlacementGroupTableData) -> bool:
        """Act on whatever has happened, and say whether every rank has ended."""
        first, now = self.parts[0], time.monotonic()
        for part in self.parts:
            if (
                part.connection is None
                and not self._stopped
                and (part is first or first.master_port)
            ):
                self._start(part, first.master_port)
            if part.connection is not None and not part.over:
                part.check(record, now)
        # Read before the endings, since a part is over only after its endings are in.
        running = [part for part in self.parts if part.connection is not None and not part.over]
        deaths = {p.request.first_rank: f"node {p.node_id} was lost" for p in self.parts if p.error}
        must_stop = bool(deaths)
        for rank, ending in list(self.endings.items()):
            deaths[rank] = f"{self.name(rank)} has {'ended' if succeeded(ending) else 'failed'}"
            must_stop |= ending.gave_way or not succeeded(ending)
        if running:
            self._report(deaths)
        if must_stop and not self._stopped:
            self.stop(urgent=False)
        unstarted = not self._stopped and any(part.connection is None for part in self.parts)
        return not running and not unstarted

    def stop(self, urgent: bool) -> None:
        """Have every node end its ranks."""
        self._stopped = True
        self._tell(pb.StopRanksRequest(urgent=urgent))

    def close(self, forget: bool) -> None:
        """Stop following, and if `forget`, see to it that no rank is left."""
        told = self._tell(pb.StopRanksRequest(forget=True)) if forget else []
        for part in self.parts:
            if part.connection is not None:
                part.connection.cancel(part.call_id)
                part.connection.release()
        futures.wait(told, ANSWER_SECONDS)

    def _start(self, part: NodeRanks, master_port: int) -> None:
        part.request.MergeFrom(self._shared)
        part.request.master_port = master_port
        part.connection = part.node.connect(self._token)
        part.call_id = part.connection.start(part)

    def _report(self, deaths: dict[int, str]) -> None:
        host = self.parts[0]
        for rank, cause in deaths.items():
            if rank not in self._reported and host.connection is not None and not host.error:
                self._reported.add(rank)
                request = pb.BreakBarrierRequest(scope=self._scope, rank=rank, cause=cause)
                host.connection.call(request, pb.BreakBarrierResponse)

    def _tell(self, request: pb.StopRanksRequest) -> list[futures.Future[pb.StopRanksResponse]]:
        """Returns the answers that can be expected."""
        request.run_id, request.launch = self._shared.run_id, self._shared.launch
        told = [
            (part, part.connection.call(request, pb.StopRanksResponse))
            for part in self.parts
            if part.connection is not None
        ]
        return [answer for part, answer in told if not part.error and not part.trouble]
