"""Tokens, addresses, and the names under which daemon and agents prove themselves."""

import base64
import hashlib
import ipaddress
import re
import ssl
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gcs_common.model.errors import InvalidArgument, quote

DAEMON_NAME = "daemon.gcs.internal"
DEFAULT_PORT = 7420

_PLAINTEXT = "http://"
_PRIVATE_DOMAINS = (".internal", ".local", ".svc")
_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_TOKEN = re.compile(r"(?P<secret>[\w:-]+)(?:\.(?P<root>[\w-]+))?", re.ASCII)


def agent_name(agent_id: str) -> str:
    """The name in an agent's certificate."""
    return f"{agent_id}.agent.gcs.internal"


def digest(secret: str) -> bytes:
    """What is kept of a secret in order to recognise it."""
    return hashlib.sha256(secret.encode()).digest()


@dataclass(frozen=True)
class Token:
    """A secret, and the authority that a server must have a certificate from to be told it.

    Without `root`, the server must have a publicly trusted certificate for its host name.
    """

    secret: str = field(repr=False)
    root: bytes = field(default=b"", repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the form that `reveal` writes."""
        damaged = InvalidArgument("token: is cut short or damaged; copy the whole of it")
        if not (match := _TOKEN.fullmatch(text.strip())):
            raise damaged
        try:
            token = cls(match["secret"], base64.urlsafe_b64decode((match["root"] or "") + "=="))
            if token.root:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=token.root)
        except (ValueError, ssl.SSLError):
            raise damaged from None
        return token

    def reveal(self) -> str:
        """The token as one word that is safe in a shell, a header or a URL."""
        root = base64.urlsafe_b64encode(self.root).decode().rstrip("=")
        return f"{self.secret}.{root}" if root else self.secret

    @property
    def root_pem(self) -> bytes:
        """The pinned authority's certificate."""
        return ssl.DER_cert_to_PEM_cert(self.root).encode()


class Address(NamedTuple):
    """Where a server listens: `host:port`, or `http://host:port` for plaintext on loopback."""

    host: str
    port: int
    plaintext: bool = False

    @classmethod
    def parse(cls, text: str, place: str = "address") -> Self:
        """Read an address; the port is optional."""
        text = text.strip()
        match = _ADDRESS.fullmatch(text.removeprefix(_PLAINTEXT).removeprefix("https://"))
        if not match or int(match["port"] or 0) > 65535:
            raise InvalidArgument(f"{place}: {quote(text)} is not of the form host:port")
        port = int(match["port"] or DEFAULT_PORT)
        address = cls(match["v6"] or match["host"], port, text.startswith(_PLAINTEXT))
        if address.plaintext and not address.is_loopback:
            raise InvalidArgument(f"{place}: plaintext is for loopback only, not {address.host}")
        return address

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_private(self) -> bool:
        """Whether the address, or the form of the name, shows that it is not on the internet."""
        try:
            return not ipaddress.ip_address(self.host).is_global
        except ValueError:
            return "." not in self.host or self.host.rstrip(".").lower().endswith(_PRIVATE_DOMAINS)

    @property
    def target(self) -> str:
        """`host:port`, as gRPC takes it."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return _PLAINTEXT * self.plaintext + self.target
