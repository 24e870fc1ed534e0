"""Reads the files of `--tls-cert` and `--tls-key`."""

import ssl
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from cluster.config.paths import typed_path
from cluster.config.pinning import trusting_only
from cluster.config.settings import Settings
from cluster.protocol.errors import SetupError

MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Tls:
    context: ssl.SSLContext
    names: tuple[str, ...]  # that the certificate is for: host names in lower case, and then addresses
    expires: datetime
    pem: str  # the certificate as it was read, since its file may be renewed

    def certified(self, url: str) -> str:
        """Returns the URL with a host that the certificate is for, if it has one that is not a wildcard."""
        parts = urlsplit(url)
        usable = [name for name in self.names if "*" not in name]
        if parts.hostname in usable or not usable:
            return url
        host = f"[{usable[0]}]" if ":" in usable[0] else usable[0]
        return f"https://{host}:{parts.port}"

    def pinned_context(self) -> ssl.SSLContext:
        """Returns a client's context that trusts this certificate, under any name and whoever signed it."""
        return trusting_only(self.pem)


def load_tls(settings: Settings) -> Tls | None:
    """Returns what a node needs to serve HTTPS, or None for plain HTTP. It raises SetupError for a bad file."""
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    certificate_path = typed_path(settings.tls_cert)
    key_path = typed_path(settings.tls_key)
    certificate = _read_certificate(certificate_path)
    _check_key(key_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        context.load_cert_chain(certificate_path, key_path, password="")  # or OpenSSL could prompt for one
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SetupError(
                f"--tls-key {key_path} is not the key of the first certificate in {certificate_path}"
            ) from None
        raise SetupError(f"--tls-cert {certificate_path} can't be used: {error.reason or error}") from None
    pem = certificate.public_bytes(Encoding.PEM).decode()
    return Tls(context, _names(certificate), certificate.not_valid_after_utc, pem)


def _read(flag: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise SetupError(f"{flag} {path} can't be read: {error.strerror}") from None


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(_read("--tls-cert", path))
    except ValueError:
        raise SetupError(f"--tls-cert {path} holds no certificate in PEM format") from None


def _check_key(path: Path) -> None:
    try:
        load_pem_private_key(_read("--tls-key", path), password=None)
    except TypeError:
        raise SetupError(f"--tls-key {path} has a passphrase; remove it with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        raise SetupError(f"--tls-key {path} holds no private key in PEM format") from None


def _names(certificate: x509.Certificate) -> tuple[str, ...]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return ()
    hosts = [name.lower() for name in names.get_values_for_type(x509.DNSName)]
    addresses = [str(address) for address in names.get_values_for_type(x509.IPAddress)]
    return (*hosts, *addresses)
