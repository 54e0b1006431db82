"""The tokens that a cluster recognises. Of each secret, only a hash is kept."""

import asyncio
import hmac
import secrets
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from gcs.server.auth.principal import Principal, Role
from gcs.store import Store, Table
from gcs_common.model import limits
from gcs_common.model.errors import AlreadyExists, NotFound, quote
from gcs_common.transport.trust import digest
from gcs_protos.v1.storage_pb2 import StoredToken
from gcs_protos.v1.token_service_pb2 import TokenInfo

_SECRET_BYTES = 20


class TokenEntry(NamedTuple):
    """A token that has not been revoked."""

    stored: StoredToken
    principal: Principal

    @property
    def key(self) -> int:
        """Its key in the store."""
        return int(self.principal.token_id, 16)


class Tokens:
    """Is kept from one term to the next, since open connections hold its principals."""

    def __init__(self, store: Store, sign: Callable[[str], bytes]) -> None:
        self._store = store
        self._sign = sign
        self._by_digest: dict[bytes, TokenEntry] = {}
        self._by_name: dict[str, TokenEntry] = {}
        self._looked_up: set[bytes] = set()
        self.own_revoked = asyncio.Event()
        """Set when a token that a daemon made for itself is revoked."""
        self.load()

    def load(self) -> None:
        """Read the tokens from the store. Those that it no longer has are revoked."""
        rows = self._store.read(Table.TOKENS)
        stored = {token.digest: token for token in (StoredToken.FromString(r) for _, r in rows)}
        for gone in self._by_digest.keys() - stored.keys():
            self._forget(self._by_digest[gone])
        for token in stored.values():
            if entry := self._by_digest.get(token.digest):
                entry.stored.CopyFrom(token)
            else:
                self._add(token)

    def recognise(self, secret: str) -> Principal | None:
        """Whose secret this is."""
        hashed = digest(secret)
        unknown = hashed not in self._by_digest and hashed not in self._looked_up
        if unknown and self._is_sealed(secret):
            # A standby writes its own token straight to the store, so the leader has to look.
            self.load()
            self._looked_up.add(hashed)
        if (entry := self._by_digest.get(hashed)) is None:
            return None
        if not entry.principal.seed:
            entry.principal.seed = self._sign(f"seed:{secret}")
        return entry.principal

    def named(self, name: str) -> TokenEntry | None:
        """The token with a name."""
        return self._by_name.get(name)

    def infos(self) -> list[TokenInfo]:
        """The tokens, oldest first."""
        infos = (entry.stored.info for entry in self._by_name.values())
        return sorted(infos, key=lambda info: info.create_time)

    def create(self, info: TokenInfo, creator: Principal, now: float) -> TokenEntry:
        """Add a token, which the caller stores. `secret_of` tells its secret."""
        if info.name in self._by_name:
            raise AlreadyExists(f"name: a token is already named {quote(info.name)}")
        limits.check_count(len(self._by_name) + 1, limits.TOKENS, "tokens", "the cluster")
        token_id = new_token_id()
        stored = StoredToken(info=info, digest=digest(secret_of(token_id, creator)))
        stored.info.MergeFrom(
            TokenInfo(token_id=token_id, create_time=now, created_by=creator.name)
        )
        return self._add(stored)

    def info(self, token_id: str, creator: Principal) -> TokenInfo:
        """A token that `create` made."""
        if entry := self._by_digest.get(digest(secret_of(token_id, creator))):
            return entry.stored.info
        raise NotFound("the token was created, and has been revoked since")

    def revoke(self, name: str) -> TokenEntry:
        """Void a token, which the caller deletes from the store."""
        if (entry := self._by_name.get(name)) is None:
            raise NotFound(f"no token is named {quote(name)}")
        self._forget(entry)
        return entry

    def create_own(self, role: Role, namespace: str = "") -> str:
        """Make and store a token for this daemon's owner, and return its secret."""
        token_id, secret = new_token_id(), self._seal(secrets.token_hex(_SECRET_BYTES))
        info = TokenInfo(
            token_id=token_id,
            name=f"{role.name.lower()}-{token_id[:6]}@{socket.gethostname()}",
            role=TokenInfo.Role.Value(role.name),
            namespace=namespace,
            create_time=time.time(),
        )
        stored = StoredToken(info=info, digest=digest(secret))
        self._store.insert(Table.TOKENS, int(token_id, 16), stored.SerializeToString())
        self._add(stored)
        return secret

    def _seal(self, random: str) -> str:
        """Mark a secret as a daemon's own, so that a wrong one costs no read of the store."""
        seal = self._sign(f"own:{random}")[:8]
        return f"{random}_{seal.hex()}"

    def _is_sealed(self, secret: str) -> bool:
        return hmac.compare_digest(secret.encode(), self._seal(secret.partition("_")[0]).encode())

    def _add(self, stored: StoredToken) -> TokenEntry:
        info = stored.info
        principal = Principal(info.name, Role(info.role), info.token_id, info.namespace or None)
        entry = self._by_digest[stored.digest] = self._by_name[info.name] = TokenEntry(
            stored, principal
        )
        return entry

    def _forget(self, entry: TokenEntry) -> None:
        del self._by_digest[entry.stored.digest], self._by_name[entry.principal.name]
        entry.principal.revoked = True
        if not entry.stored.info.created_by:
            self.own_revoked.set()


def secret_of(token_id: str, creator: Principal) -> str:
    """The secret of a token that a caller made.

    A retry must get the same one, so it is derived. That takes the creator's own secret, which is
    not stored, and the cluster's key, which the creator never sees.
    """
    return hmac.digest(creator.seed, token_id.encode(), "sha256")[:_SECRET_BYTES].hex()


def new_token_id() -> str:
    """Random, so that daemons which share a store need not agree on the next one."""
    return f"{secrets.randbits(60):015x}"
