"""The handlers of `QuotaService`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import partial
from itertools import islice

from gcs.core.slicing import Sliced
from gcs.server.auth.access import Call
from gcs.server.auth.tokens import Tokens
from gcs.server.engine import clock, pages
from gcs.server.engine.loop import Loop
from gcs.server.services.usage_report import UsageReport
from gcs_common.model import limits
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, NotFound, quote
from gcs_common.model.quantities import MEMORY
from gcs_common.model.quotas import AMOUNT_FIELDS, TeamQuota, parse_quota, parse_team, updated
from gcs_protos.v1 import quota_service_pb2 as pb

_WARNINGS = 10
_NAMES_COMPARED = 1000
_LITTLE_MEMORY = 1 << 20


class QuotaService:
    """Changes quotas through the loop, and reads what teams hold and have used."""

    def __init__(self, loop: Loop, tokens: Tokens, listings: pages.Listings) -> None:
        self._loop, self._tokens = loop, tokens
        self._state = loop.state
        self._scheduler = loop.state.scheduler
        self._listings = listings

    def set_quotas(self, call: Call, request: pb.SetQuotasRequest) -> None:
        count = len(request.quotas) + len(request.remove)
        limits.check_count(count, limits.QUOTAS_PER_REQUEST, "teams", "request")
        quotas = [parse_quota(quota, f"quotas[{i}].") for i, quota in enumerate(request.quotas)]
        removed = [parse_team(name, f"remove[{i}]") for i, name in enumerate(request.remove)]
        for name, times in Counter([*(q.namespace for q in quotas), *removed]).most_common(1):
            if times > 1:
                raise InvalidArgument(f"request: names the team {quote(name)} twice")
        if request.validate_only:
            self._check(quotas, removed)
            call.finish(pb.SetQuotasResponse(warnings=self._warnings(quotas)))
            return
        self._loop.write(
            call,
            request,
            request.request_id,
            partial(self._set, call, quotas, removed),
            lambda _: pb.SetQuotasResponse(warnings=self._warnings(quotas)),
        )

    def update_quota(self, call: Call, request: pb.UpdateQuotaRequest) -> None:
        namespace = parse_team(request.quota.namespace, "namespace")

        def present() -> TeamQuota:
            stored = self._state.quotas.get(namespace)
            return stored.quota if stored else TeamQuota(namespace)

        def update() -> None:
            self._set(call, [updated(present(), request.quota, request.unset)], ())

        def respond(_: object) -> pb.UpdateQuotaResponse:
            quota = present()
            return pb.UpdateQuotaResponse(quota=quota.to_proto(), warnings=self._warnings([quota]))

        self._loop.write(call, request, request.request_id, update, respond)

    def list_teams(self, call: Call, request: pb.ListTeamsRequest) -> None:
        def snapshot() -> list[bytes]:
            return [team.SerializeToString() for team in self._scheduler.teams()]

        revision = self._state.revision
        call.finish(self._listings.page(request, pb.ListTeamsResponse, None, snapshot, revision))

    def list_usage(self, call: Call, request: pb.ListUsageRequest) -> None:
        report = UsageReport(request, own := call.principal.namespace)

        def answer() -> Sliced[None]:
            records: Sequence[bytes] = ()
            if not request.page_token:
                records = yield from report.encode(self._state.usage, clock.now())
            page = partial(self._listings.page, request, pb.ListUsageResponse, own)
            call.finish(page(lambda: records, self._state.revision))

        self._loop.serve(call, answer())

    def _set(self, call: Call, quotas: Sequence[TeamQuota], removed: Sequence[str]) -> None:
        self._check(quotas, removed)
        self._state.set_quotas(quotas, removed, str(call.principal))

    def _check(self, quotas: Sequence[TeamQuota], removed: Sequence[str]) -> None:
        stored = self._state.quotas
        for name in removed:
            if name not in stored:
                near = get_close_matches(name, islice(stored, _NAMES_COMPARED), n=1)
                hint = f"; did you mean {quote(near[0])}?" if near else ""
                raise NotFound(f"the team {quote(name)} has no quota{hint}")
        total = len(stored) - len(removed) + sum(quota.namespace not in stored for quota in quotas)
        if total > limits.QUOTAS:
            raise FailedPrecondition(
                f"there would be {total:,} quotas, and the limit is {limits.QUOTAS:,}"
            )

    def _warnings(self, quotas: Sequence[TeamQuota]) -> list[str]:
        slips = islice(self._slips(quotas), _WARNINGS)
        return [f"the quota of {quote(team)}: {problem}" for team, problem in slips]

    def _slips(self, quotas: Sequence[TeamQuota]) -> Iterator[tuple[str, str]]:
        """What may have been mistyped, with its team."""
        teams = {key: q.namespace for q in quotas for f in AMOUNT_FIELDS for key in getattr(q, f)}
        yield from ((teams[key], why) for key, why in self._scheduler.nodes.unknown_keys(teams))
        for quota in quotas:
            for field in AMOUNT_FIELDS:
                if 0 < (size := getattr(quota, field).get(MEMORY, 0)) < _LITTLE_MEMORY:
                    yield (
                        quota.namespace,
                        f"{field}: memory is {size} bytes; did you mean {size}Gi?",
                    )
        known = {token.namespace for token in self._tokens.infos()}
        known |= {curve.namespace for curve in self._state.usage.curves}
        # A namespace that gets a quota of its own here was not the one that was meant.
        others = sorted(known - {"", *(quota.namespace for quota in quotas)})[:_NAMES_COMPARED]
        for name in islice((q.namespace for q in quotas if q.namespace not in known), _WARNINGS):
            for near in get_close_matches(name, others, n=1, cutoff=0.75):
                yield name, f"that namespace has no token and no usage; did you mean {quote(near)}?"
