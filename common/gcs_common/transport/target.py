"""Whom a connection talks to, and how it knows that it has reached them."""

import os
from dataclasses import dataclass
from typing import Self

import grpc

from gcs_common.model.errors import InvalidArgument, Unauthenticated, Unavailable
from gcs_common.transport import local
from gcs_common.transport.trust import DAEMON_NAME, Address, Token

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # A shared subchannel would bring its own, slower back-off to every reconnection.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_retries": 0,
    # Despite its name, this bounds one attempt to connect.
    "grpc.min_reconnect_backoff_ms": 5_000,
    "grpc.keepalive_time_ms": 5_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}

# With another daemon to turn to, a frozen one is left about as soon as it is replaced.
_FAILOVER_OPTIONS = {
    "grpc.min_reconnect_backoff_ms": 3_000,
    "grpc.keepalive_time_ms": 2_000,
    "grpc.keepalive_timeout_ms": 3_000,
    "grpc.http2.ping_timeout_ms": 3_000,
}


@dataclass(frozen=True)
class Target:
    """Addresses to try in turn, the token to present, and the name that the server must prove."""

    addresses: tuple[Address, ...]
    token: Token
    server_name: str = DAEMON_NAME

    @classmethod
    def discover(cls, address: str | None = None, token: str | None = None) -> Self:
        """Find the daemon from the arguments, the environment, then the local daemon's file."""
        for name, value in (("address", address), ("token", token)):
            if not isinstance(value, str | None):
                raise InvalidArgument(f"{name}: must be a string, not {type(value).__name__}")
        address = address or os.environ.get("GCS_ADDRESS")
        token = token or os.environ.get("GCS_TOKEN")
        if not (address and token) and (found := local.Credentials.read(local.local_data_dir())):
            address, token = address or found.address, token or found.token
        if not address:
            raise Unavailable(
                "no daemon was found. Start one with `gcs up`, or set GCS_ADDRESS and GCS_TOKEN"
            )
        if not token:
            raise Unauthenticated(f"no token for {address} was found. Set GCS_TOKEN")
        return cls(tuple(Address.parse(part) for part in address.split(",")), Token.parse(token))

    def open(self, address: Address) -> grpc.Channel:
        """A channel on which nothing is sent until the server has proved itself."""
        credentials, options = self.channel_settings(address)
        if credentials is None:
            return grpc.insecure_channel(address.target, options)
        return grpc.secure_channel(address.target, credentials, options)

    def channel_settings(
        self, address: Address
    ) -> tuple[grpc.ChannelCredentials | None, list[tuple[str, int | str]]]:
        """The credentials, unless the address is plaintext, and the options of such a channel."""
        options: dict[str, int | str] = {**_CHANNEL_OPTIONS}
        if len(self.addresses) > 1:
            options.update(_FAILOVER_OPTIONS)
        # https_proxy is there for the internet. Only grpc_proxy says that a cluster is behind one.
        if address.is_loopback or (address.is_private and not os.environ.get("grpc_proxy")):  # noqa: SIM112
            options["grpc.enable_http_proxy"] = 0
        if address.plaintext:
            return None, list(options.items())
        root = None
        if self.token.root:
            root = self.token.root_pem
            options["grpc.ssl_target_name_override"] = self.server_name
        return grpc.ssl_channel_credentials(root), list(options.items())

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The header that carries the token."""
        return (("authorization", f"Bearer {self.token.secret}"),)
