"""The handlers of `RunService`, and the records of detached runs."""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from gcs.server.auth.access import Call
from gcs.server.auth.identity import Identity
from gcs.server.engine.loop import Loop, Observer, Reply
from gcs.server.engine.state import Commit
from gcs.server.jobs.log import RunLog
from gcs.server.jobs.supervisor import Supervisor
from gcs.server.settings import Settings
from gcs.store import Table
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, GcsError, InvalidArgument, NotFound, quote
from gcs_common.transport import local
from gcs_common.work.runs import check_fits, check_spec
from gcs_protos.v1 import run_service_pb2 as pb
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.storage_pb2 import StoredRun
from gcs_protos.v1.work_pb2 import RunProgress

_FOLLOW_INTERVAL = 0.1


class RunService(Observer):
    """Keeps a supervisor for each run that has not ended."""

    def __init__(
        self,
        loop: Loop,
        identity: Identity,
        rows: Iterable[tuple[int, bytes]],
        settings: Settings,
    ) -> None:
        self._loop = loop
        self._state = loop.state
        self._identity = identity
        self._log_dir = (settings.data_dir or local.default_data_dir()).expanduser() / "runs"
        self._retention = settings.run_retention
        self._asyncio = asyncio.get_running_loop()
        self._runs = {key: StoredRun.FromString(record) for key, record in rows}
        """By key, oldest first."""
        self._unsupervised = [key for key, run in self._runs.items() if not run.HasField("result")]
        self._active = {self._runs[key].placement_group_id for key in self._unsupervised}
        self._supervisors: dict[str, Supervisor] = {}
        self._readers: set[asyncio.Task[None]] = set()
        self._next_collection = 0.0

    def start_run(self, call: Call, request: pb.StartRunRequest) -> None:
        group_id = limits.check_name(request.placement_group_id, "placement_group_id")
        check_spec(request.spec)
        if request.spec.function:
            raise InvalidArgument("spec.function: a detached run takes a command")

        def start() -> None:
            if (group := self._state.scheduler.spec(group_id)) is None:
                raise NotFound(f"no live group has the id {quote(group_id)}")
            call.principal.check_namespace(group.namespace)
            check_fits(request.spec, group.requirements.options)
            if group_id in self._active:
                raise FailedPrecondition(f"group {group_id} has a detached run that has not ended")
            key = next(reversed(self._runs), 0) + 1
            run = StoredRun(
                placement_group_id=group_id,
                name=group.name,
                namespace=group.namespace,
                spec=request.spec,
                remove_group=request.remove_group,
                progress=RunProgress(run_id=secrets.token_hex(8)),
            )
            self._put(key, run)
            self._active.add(group_id)
            self._unsupervised.append(key)

        self._loop.write(call, request, request.request_id, start, lambda _: pb.StartRunResponse())

    def read_run_log(self, call: Call, request: pb.ReadRunLogRequest) -> None:
        wanted = limits.check_name(request.name_or_id, "name_or_id")
        namespace = call.principal.resolve_namespace(request.namespace)
        for key, run in reversed(self._runs.items()):
            named = bool(wanted) and (run.name, run.namespace) == (wanted, namespace)
            if named or run.placement_group_id == wanted:
                call.principal.check_namespace(run.namespace)
                reader = self._asyncio.create_task(self._read(call, key, request))
                self._readers.add(reader)
                reader.add_done_callback(self._readers.discard)
                return
        raise NotFound(
            f"no detached run is known of a group with the id {quote(wanted)}, or that name in "
            f"namespace {namespace!r}. The output of other runs goes to their client"
        )

    def committed(self, commit: Commit) -> None:
        for group, _, record, _ in commit.groups if self._supervisors else ():
            if supervisor := self._supervisors.get(group.id):
                supervisor.follow(record)
        while self._unsupervised:
            self._supervise(self._unsupervised.pop())

    def tick(self, now: float) -> None:
        if now < self._next_collection:
            return
        self._next_collection = now + self._retention / 100
        for key, run in list(self._runs.items()):
            if run.HasField("result") and now - run.result.end_time > self._retention:
                del self._runs[key]
                self._state.put(Table.RUNS, key, None)
                with suppress(OSError):
                    for path in self._log_dir.glob(f"{self._path(run).name}*"):
                        path.unlink()

    def close(self) -> None:
        """Stop supervising. The ranks go on."""
        for supervisor in self._supervisors.values():
            supervisor.abandon()

    def _supervise(self, key: int) -> None:
        run = self._runs[key]
        group_id = run.placement_group_id
        gone = PlacementGroupTableData(
            placement_group_id=group_id,
            state=PlacementGroupTableData.REMOVED,
            removal_cause="the daemon no longer has a record of it",
        )
        self._supervisors[group_id] = Supervisor(
            run,
            self._state.record(group_id) or gone.SerializeToString(),
            self._identity.token(self._identity.group_secret(group_id)),
            self._path(run),
            partial(self._save, key),
        )

    def _save(self, key: int, run: StoredRun, saved: Callable[[], object]) -> None:
        def reply() -> bool:
            saved()
            return True

        def event() -> Reply:
            self._put(key, run)
            if run.HasField("result"):
                self._active.remove(run.placement_group_id)
                del self._supervisors[run.placement_group_id]
                if run.remove_group:
                    cause = f"its run ended with exit code {run.result.exit_code}"
                    self._state.scheduler.remove(run.placement_group_id, cause)
            return reply

        self._asyncio.call_soon_threadsafe(self._loop.submit, event)

    def _put(self, key: int, run: StoredRun) -> None:
        self._runs[key] = run
        self._state.put(Table.RUNS, key, run.SerializeToString())

    def _path(self, run: StoredRun) -> Path:
        return self._log_dir / f"{run.progress.run_id}.db"

    async def _read(self, call: Call, key: int, request: pb.ReadRunLogRequest) -> None:
        position, run = request.position, self._runs[key]
        try:
            with closing(await asyncio.to_thread(RunLog, self._path(run))) as log:
                while not call.closed:
                    # Looked up first, since a run that has ended has written all that it will.
                    run = self._runs.get(key, run)
                    page = await asyncio.to_thread(log.read, position)
                    position = page.position
                    if page.entries:
                        call.send(page)
                        await call.drained()
                    elif run.HasField("result"):
                        call.finish(pb.ReadRunLogResponse(position=position, result=run.result))
                    elif request.follow:
                        await asyncio.sleep(_FOLLOW_INTERVAL)
                    else:
                        call.finish(page)
        except (OSError, sqlite3.Error) as error:
            call.fail(GcsError(f"cannot read the run's output: {error}"))
