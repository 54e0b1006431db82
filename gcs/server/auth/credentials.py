"""Keeps working tokens in the data folder: its owner's, and those with which others join."""

import asyncio
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from gcs.server.auth.hosts import LOOPBACK_OF, public_host
from gcs.server.auth.identity import Identity
from gcs.server.auth.principal import Role
from gcs.server.data_dir import DataDir
from gcs_common.model.errors import GcsError
from gcs_common.model.requirements import DEFAULT_NAMESPACE
from gcs_common.transport import local
from gcs_common.transport.trust import Address

log = structlog.get_logger()

_JOIN_FILE = "join.txt"
_JOIN = """\
# To add a node, run this on it:
GCS_ADDRESS={address} GCS_TOKEN={node} gcs node

# To use the namespace "default" from another machine, run this there:
export GCS_ADDRESS={address} GCS_TOKEN={user}
"""
_SECRET = re.compile(r"([\w-]+)\.[\w-]{100}")
_RETRY_INTERVAL = 1.0


@dataclass(frozen=True)
class PublishedCredentials(local.Credentials):
    """A daemon's credentials, and its file of joining commands if others can reach it."""

    join_file: Path | None = None


class CredentialFiles:
    """Each data folder has tokens of its own, so no daemon voids those of another."""

    def __init__(self, data: DataDir, identity: Identity, address: Address) -> None:
        self._data = data
        self._identity = identity
        self._address = address

    def publish(self) -> PublishedCredentials:
        """Write the files, with a new token in place of any that is missing or revoked."""
        address = self._address
        own = address._replace(host=LOOPBACK_OF.get(address.host, address.host))
        credentials = local.Credentials(str(own), self._token(local.CREDENTIALS_FILE, Role.ADMIN))
        self._data.write(local.CREDENTIALS_FILE, credentials.encode())
        self._data.write(local.AUTHORITY_FILE, self._identity.token("").root_pem)
        if not (host := public_host(address)):
            return PublishedCredentials(credentials.address, credentials.token)
        commands = _JOIN.format(
            address=shlex.quote(str(address._replace(host=host))),
            node=self._token(_JOIN_FILE, Role.NODE),
            user=self._token(_JOIN_FILE, Role.USER, DEFAULT_NAMESPACE),
        )
        self._data.write(_JOIN_FILE, commands.encode())
        return PublishedCredentials(
            credentials.address, credentials.token, self._data.path / _JOIN_FILE
        )

    async def maintain(self) -> None:
        """Publish again whenever a token that some daemon made for itself is revoked."""
        revoked = self._identity.tokens.own_revoked
        while await revoked.wait():
            try:
                self.publish()
                revoked.clear()
            except GcsError as error:
                log.warning("cannot replace a revoked token", cause=str(error))
                await asyncio.sleep(_RETRY_INTERVAL)

    def _token(self, file: str, role: Role, namespace: str = "") -> str:
        tokens = self._identity.tokens
        with suppress(OSError):
            for secret in _SECRET.findall((self._data.path / file).read_text(errors="replace")):
                if (principal := tokens.recognise(secret)) and principal.role is role:
                    return self._identity.token(secret).reveal()
        return self._identity.token(tokens.create_own(role, namespace)).reveal()
