"""tensorizer's encryption: secretbox in chunks, under a raw key or one derived by Argon2id."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType

from streamer.errors import BudgetError, IntegrityError, OptionError, quote
from streamer.formats.decoded import DecodedSource, Segment
from streamer.formats.limits import (
    MAX_CIPHER_CHUNK_BYTES,
    MAX_KDF_BYTES,
    MAX_KDF_SALTS,
    MAX_KDF_WORK,
    past_limit,
)
from streamer.formats.reading import take
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import MiB

from .records import MAC_BYTES, NONCE_BYTES, Cipher, Derivation, Row

_KEY_BYTES = 32


class _ForgedError(IntegrityError):
    """A chunk does not match its MAC."""


def decrypted(
    job: Job, source: Source, key: str | bytes, tensors: Sequence[tuple[Row, Cipher]]
) -> tuple[Source, dict[str, int]]:
    """The plain bytes, and where each tensor lies in them. A wrong key is refused here."""
    derivations = {cipher.derivation for _, cipher in tensors}
    if isinstance(key, str) and len(derivations) > MAX_KDF_SALTS:
        raise past_limit(source, "the number of key salts", len(derivations), MAX_KDF_SALTS)
    keys = {derivation: _key(job, source, key, derivation) for derivation in derivations}
    segments: list[Segment] = []
    starts = {}
    shift = 0
    for row, cipher in tensors:
        if cipher.chunk_bytes > MAX_CIPHER_CHUNK_BYTES:
            raise past_limit(source, "a cipher chunk", cipher.chunk_bytes, MAX_CIPHER_CHUNK_BYTES)
        if row.nbytes > cipher.chunk_bytes and not source.sequential:
            # A hole makes reads start afresh here, so that they tend to end where chunks do.
            shift += MiB
        starts[row.name] = row.offset + shift
        segments += _chunks(source, row, cipher, keys[cipher.derivation], shift)
    plain = DecodedSource(job, source, segments, source.size + shift)
    _try_key(plain, segments)
    return plain, starts


def _chunks(source: Source, row: Row, cipher: Cipher, key: bytes, shift: int) -> list[Segment]:
    first_nonce = int.from_bytes(cipher.nonce, "little")

    def open_chunk(number: int, nbytes: int, reader: Reader) -> list[bytes]:
        nonce = ((first_nonce + number) % 256**NONCE_BYTES).to_bytes(NONCE_BYTES, "little")
        box = cipher.macs[number * MAC_BYTES : (number + 1) * MAC_BYTES] + take(reader, nbytes)
        nacl = _nacl(source)
        try:
            return [nacl.bindings.crypto_secretbox_open_easy(box, nonce, key)]
        except nacl.exceptions.CryptoError:
            raise _ForgedError(
                f"{source.name}: tensor {quote(row.name)} fails authentication in chunk {number}; "
                "fetch the file again",
                source=source.name,
            ) from None

    chunks = []
    for number, done in enumerate(range(0, row.nbytes, cipher.chunk_bytes)):
        offset, nbytes = row.offset + done, min(cipher.chunk_bytes, row.nbytes - done)
        decode = partial(open_chunk, number, nbytes)
        chunks.append(Segment(offset + shift, nbytes, offset, nbytes, decode))
    return chunks


def _try_key(plain: Source, segments: Sequence[Segment]) -> None:
    # One chunk that opens proves the key. A second try tells a wrong key from a damaged chunk.
    for segment in segments[:2] if plain.sequential else sorted(segments, key=lambda s: s.size)[:2]:
        with suppress(_ForgedError):
            plain.read(segment.start, segment.size)
            return
    raise IntegrityError(
        f"{plain.name} cannot be decrypted: the key is wrong, or the file is damaged; "
        "check the key",
        source=plain.name,
    )


def _key(job: Job, source: Source, key: str | bytes, derivation: Derivation | None) -> bytes:
    if not isinstance(key, str):
        if len(key) != _KEY_BYTES:
            raise OptionError(
                f"a raw key for {source.name} has {_KEY_BYTES} bytes, not {len(key)}; "
                "give a passphrase as a str"
            )
        return key
    if derivation is None:
        raise OptionError(
            f"{source.name} was encrypted with a raw key, not a passphrase; "
            f"give the key as {_KEY_BYTES} bytes"
        )
    passes, memory, salt = derivation
    if memory > MAX_KDF_BYTES:
        raise past_limit(source, "its key derivation's memory", memory, MAX_KDF_BYTES)
    if passes * memory > MAX_KDF_WORK:
        what = "its key derivation's passes times memory"
        raise past_limit(source, what, passes * memory, MAX_KDF_WORK)
    try:
        passphrase = key.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise OptionError("the passphrase is not valid Unicode; check it") from None
    nacl = _nacl(source)
    known: dict[tuple[Derivation, bytes], bytes] = job.shared(Derivation, dict)
    # One at a time: shards often share a salt, and each derivation takes much memory.
    with job.shared(_key, threading.Lock):
        job.raise_if_cancelled()
        if (derivation, passphrase) not in known:
            if not known:  # Later ones use the same memory again.
                job.guard.check_memory(source.name, memory)
            try:
                raw = nacl.pwhash.argon2id.kdf(_KEY_BYTES, passphrase, salt, passes, memory)
            except nacl.exceptions.RuntimeError:
                raise BudgetError(
                    f"deriving the key of {source.name} needs {memory} bytes; free memory"
                ) from None
            known[derivation, passphrase] = raw
        return known[derivation, passphrase]


def _nacl(source: Source) -> ModuleType:
    try:
        import nacl.bindings
        import nacl.exceptions
        import nacl.pwhash
    except ImportError:
        raise OptionError(
            f"{source.name} is encrypted, which needs PyNaCl; install tensor-streamer[crypto]"
        ) from None
    return nacl
