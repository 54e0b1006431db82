"""Handles to jobs, and the request that `submit` makes."""

import subprocess
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from gcs_client.api import Api
from gcs_client.futures import then
from gcs_client.handle import GroupHandle
from gcs_common.model import arguments
from gcs_common.model.errors import InvalidArgument, quote
from gcs_common.model.specs import Keywords, build_spec
from gcs_common.transport.feed import Feed
from gcs_common.work import runs
from gcs_common.work.arrays import parse_array
from gcs_common.work.remote_command import RemoteCommand
from gcs_protos.v1.job_pb2 import JobRecord
from gcs_protos.v1.run_service_pb2 import ReadRunLogResponse, SubmitJobRequest


class JobHandle:
    """What the sync and asyncio handles to a job have in common: all that does not wait."""

    def __init__(self, api: Api, record: JobRecord) -> None:
        self.id: str = record.job_id
        self.name: str = record.name
        self.owner: str = record.owner
        """The name of the token that submitted it."""
        self.command: list[str] = list(record.spec.command)
        self.record: JobRecord = record
        """The job's record as of the latest call, with its `reason` and `attempts`."""
        self._api = api
        self._end: Future[JobRecord] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}" + f", name={self.name!r}" * bool(self.name) + ")"

    def _keep(self, record: JobRecord) -> JobRecord:
        self.record = self.record if self.record.end_time else record
        return self.record

    def _state(self) -> Future[str]:
        return then(self._api.get_job(self.id), lambda r: JobRecord.State.Name(self._keep(r).state))

    def _members(self, state: str | Iterable[str]) -> Future[list[Self]]:
        listing = self._api.list_jobs(states=state, array_id=self.id, all_namespaces=True)
        return then(
            listing,
            lambda records: [
                type(self)(self._api, record)
                for record in sorted(records, key=lambda record: record.array_index)
            ],
        )

    def _ended(self) -> Future[JobRecord]:
        """One call serves every wait, however often those time out."""
        if self._end is None or (self._end.done() and self._end.exception()):
            self._end = then(self._api.wait_job(self.id), self._keep)
        return self._end

    def _timeout(self, seconds: float | None) -> TimeoutError:
        return TimeoutError(f"{self!r} did not end within {seconds} s")

    def _log(
        self, rank: int | None, attempt: int | None, tail: int | None
    ) -> Feed[ReadRunLogResponse]:
        return self._api.read_run_log(self.id, rank=rank, attempt=attempt, tail=tail)

    def _exec(
        self, command: runs.Command, rank: int, input: bytes
    ) -> subprocess.CompletedProcess[bytes]:
        if not isinstance(input, bytes):
            raise InvalidArgument(f"input: is {quote(input)}, must be bytes")
        words, stdout, stderr = list(runs.build_spec(command).command), bytearray(), bytearray()
        job = self._keep(self._api.get_job(self.id).result())
        token = self._api.group_token(RemoteCommand.group_of(job)).result()
        with RemoteCommand(job, token, rank, words, stdout.extend, stderr.extend) as remote:
            remote.write(input, end=True)
            return subprocess.CompletedProcess(words, remote.wait(), bytes(stdout), bytes(stderr))


class Job(JobHandle):
    """A command that the daemon runs as a gang, or an array of those."""

    def state(self) -> str:
        """Fetch its state: PENDING, RUNNING, SUCCEEDED, FAILED or CANCELLED."""
        return self._state().result()

    def result(self, timeout: float | None = None) -> int:
        """Wait for its end, and return its exit code. `record.reason` explains any but 0.

        Raises `TimeoutError`.
        """
        try:
            return self._ended().result(timeout).exit_code
        except TimeoutError:
            raise self._timeout(timeout) from None

    def logs(
        self, *, rank: int | None = None, attempt: int | None = None, tail: int | None = None
    ) -> str:
        """Fetch what its ranks have written so far, or the last `tail` lines of that."""
        return text_of(self._log(rank, attempt, tail))

    def members(self, *, state: str | Iterable[str] = ()) -> list[Self]:
        """Fetch the members that an array has made so far, by index."""
        return self._members(state).result()

    def cancel(self, *, kill: bool = False) -> None:
        """Give its ranks notice and the grace period, or else kill them. It does not wait."""
        self._keep(self._api.cancel_job(self.id, kill=kill).result())

    def rerun(self) -> Self:
        """Submit it again, with the same group, files and variables."""
        return type(self)(self._api, self._api.rerun_job(self.id).result())

    def exec(
        self, command: runs.Command, *, rank: int = 0, input: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command beside a running rank, with its variables and in its folder."""
        return self._exec(command, rank, input)


def text_of(pages: Iterable[ReadRunLogResponse]) -> str:
    """The output in a log, with a line wherever some is missing."""
    text, writer = bytearray(), None
    for entry in (entry for page in pages for entry in page.entries):
        if lines := f"(gcs: {entry.remark})\n".encode() if entry.gap else entry.output.lines:
            last, writer = (
                writer,
                (entry.gap, entry.attempt, entry.output.rank, entry.output.stderr),
            )
            if text and writer != last and not text.endswith(b"\n"):
                text += b"\n"
            text += lines
    return text.decode(errors="replace")


class SubmitKeywords(Keywords, runs.RunKeywords, total=False):
    """The keyword-only arguments of `submit`."""

    group: GroupHandle | str | None
    """An existing group to run in, which stays afterwards."""
    after: JobHandle | str | Sequence[JobHandle | str] | None
    """Jobs that must succeed first."""
    array: str | range | int | None
    """The indexes of an array, as a count, a range or a text such as `0-199%16`."""


def submit(
    api: Api, command: runs.Command, group: dict[str, Any], given: Mapping[str, Any]
) -> Future[JobRecord]:
    """Validate the arguments of `submit`, send its workdir, and then the job."""
    if callable(command):
        raise InvalidArgument("command: is a function, and a job takes a command. See `group.run`")
    keywords = dict(given)
    of_run = {key: keywords.pop(key) for key in runs.RunKeywords.__annotations__ if key in keywords}
    after, existing = keywords.pop("after", None), keywords.pop("group", None)
    after = () if after is None else after
    request = SubmitJobRequest(
        name=arguments.text(group["name"], "name"),
        spec=runs.build_spec(command, **of_run),
        after=map(
            _id_of,
            [after] if isinstance(after, str | JobHandle) else arguments.sequence(after, "after"),
        ),
        array=_array_text(keywords.pop("array", None)),
    )
    if existing is None:
        bundles = [{"CPU": 1}] if group["bundles"] is None else group["bundles"]
        request.group.CopyFrom(build_spec(group | {"bundles": bundles} | keywords))
    elif group["bundles"] or group["strategy"] or keywords:
        raise InvalidArgument(
            "group: names an existing group, so no other argument may describe one"
        )
    else:
        request.placement_group_id = _id_of(existing, "group")
    return api.submit_job(request, workdir=of_run.get("workdir"))


def _id_of(given: JobHandle | GroupHandle | str, place: str = "after") -> str:
    return given.id if isinstance(given, JobHandle | GroupHandle) else arguments.text(given, place)


def _array_text(given: object) -> str:
    if given is None:
        return ""
    if isinstance(given, int) and not isinstance(given, bool):
        given = range(given)
    if isinstance(given, range) and given:
        given = f"{min(given[0], given[-1])}-{max(given[0], given[-1])}:{abs(given.step)}"
    if not isinstance(given, str):
        raise InvalidArgument(
            f"array: is {quote(given)}, must be a count, a range or a text such as '0-99%8'"
        )
    parse_array(given)
    return given.removesuffix(":1")
