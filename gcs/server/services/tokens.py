"""The handlers of `TokenService`."""

import asyncio
from collections.abc import Sequence
from operator import attrgetter

from gcs.rpc import Router
from gcs.server.auth.access import Call
from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Principal
from gcs.server.auth.tokens import secret_of
from gcs.server.engine import clock, pages
from gcs.server.engine.loop import Loop, Observer
from gcs.server.engine.state import Commit
from gcs.store import Table
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument, NotFound, Unauthenticated
from gcs_common.model.requirements import parse_namespace
from gcs_protos.v1 import token_service_pb2 as pb

_ROLES = [name for name, value in pb.TokenInfo.Role.items() if value]


class TokenService(Observer):
    """Changes tokens through the loop, and ends the calls of those that it revokes."""

    def __init__(
        self, loop: Loop, identity: Identity, router: Router[Principal], listings: pages.Listings
    ) -> None:
        self._loop = loop
        self._state = loop.state
        self._identity = identity
        self._tokens = identity.tokens
        self._router = router
        self._listings = listings
        self._revoking = False

    def create_token(self, call: Call, request: pb.CreateTokenRequest) -> None:
        wanted = _parse_token(request)

        def create() -> list[str]:
            entry = self._tokens.create(wanted, call.principal, clock.now())
            self._state.put(Table.TOKENS, entry.key, entry.stored.SerializeToString())
            return [entry.principal.token_id]

        def respond(ids: Sequence[str]) -> pb.CreateTokenResponse | None:
            try:
                info = self._tokens.info(ids[0], call.principal)
            except NotFound as error:
                call.fail(error)
                return None
            token = self._identity.token(secret_of(info.token_id, call.principal))
            return pb.CreateTokenResponse(info=info, token=token.reveal())

        self._loop.write(call, request, request.request_id, create, respond)

    def list_tokens(self, call: Call, request: pb.ListTokensRequest) -> None:
        def snapshot() -> list[bytes]:
            return [info.SerializeToString() for info in self._tokens.infos()]

        revision = self._state.revision
        call.finish(self._listings.page(request, pb.ListTokensResponse, None, snapshot, revision))

    def revoke_token(self, call: Call, request: pb.RevokeTokenRequest) -> None:
        name = limits.check_name(request.name, "name")

        def revoke() -> None:
            entry = self._tokens.revoke(name)
            self._state.put(Table.TOKENS, entry.key, None)
            self._revoking = True

        self._loop.write(
            call, request, request.request_id, revoke, lambda _: pb.RevokeTokenResponse()
        )

    def committed(self, commit: Commit) -> None:
        if self._revoking:
            self._revoking = False
            # A timer runs after this commit's replies have been sent, so a token can revoke itself.
            asyncio.get_running_loop().call_later(0, self._dismiss)

    def _dismiss(self) -> None:
        self._router.dismiss(attrgetter("revoked"), Unauthenticated("the token was revoked"))


def _parse_token(request: pb.CreateTokenRequest) -> pb.TokenInfo:
    name = limits.check_name(request.name, "name")
    if not name or name != name.strip():
        raise InvalidArgument(f"name: {name!r} is empty or padded")
    if not request.role or request.role not in pb.TokenInfo.Role.values():
        raise InvalidArgument(f"role: is {request.role}, must be one of {', '.join(_ROLES)}")
    if request.role == pb.TokenInfo.USER:
        namespace = parse_namespace(request.namespace)
        return pb.TokenInfo(name=name, role=request.role, namespace=namespace)
    if request.namespace:
        raise InvalidArgument("namespace: only a user token is limited to one")
    return pb.TokenInfo(name=name, role=request.role)
