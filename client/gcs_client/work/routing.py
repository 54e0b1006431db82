"""Keeps an executor's routes in step with its group's placement."""

import time
from concurrent.futures import Future
from functools import cache

from gcs_client.submission import Needs
from gcs_client.work.imports import describe_imports
from gcs_client.work.routes import Route, Sender
from gcs_common.model.errors import FailedPrecondition, GcsError, NodeLost
from gcs_common.model.quantities import Resources, to_amounts
from gcs_common.transport.trust import Token
from gcs_common.work import shares, timers
from gcs_common.work.nodes import (
    NO_AGENTS,
    NodeBundles,
    bundles_by_node,
    node_name,
    setting_of,
    time_to_answer,
)
from gcs_common.work.runs import Path
from gcs_common.work.view import GroupView
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.work_pb2 import Folder


class Routing:
    """The nodes that can take tasks of one shape. The sender's lock guards it.

    It is given no record until the token is known.
    """

    def __init__(
        self,
        sender: Sender,
        view: GroupView,
        token: Future[Token],
        cwd: Folder,
        workdir: Path | None,
        needs: Needs,
    ) -> None:
        self.routes: dict[str, Route] = {}
        self.epoch = -1
        self.refusal: GcsError | None = None
        """Why the active option can never run these tasks, if it cannot."""
        self._sender = sender
        self._token = token
        self._needs = needs
        self._options = view.requirements.options
        self._fitting_options = needs.fitting_options(self._options)
        self._cwd, self._workdir = cwd, workdir
        self._leaving: set[Route] = set()
        self._barrier_host: NodeBundles | None = None
        self._settled = False

    def follow(self, record: Record) -> None:
        """Take a new record of the group."""
        # While a placement is unconfirmed, the routes to bundles that stood before it go on.
        settled = record.state in (Record.CREATED, Record.RESCHEDULING) and bool(record.bundles)
        if (record.epoch, settled) == (self.epoch, self._settled):
            return
        self.epoch, self._settled, self.refusal = record.epoch, settled, None
        placed = {bundle.node_id for bundle in record.bundles}
        for node_id, route in list(self.routes.items()):
            if node_id not in placed:
                self._leave(self.routes.pop(node_id), time_to_answer(record))
            elif settled or not route.node.is_held(record):
                route.suspend()
        if settled:
            self._aim(record)

    def pick(self, depth: int) -> Route | None:
        """The route with the tightest free slot, or else the least busy that has room."""

        def load(route: Route) -> tuple[int, tuple[int, ...]]:
            rounds, slot = divmod(len(route.attempts), len(route.slots))
            return rounds, route.slots[slot]

        open_routes = [route for route in self.routes.values() if has_room(route, depth)]
        return open_routes[0] if len(open_routes) == 1 else min(open_routes, key=load, default=None)

    def coming_slots(self) -> int:
        """How many slots will take tasks once a function that is on its way has arrived."""
        return sum(len(route.slots) for route in self.routes.values() if route.functions.sending)

    def trouble(self) -> str | None:
        """Why no node can be reached, if there are nodes and none can."""
        routes = [route for route in self.routes.values() if route.slots]
        if routes and all(route.trouble for route in routes):
            return f"cannot reach {node_name(routes[0].node.endpoint)}: {routes[0].trouble}"
        return None

    def report_death(self, rank: int, cause: str) -> None:
        """Tell the tasks' barrier that one of them will not come."""
        if self._barrier_host is not None and self._barrier_host.endpoint.address:
            connection = self._barrier_host.connect(self._token.result())
            request = pb.BreakBarrierRequest(rank=rank, cause=cause, time=time.time())
            connection.call(request, pb.BreakBarrierResponse)
            connection.release()

    def close(self, error: Exception) -> None:
        """Give up every route, and fail the attempts on them."""
        routes = [*self.routes.values(), *self._leaving]
        self.routes, self._leaving, self._barrier_host = {}, set(), None
        for route in routes:
            route.close(error)

    def _aim(self, record: Record) -> None:
        option = self._options[record.active_option_index]
        if record.active_option_index not in self._fitting_options:
            self.refusal = self._needs.infeasible(self._options, record.active_option_index)
            return

        @cache
        def slots(bundle: Resources) -> list[tuple[int, ...]]:
            count = shares.slots(shares.taken(self._needs.resources, bundle), bundle)
            return [shares.tightness(dict(bundle))] * count

        index = self._needs.bundle_index
        indexes = range(len(option.bundles)) if index is None else [index]
        nodes = bundles_by_node(record, [i for i in indexes if slots(option.bundles[i].resources)])
        if nodes and not any(node.endpoint.address for node in nodes.values()):
            self.refusal = FailedPrecondition(NO_AGENTS)
        self._barrier_host = next(iter(bundles_by_node(record, [0]).values()), None)
        terms = pb.OpenQueueRequest(
            resources=to_amounts(self._needs.resources),
            setting=setting_of(
                record, self._token.result(), "", [b.node_id for b in record.bundles]
            ),
            cwd=self._cwd,
        )
        terms.setting.MergeFrom(describe_imports(self._workdir))
        for node_id, node in nodes.items():
            if node.endpoint.address:
                held = (option.bundles[claim.bundle_index].resources for claim in node.claims)
                route = self.routes.setdefault(
                    node_id, Route(self._sender, node, self._token.result())
                )
                route.aim(node, sorted(slot for bundle in held for slot in slots(bundle)), terms)

    def _leave(self, route: Route, seconds: float) -> None:
        """A node that is alive will say how each task ended, so give it a moment."""

        def close() -> None:
            with self._sender.lock:
                self._leaving.discard(route)
                route.close(NodeLost(f"lost {node_name(route.node.endpoint)}: it fell silent"))

        route.suspend()
        self._leaving.add(route)
        timers.call_later(seconds, close)


def has_room(route: Route, depth: int) -> bool:
    """Whether a route takes another task, if each slot may have `depth` of them."""
    is_open = route.accepting and not route.functions.sending
    return is_open and len(route.attempts) < len(route.slots) * depth
