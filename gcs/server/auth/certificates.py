"""The certificates with which the daemon proves itself, kept fresh while it runs."""

import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import structlog
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from gcs.rpc import KeyPair
from gcs.server.auth.authority import RENEWAL_POINT, Authority
from gcs.server.auth.hosts import LOOPBACK_OF, public_host
from gcs.server.settings import Settings
from gcs_common.model.errors import InvalidArgument
from gcs_common.transport.trust import DAEMON_NAME, Address

log = structlog.get_logger()


class Certificates:
    """Renews what is due when a connection asks, so there is no timer to miss."""

    def __init__(self, settings: Settings, authority: Authority, address: Address) -> None:
        self._authority = authority
        self._lifetime = settings.certificate_lifetime
        self._lock = threading.Lock()
        self._hosts = [DAEMON_NAME]
        self._files: tuple[Path, Path] | None = None
        self._own: list[KeyPair] = []
        self._seen: KeyPair | None = None
        if settings.tls_key and settings.tls_cert:
            self._files = (settings.tls_key, settings.tls_cert)
            self._read_own(*self._files)
        else:
            local = {"localhost", *LOOPBACK_OF.values()}
            self._hosts += sorted({*local, socket.gethostname(), public_host(address)} - {""})
        self._issue()

    def current(self) -> Sequence[KeyPair]:
        """gRPC shows the pair that has the name a client asks for, or else the first."""
        with self._lock:
            if not 0 <= time.time() - self._issued_at < self._lifetime * RENEWAL_POINT:
                self._issue()
            if self._files is not None:
                try:
                    self._read_own(*self._files)
                except InvalidArgument as error:
                    # As when only one of the two files has been replaced so far.
                    log.warning("keeping the previous certificate", cause=str(error))
            return [*self._own, self._issued]

    def _issue(self) -> None:
        self._issued_at = time.time()
        self._issued = self._authority.issue(self._hosts, self._lifetime)

    def _read_own(self, key_file: Path, chain_file: Path) -> None:
        try:
            pair = KeyPair(key_file.read_bytes(), chain_file.read_bytes())
            if pair == self._seen:
                return
            self._seen = pair
            leaf = x509.load_pem_x509_certificates(pair.certificate_chain)[0]
            if load_pem_private_key(pair.private_key, None).public_key() != leaf.public_key():
                raise ValueError("the key is not that of the certificate")
        except (OSError, TypeError, ValueError, UnsupportedAlgorithm) as error:
            raise InvalidArgument(
                f"tls_cert: cannot use {chain_file} with {key_file}: {error}"
            ) from None
        self._own = [pair]
        log.info("using a certificate", file=str(chain_file), expiry=str(leaf.not_valid_after_utc))
