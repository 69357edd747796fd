"""Serving TLS with a certificate that may be renewed."""

import ssl
from functools import lru_cache, partial
from pathlib import Path

from streamer.errors import OptionError
from streamer.protocol.http_client import tls_context

from .renewal import Renewed


def read_certificate(cert: Path, key: Path) -> Renewed[ssl.SSLContext]:
    return Renewed("tls", partial(_read, cert, key))


def listening_context(certificate: Renewed[ssl.SSLContext]) -> ssl.SSLContext:
    """It gives each handshake the latest certificate."""

    def renew(connection: ssl.SSLObject, *_: object) -> None:
        connection.context = certificate.value

    context = certificate.value
    context.sni_callback = renew
    return context


def require_authorities(path: Path) -> None:
    try:
        tls_context(str(path))
    except OSError as error:
        raise OptionError(
            f"--peer-ca {path} cannot be read as PEM certificates: {error.strerror}"
        ) from None


def _read(cert: Path, key: Path) -> ssl.SSLContext:
    try:
        return _context(cert, key, hash((cert.read_bytes(), key.read_bytes())))
    except ssl.SSLError as error:
        is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        cause = "the key is another certificate's" if is_mismatch else "both must be whole, as PEM"
        raise OptionError(f"--tls-cert {cert} and --tls-key {key}: {cause}") from None
    except OSError as error:
        raise OptionError(f"{error.filename or cert} cannot be read: {error.strerror}") from None


@lru_cache(maxsize=1)
def _context(cert: Path, key: Path, _contents: int) -> ssl.SSLContext:
    def refuse_passphrase() -> str:  # Or OpenSSL would ask for one on the terminal.
        raise OptionError(f"--tls-key {key} is encrypted; give it without a passphrase")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, key, refuse_passphrase)
    # A client takes any bytes after its request for the reply, and stops checking that we live.
    context.num_tickets = 0
    return context
