"""Lets agents back in after a restore, which voids the tokens that they were started with.

Restarting an agent with a new token would end its work. So each gets a secret when it enrolls,
which is good for that agent alone, and only once the cluster has been restored since. An agent
that presents it is put in quarantine.
"""

import hmac
import secrets
import time

from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Principal
from gcs.server.auth.tokens import TokenEntry, Tokens, new_token_id
from gcs_common.model.errors import PermissionDenied
from gcs_protos.v1.storage_pb2 import StoredToken
from gcs_protos.v1.token_service_pb2 import TokenInfo

RETURN_PREFIX = "agent:"
TOKEN_NAME = "agents-from-before-the-restore"


class ReturningAgent(Principal):
    """An agent that enrolled before the restore."""

    def __init__(self, token: Principal, agent_id: str) -> None:
        self.name, self.role, self.token_id = token.name, token.role, token.token_id
        self._token, self.agent_id = token, agent_id

    @property
    def revoked(self) -> bool:  # type: ignore[override]
        return self._token.revoked

    def new_agent_id(self) -> str:
        raise PermissionDenied("an agent's own secret cannot enroll another")

    def check_agent(self, agent_id: str) -> None:
        if agent_id != self.agent_id:
            raise PermissionDenied("an agent's own secret is good for that agent alone")


def return_secret(identity: Identity, agent_id: str, term: int) -> str:
    """The secret of an agent that enrolls in this term."""
    return _sign(identity, f"{RETURN_PREFIX}{agent_id}:{term}")


def recognise(identity: Identity, secret: str) -> Principal | None:
    """The agent whose secret this is, if it is good now."""
    claim = secret.rpartition(":")[0]
    if not hmac.compare_digest(secret.encode(), _sign(identity, claim).encode()):
        return None
    _, agent_id, term = claim.split(":")
    entry = returning_entry(identity.tokens)
    if entry is None or int(term) >= identity.restored_term:
        return None
    return ReturningAgent(entry.principal, agent_id)


def returning_entry(tokens: Tokens) -> TokenEntry | None:
    """The token that a restore made, and not one to which an admin has since given its name."""
    entry = tokens.named(TOKEN_NAME)
    return None if entry is None or entry.stored.info.created_by else entry


def returning_token() -> dict[int, bytes]:
    """The record of a token that has no secret, and whose revocation shuts these agents out."""
    token_id = new_token_id()
    info = TokenInfo(
        token_id=token_id, name=TOKEN_NAME, role=TokenInfo.NODE, create_time=time.time()
    )
    stored = StoredToken(info=info, digest=secrets.token_bytes(32))
    return {int(token_id, 16): stored.SerializeToString()}


def _sign(identity: Identity, claim: str) -> str:
    return f"{claim}:{identity.proof(claim)}"
