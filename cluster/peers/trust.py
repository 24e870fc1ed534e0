"""Everything that follows from the cluster key: mutual TLS, the API token and a public fingerprint.

gRPC has no pre-shared-key TLS. So every node derives the same certificate authority from the key,
and signs its own certificate with it.
"""

import hashlib
import hmac
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

NODE_NAME = "node.ringlet"  # in every certificate: addresses change, and any member may be any node
P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
# A laptop's clock may be years out.
VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
VALID_UNTIL = datetime(9999, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Certificates:
    """What a node needs for mutual TLS, as PEM."""

    authority: bytes
    private_key: bytes
    certificate: bytes


class Trust:
    def __init__(self, key: str) -> None:
        # The fingerprint is public, so guessing the key from it must be slow.
        self._secret = hashlib.scrypt(
            key.encode(errors="surrogateescape"),
            salt=b"ringlet cluster key 1",
            n=2**15,
            r=8,
            p=1,
            maxmem=2**26,
        )

    @property
    def fingerprint(self) -> str:
        return self._derive(b"fingerprint").hex()[:16]

    @property
    def api_token(self) -> str:
        return "rl-" + self._derive(b"api token").hex()[:40]

    def certificates(self) -> Certificates:
        scalar = int.from_bytes(self._derive(b"authority")) % (P256_ORDER - 1) + 1
        authority = ec.derive_private_key(scalar, ec.SECP256R1())
        node = ec.generate_private_key(ec.SECP256R1())
        pem = serialization.Encoding.PEM
        return Certificates(
            authority=_sign(authority, authority).public_bytes(pem),
            private_key=node.private_bytes(
                pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
            certificate=_sign(node, authority).public_bytes(pem),
        )

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._secret, purpose, "sha512")


def _sign(subject: ec.EllipticCurvePrivateKey, authority: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    is_authority = subject is authority
    builder = x509.CertificateBuilder(
        issuer_name=name("Ringlet cluster"),
        subject_name=name("Ringlet cluster" if is_authority else NODE_NAME),
        public_key=subject.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=VALID_FROM,
        not_valid_after=VALID_UNTIL,
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
    if not is_authority:
        builder = builder.add_extension(
            x509.SubjectAlternativeName([x509.DNSName(NODE_NAME)]), critical=False
        )
    return builder.sign(authority, hashes.SHA256())
