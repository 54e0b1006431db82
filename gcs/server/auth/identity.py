"""Who the cluster is: its id, its authority, and the secrets that it recognises."""

import hmac
import secrets
from functools import lru_cache

from gcs.server.auth.authority import Authority
from gcs.server.auth.tokens import Tokens
from gcs.store import Store, Table
from gcs_common.transport.trust import Token
from gcs_protos.v1.storage_pb2 import ClusterIdentity

GROUP_PREFIX = "group:"


class Identity:
    """Read from the store, or made and stored on the first start."""

    def __init__(self, store: Store) -> None:
        if not store.read(Table.CLUSTER):
            # A daemon that starts beside this one stores the identity before anything else.
            if any(map(store.read, Table)) and not store.read(Table.CLUSTER):
                raise LookupError("it has records, but not the cluster's identity")
            authority = Authority.create()
            new = ClusterIdentity(
                cluster_id=secrets.token_hex(12),
                authority_certificate=authority.certificate,
                authority_key=authority.key,
                secret_key=secrets.token_bytes(32),
            )
            # Of daemons that start together, all take the identity of the first.
            store.insert(Table.CLUSTER, 0, new.SerializeToString())
        record = ClusterIdentity.FromString(store.read(Table.CLUSTER)[0][1])
        self.cluster_id = record.cluster_id
        self.restored_term = record.restored_term
        self.authority = Authority(record.authority_certificate, record.authority_key)
        self._secret_key = record.secret_key
        self.tokens = Tokens(store, self._sign)
        self.group_secret = lru_cache(maxsize=1024)(self._group_secret)
        """The secret of a group. It is derived, so no record holds it."""

    def token(self, secret: str) -> Token:
        """A secret, pinned to this cluster's authority."""
        return Token(secret, self.authority.certificate)

    def peer_secret(self, agent_id: str) -> str:
        """The secret with which an agent may be asked whether it hears the daemon."""
        return f"peer:{self.proof(f'peer:{agent_id}')}"

    def proof(self, claim: str) -> str:
        """A signature of a text, which only this cluster can make."""
        return self._sign(claim)[:20].hex()

    def _sign(self, text: str) -> bytes:
        return hmac.digest(self._secret_key, text.encode(), "sha256")

    def _group_secret(self, group_id: str) -> str:
        return f"{GROUP_PREFIX}{group_id}:{self.proof(group_id)}"
