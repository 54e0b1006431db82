"""An executor's traffic with one node."""

import io
import secrets
import threading
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from gcs_client.work.functions import NodeFunctions
from gcs_client.work.tasks import TaskFuture, TaskState
from gcs_client.work.uploads import Upload, split
from gcs_common.model.errors import GcsError, NodeLost, SerializationError, Unavailable
from gcs_common.transport import retries
from gcs_common.transport.calls import ClientCall, Stream
from gcs_common.transport.trust import Token
from gcs_common.work import exits, pickling, timers
from gcs_common.work.agents import SharedConnection
from gcs_common.work.nodes import UNREACHABLE_SECONDS, NodeBundles, node_name
from gcs_common.work.output import show_output
from gcs_protos.v1 import task_service_pb2 as pb
from gcs_protos.v1.work_pb2 import Ending

_REOPEN_SECONDS = 0.25


class Sender(Protocol):
    """Whoever sends tasks down routes. Its methods are called with its lock held."""

    lock: threading.RLock

    def fill(self, route: "Route | None" = None) -> None:
        """Learn that a route, or any, may have room."""

    def declined(self, task: TaskFuture) -> None:
        """Take back a task that ran nothing."""

    def returned(self, task: TaskFuture, result: object, seconds: float) -> None:
        """Take a result."""

    def failed(self, attempt: "Attempt", error: Exception, ending: Ending | None) -> None:
        """Take a failure. Without an ending, the node never said what became of the task."""


class Route:
    """A queue on a node, and the attempts that are out there. It connects on first use."""

    def __init__(self, sender: Sender, node: NodeBundles, token: Token) -> None:
        self.sender = sender
        self.node = node
        self.slots: Sequence[tuple[int, ...]] = ()
        """For each task that the node can run at once, its bundle's tightness, in order."""
        self.attempts: dict[Attempt, int] = {}
        """Each with its call's id."""
        self.accepting = False
        """Whether the node has invited tasks, and has declined none since."""
        self.trouble: GcsError | None = None
        """Why the node cannot be used, if it cannot."""
        self.functions = NodeFunctions(sender.lock, self._functions_changed)
        self._token = token
        self._connection: SharedConnection | None = None
        self._terms = pb.OpenQueueRequest()
        self._queue: _QueueStream | None = None
        self._queue_call = 0
        self._queue_id = secrets.token_hex(8)

    def aim(
        self, node: NodeBundles, slots: Sequence[tuple[int, ...]], terms: pb.OpenQueueRequest
    ) -> None:
        """Send further tasks to these bundles, on terms that all routes share."""
        self.suspend()
        self.node, self.slots, self._terms, self.accepting = node, slots, terms, True

    def suspend(self) -> None:
        """Send no further tasks. Those that have started go on."""
        if self._connection is not None and self._queue is not None:
            self._connection.cancel(self._queue_call)
        self._queue, self.slots, self.accepting = None, (), False

    def send(self, task: TaskFuture, brief: bool, epoch: int) -> None:
        """Make an attempt at a task, under the placement of this epoch."""
        connection, call = self._connect(), task.call
        request = pb.RunTaskRequest(
            queue_id=self._queue_id, brief=brief, submit_time=task.submit_time
        )
        if task.function is not None:
            request.function_id = self.functions.id_of(task.function)
            call = call if request.function_id else task.function.whole_call(call)
            request.brief &= bool(request.function_id)
        rest = split(call, request)
        attempt = Attempt(self, task, request, epoch)
        task.state = TaskState.SENT
        self.attempts[attempt] = connection.start(attempt)
        if rest:
            Upload(connection, request.upload_id, rest)

    def send_function(self, function: pickling.PickledFunction) -> None:
        """Send a function that the node lacks. The route takes no task meanwhile."""
        self.functions.send(function, self._connect())

    def close(self, error: Exception) -> None:
        """Fail the attempts that are still out, which ends them on the node too."""
        self.suspend()
        self.functions.close()
        if (connection := self._connection) is not None:
            attempts, self.attempts, self._connection = self.attempts, {}, None
            for attempt, call_id in attempts.items():
                connection.cancel(call_id)
                attempt.give_up(error)
            connection.release()

    def _connect(self) -> SharedConnection:
        connection = self._connection = self._connection or self.node.connect(self._token)
        if self._queue is None:
            self._open(connection)
        return connection

    def _functions_changed(self) -> None:
        self.sender.fill(self)
        self.sender.fill()  # Other routes may have been left idle for this one's sake.

    def _open(self, connection: SharedConnection) -> None:
        opening = pb.OpenQueueRequest(queue_id=self._queue_id, bundles=self.node.claims)
        opening.MergeFrom(self._terms)
        self._queue = _QueueStream(self, opening)
        self._queue_call = connection.start(self._queue)

    def _recall(self, attempt: "Attempt", error: NodeLost) -> None:
        """Have the node end an attempt before it is given up, so that no task runs twice at once.

        The node may not know yet that the connection broke.
        """
        if (connection := self._connection) is None:
            return
        if attempt.queue_id == self._queue_id:
            # Under a new id, nothing that is still on its way over the old connection can start.
            self._queue_id = secrets.token_hex(8)
            if self._queue is not None:
                connection.cancel(self._queue_call)
                self._open(connection)
                self.accepting = False
        recall = Stream(
            pb.EndTasksRequest(queue_id=attempt.queue_id),
            pb.EndTasksResponse,
            retries.while_server_lives,
            UNREACHABLE_SECONDS,
            on_end=partial(self._recalled, attempt, error),
        )
        self.attempts[attempt] = connection.start(recall)

    def _recalled(self, attempt: "Attempt", loss: NodeLost, error: GcsError | None) -> None:
        if error is not None and retries.while_server_lives(error):
            loss = NodeLost(f"{loss}. The task may still be running there")
            loss.retryable = False
        with self.sender.lock:
            if self.attempts.pop(attempt, None):
                attempt.give_up(loss)
                self.sender.fill(self)

    def _queue_changed(self, queue: "_QueueStream", trouble: GcsError | None) -> None:
        with self.sender.lock:
            if queue is self._queue:
                self.accepting, self.trouble = trouble is None, trouble
                self.sender.fill(self)

    def _reopen(self, queue: "_QueueStream") -> None:
        with self.sender.lock:
            if queue is self._queue and self._connection is not None:
                self._queue_call = self._connection.start(queue)


class _QueueStream(ClientCall[pb.OpenQueueResponse]):
    """Keeps the route's queue open, and so also finds out when a node is back."""

    def __init__(self, route: Route, request: pb.OpenQueueRequest) -> None:
        super().__init__(request, pb.OpenQueueResponse, retries.always)
        self._route = route

    def received(self, response: pb.OpenQueueResponse) -> None:
        self._route._queue_changed(self, None)

    def interrupted(self, error: GcsError) -> None:
        self._route._queue_changed(self, error)

    def ended(self, error: GcsError | None) -> None:
        self._route._queue_changed(self, error or GcsError("the node closed the queue"))
        timers.call_later(_REOPEN_SECONDS, lambda: self._route._reopen(self))


class Attempt(ClientCall[pb.RunTaskResponse]):
    """One sending of a task."""

    def __init__(
        self, route: Route, task: TaskFuture, request: pb.RunTaskRequest, epoch: int
    ) -> None:
        super().__init__(request, pb.RunTaskResponse)
        self.route = route
        self.node = route.node
        self.queue = route._queue
        self.queue_id = request.queue_id
        self.task = task
        self.epoch = epoch
        self._payload = io.BytesIO()

    def received(self, response: pb.RunTaskResponse) -> None:
        if response.HasField("ending"):
            self._conclude(response.ending)
        elif response.HasField("output"):
            show_output(response.output, "bundle")
        elif part := response.part:
            self._payload.write(part)
        else:
            with self.route.sender.lock:
                if self in self.route.attempts:
                    self.task.advance(TaskState.STARTED)

    def ended(self, error: GcsError | None) -> None:
        if error is None:
            return
        route, lost = self.route, NodeLost(f"lost {node_name(self.node.endpoint)}: {error}")
        with route.sender.lock:
            if not route.attempts.pop(self, None):
                return
            if self.sent and isinstance(error, Unavailable):
                route._recall(self, lost)
                return
            # A connection that cannot be made takes the queue with it, which says when it is back.
            if self.queue is route._queue and not self.sent:
                route.accepting = False
            self.give_up(lost)

    def give_up(self, error: Exception) -> None:
        """Stop waiting for the node's answer."""
        if self.sent:
            self.route.sender.failed(self, error, None)
        else:
            self.route.sender.declined(self.task)

    def _conclude(self, ending: Ending) -> None:
        route, result = self.route, None
        error: Exception | None = None
        with self._payload:
            self._payload.write(ending.payload)
            payload = self._payload.getvalue()
        # Unpickling runs the user's code, so it is kept outside the lock.
        if ending.kind == Ending.RETURNED:
            try:
                result = pickling.load_result(payload)
            except SerializationError as unreadable:
                error = unreadable
        elif ending.kind != Ending.DECLINED:
            origin = f"the task in bundle {ending.rank} on {node_name(self.node.endpoint)}"
            ending.payload = payload
            error = exits.error_of(ending, origin)
        with route.sender.lock:
            if not route.attempts.pop(self, None):
                return
            if ending.kind == Ending.DECLINED:
                # Only the queue that declined invites tasks again, and it may be gone.
                route.accepting &= self.queue is not route._queue
                route.sender.declined(self.task)
            elif error is None:
                route.sender.returned(self.task, result, ending.seconds)
            else:
                route.sender.failed(self, error, ending)
            route.sender.fill(route)
