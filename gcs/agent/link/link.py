"""An agent's link to the daemon: it registers nodes, follows their assignments, and answers."""

import copy
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import structlog

from gcs.agent.link.assignments import AssignmentEntry, AssignmentTable
from gcs.agent.link.fencer import Fencer
from gcs_common.model.errors import (
    AlreadyExists,
    ClientClosed,
    GcsError,
    InvalidArgument,
    NotFound,
    Overloaded,
    PermissionDenied,
)
from gcs_common.model.nodes import parse_node
from gcs_common.transport import retries
from gcs_common.transport.calls import ClientCall, Stream
from gcs_common.transport.connection import Connection
from gcs_protos.v1 import node_service_pb2 as pb
from gcs_protos.v1.node_pb2 import Holding, HoldingReport, NodeSpec, NodeStatus

log = structlog.get_logger()

_RETRY_INTERVAL = 1.0


class AssignmentHandler(Protocol):
    """Whatever puts a node's bundles to use.

    Its methods are called one at a time, in order, from any thread, and must not block. Each
    returns None if it has finished, or else a future.
    """

    def hold(self, assignment: Holding) -> Future[None] | None:
        """Hold exactly this for a group; no bundles means release. It may withdraw a notice.

        Finish once the assignment can be used, which is after the processes of any previous group
        have ended. A future that fails refuses the assignment.
        """

    def vacate(self, assignment: Holding) -> Future[None] | None:
        """Pass on the notice of an assignment just held, and finish once none of its work runs."""


class NoWork:
    """An `AssignmentHandler` with no work to start or end."""

    def hold(self, assignment: Holding) -> None:
        """Finish at once."""

    vacate = hold


def new_node_id() -> str:
    """An id that no node has had."""
    return secrets.token_hex(12)


def enroll(connection: Connection) -> Future[pb.EnrollAgentResponse]:
    """Ask for an identity, for as long as it takes the daemon to appear."""
    return connection.call(pb.EnrollAgentRequest(), pb.EnrollAgentResponse)


class Link:
    """Stands for any number of nodes. It is thread-safe, and outlasts any absence of the daemon."""

    def __init__(
        self,
        connection: Connection,
        identity: pb.EnrollAgentResponse,
        handler: AssignmentHandler,
        address: str = "",
        nodes: Sequence[NodeSpec] = (),
        held: Sequence[HoldingReport] = (),
        term: int = 0,
        *,
        fencer: Fencer | None = None,
    ) -> None:
        """`nodes`, `held` and `term` are what an earlier process of the agent has left behind."""
        self.attached: Future[None] = Future()
        """Done once the handler has first been given all that the nodes should hold."""
        self.displaced: Future[GcsError] = Future()
        """Done if another process turns out to stand for this agent, or for one of its nodes."""
        self.specs = {spec.node_id: spec for spec in nodes}
        """The nodes by their present ids. A node that is declared dead rejoins under a new one."""
        self._connection = connection
        self._identity = identity
        self._handler = handler
        self._address = address
        self._fencer = fencer
        self._lock = threading.RLock()
        self._assignments = AssignmentTable()
        self._assignments.nodes.update({node_id: {} for node_id in self.specs})
        self._process_id = secrets.token_hex(8)
        self._inherited = held
        self.term = term
        """The highest term that the agent has seen."""
        self.lease_grace = 0.0
        """The daemon's setting, once it has been attached."""
        self._spare_secret = identity.return_secret
        self._trouble = ""
        self._attachment: int | None = None
        """The id of its call."""
        self._until_synced: list[Future[None]] = [self.attached]
        self._answers: list[AssignmentEntry] | None = None
        self._heartbeat_interval = _RETRY_INTERVAL
        self._closed = threading.Event()
        with self._lock:
            self._attach()
        threading.Thread(target=self._send_heartbeats, name="gcs-heartbeat", daemon=True).start()

    def add_nodes(self, specs: Sequence[NodeSpec]) -> Future[None]:
        """Offer nodes, or offer them anew. The future is done once the daemon has them."""
        for spec in specs:
            parse_node(spec)
        with self._lock:
            for spec in specs:
                self.specs[spec.node_id] = spec
                self._assignments.nodes.setdefault(spec.node_id, {})
            return self._change(pb.ReportAgentRequest(added_nodes=specs))

    def retire_nodes(self, node_ids: Sequence[str]) -> Future[None]:
        """Tell the daemon that nodes are gone. The caller has ended their work."""
        with self._lock:
            for node_id in node_ids:
                self._release(node_id)
            return self._change(pb.ReportAgentRequest(retired_node_ids=node_ids))

    def report_status(self, status: NodeStatus) -> Future[pb.ReportAgentResponse]:
        """Say how the agent's nodes are. One that rejoins says so again."""
        request = pb.ReportAgentRequest(agent_id=self._identity.agent_id)
        with self._lock:
            if not self.specs:
                raise NotFound("the node has yet to rejoin")
            for node_id, spec in self.specs.items():
                spec.status.CopyFrom(status)
                request.statuses[node_id].CopyFrom(status)
        return self._connection.call(request, pb.ReportAgentResponse)

    def close(self) -> None:
        """Fall silent, and close the connection."""
        self._closed.set()
        self._connection.close()

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(self._heartbeat_interval):
            self._heartbeat()

    def _heartbeat(self) -> None:
        with self._lock:
            if self._attachment is None:
                self._attach()
        self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        request = pb.ReportAgentRequest(agent_id=self._identity.agent_id)
        if self._fencer is not None:
            request.heartbeat.CopyFrom(self._fencer.heartbeat())
        self._connection.notify(request)

    def _attach(self) -> None:
        self._assignments.reopen()
        request = pb.AttachAgentRequest(
            agent_id=self._identity.agent_id,
            cluster_id=self._identity.cluster_id,
            term=self.term,
            address=self._address,
            nodes=self.specs.values(),
            process_id=self._process_id,
            holdings=() if self.attached.done() else self._inherited,
        )
        if self._connection.target.token.secret == self._identity.return_secret:
            request.holdings.extend(self._assignments.reports())
        with suppress(ClientClosed):
            self._attachment = self._connection.start(_Attachment(self, request))

    def _detached(self, error: GcsError | None, connection_lost: bool) -> None:
        if self._closed.is_set():
            return
        with self._lock:
            if not self._trouble or not (connection_lost or self._trouble == str(error)):
                log.warning("detached from the daemon; all work is kept", cause=str(error))
            self._trouble = str(error)
            if self._fencer is not None:
                self._fencer.note_detached()
            if isinstance(error, AlreadyExists) and not self.displaced.done():
                self.displaced.set_result(error)
            if error is not None and not retries.while_token_is_good(error):
                self._swap_secrets()
            self._attachment = None
            self._heartbeat_interval = min(self._heartbeat_interval, _RETRY_INTERVAL)
            if connection_lost:
                self._attach()

    def _swap_secrets(self) -> None:
        """A restore may have voided the token; if the other is refused too, swap back."""
        if self._spare_secret:
            target = self._connection.target
            token = replace(target.token, secret=self._spare_secret)
            self._spare_secret = target.token.secret
            self._connection.target = replace(target, token=token)

    def _change(self, request: pb.ReportAgentRequest) -> Future[None]:
        """Change the set of nodes. If the call is lost, the next attachment carries the change."""
        request.agent_id = self._identity.agent_id
        future: Future[None] = Future()

        def ended(error: GcsError | None) -> None:
            if error is None:
                future.set_result(None)
            elif isinstance(
                error, InvalidArgument | AlreadyExists | PermissionDenied | ClientClosed
            ):
                future.set_exception(error)
            else:
                self._change_lost(future, error)

        self._connection.start(Stream(request, pb.ReportAgentResponse, on_end=ended))
        return future

    def _change_lost(self, future: Future[None], error: GcsError) -> None:
        with self._lock:
            self._until_synced.append(future)
            # The attachment outlives this refusal, and only another would carry the change.
            if isinstance(error, Overloaded) and self._attachment is not None:
                self._connection.cancel(self._attachment)
                self._detached(error, connection_lost=False)

    def _receive(self, message: pb.AttachAgentResponse) -> None:
        with self._lock:
            self.term = max(self.term, message.term)
            if self._fencer is not None and message.HasField("receipt"):
                self._fencer.take_receipt(message.receipt)
            if self._fencer is not None and message.synced:
                self._send_heartbeat()
            # Answers that are ready at once travel together.
            self._answers = []
            try:
                for node_id in message.dead_node_ids:
                    self._rejoin(node_id)
                for assignment in self._assignments.instructions(message):
                    self._apply(assignment)
                self._report(self._answers)
            finally:
                self._answers = None
            if message.synced:
                self.lease_grace = message.lease_grace
                self._synced(message.heartbeat_interval)

    def _synced(self, heartbeat_interval: float) -> None:
        self._heartbeat_interval = heartbeat_interval
        if self._trouble:
            log.info("attached to the daemon again")
        self._trouble = ""
        while self._until_synced:
            self._until_synced.pop().set_result(None)

    def _apply(self, assignment: Holding) -> None:
        entry, is_news = self._assignments.apply(assignment)
        if not is_news:
            self._answer(entry)
            return

        def held(outcome: Future[None] | None) -> None:
            error = outcome and outcome.exception()
            entry.answer = (str(error) or repr(error)) if error else ""
            self._answer(entry)

        def vacated(_: Future[None] | None) -> None:
            entry.vacated = True
            self._answer(entry)

        _when_done(self._handler.hold(assignment), held)
        if assignment.HasField("notice"):
            _when_done(self._handler.vacate(assignment), vacated)

    def _answer(self, entry: AssignmentEntry) -> None:
        with self._lock:
            if entry.answer is None or not self._assignments.is_current(entry):
                return
            if self._answers is None:
                self._report([entry])
            else:
                self._answers.append(entry)

    def _report(self, entries: Sequence[AssignmentEntry]) -> None:
        """A lost report is repeated after the next attachment."""
        if entries:
            reports = [entry.report() for entry in entries]
            request = pb.ReportAgentRequest(agent_id=self._identity.agent_id, holdings=reports)
            self._connection.notify(request)

    def _release(self, node_id: str) -> list[Future[None] | None]:
        self.specs.pop(node_id, None)
        return [self._handler.hold(release) for release in self._assignments.drop(node_id)]

    def _rejoin(self, node_id: str) -> None:
        if node_id not in self.specs:
            return
        spec = copy.deepcopy(self.specs[node_id])
        spec.node_id = new_node_id()
        log.warning("declared dead; ending all work to rejoin", node=node_id, rejoins=spec.node_id)
        if self._fencer is not None:
            self._fencer.note_given_up()
        ending = self._release(node_id)

        def proceed(_: object = None) -> None:
            ending[:] = [future for future in ending if future is not None and not future.done()]
            if ending:
                _when_done(ending[0], proceed)
            elif not self._closed.is_set():
                self.add_nodes([spec])

        proceed()


def _when_done(future: Future[None] | None, then: Callable[[Future[None] | None], None]) -> None:
    if future is None:
        then(None)
    else:
        future.add_done_callback(then)


class _Attachment(ClientCall[pb.AttachAgentResponse]):
    """The stream of instructions. It is never repeated, since its request goes out of date."""

    def __init__(self, link: Link, request: pb.AttachAgentRequest) -> None:
        super().__init__(request, pb.AttachAgentResponse)
        self._link = link
        self._connection_lost = False

    def received(self, response: pb.AttachAgentResponse) -> None:
        self._link._receive(response)

    def interrupted(self, error: GcsError) -> None:
        self._connection_lost = not isinstance(error, Overloaded)

    def ended(self, error: GcsError | None) -> None:
        self._link._detached(error, self._connection_lost)
