"""The cluster's own certificate authority, which tokens pin."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_der_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gcs.rpc import KeyPair

RENEWAL_POINT = 1 / 3
"""The part of its life after which a certificate is renewed. The rest rides out an outage."""

_LIFETIME = timedelta(days=20 * 365)
_CLOCK_SKEW = timedelta(days=1)
# A strict verifier, as Python's is from 3.13, wants this and the identifiers of keys.
_SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=False,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class Authority:
    """Issues the certificates with which daemon and agents prove themselves."""

    def __init__(self, certificate: bytes, key: bytes) -> None:
        self.certificate = certificate
        self.key = key
        self._root = x509.load_der_x509_certificate(certificate)
        signer = load_der_private_key(key, password=None)
        assert isinstance(signer, ec.EllipticCurvePrivateKey)
        self._signer = signer

    @classmethod
    def create(cls) -> Self:
        """A new authority. Its certificate is kept small, since every token holds it."""
        key, name = _new_key(), _name("gcs")
        certificate = (
            _builder(name, name, key, datetime.now(UTC) + _LIFETIME)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_SIGNS_CERTIFICATES, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate.public_bytes(Encoding.DER), _encode(key, Encoding.DER))

    def issue(self, hosts: Iterable[str], seconds: float) -> KeyPair:
        """A key and a server certificate for these host names and IP addresses."""
        key, until = _new_key(), datetime.now(UTC) + timedelta(seconds=seconds)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._signer.public_key())
        certificate = (
            _builder(_name("gcs server"), self._root.subject, key, until)
            .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(signer, critical=False)
            .sign(self._signer, hashes.SHA256())
        )
        return KeyPair(_encode(key, Encoding.PEM), certificate.public_bytes(Encoding.PEM))


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _encode(key: ec.EllipticCurvePrivateKey, encoding: Encoding) -> bytes:
    return key.private_bytes(encoding, PrivateFormat.PKCS8, NoEncryption())


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, until: datetime
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.now(UTC) - _CLOCK_SKEW,
        not_valid_after=until,
    )
