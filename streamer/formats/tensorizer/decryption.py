"""tensorizer's encryption: secretbox in chunks, under a raw key or one derived by Argon2id."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from streamer.errors import BudgetError, IntegrityError, OptionError, quote
from streamer.formats.decoded import DecodedSource, Frame
from streamer.formats.parsing import require_limit, take
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source
from streamer.units import GiB, MiB

from .headers import KEY_BYTES, MAC_BYTES, Derivation, Encryption, Row, chunk_nonce

_MAX_CHUNK_BYTES = 64 * MiB
_MAX_SALTS = 4
_MAX_KDF_PASSES, _MAX_KDF_BYTES = 4, GiB  # libsodium's costliest preset.


class _MacError(IntegrityError):
    """A chunk does not match its MAC."""


def decrypted(
    job: Job, source: Source, key: str | bytes, tensors: Sequence[tuple[Row, Encryption]]
) -> tuple[Source, dict[str, int]]:
    """The plain bytes, and where each tensor lies in them. A wrong key is refused here."""
    try:
        import nacl.bindings
        import nacl.exceptions
    except ImportError:
        raise OptionError(
            f"{source.name} is encrypted, which needs PyNaCl; install tensor-streamer[crypto]"
        ) from None
    derivations = {how.derivation for _, how in tensors}
    if isinstance(key, str):
        require_limit(source, "the number of key salts", len(derivations), _MAX_SALTS)
    keys = {derivation: _key(job, source, key, derivation) for derivation in derivations}

    def decrypt(row: Row, how: Encryption, number: int, nbytes: int, at: Reader) -> list[bytes]:
        box = how.macs[number * MAC_BYTES : (number + 1) * MAC_BYTES] + take(at, nbytes)
        nonce = chunk_nonce(how.nonce, number)
        try:
            return [nacl.bindings.crypto_secretbox_open_easy(box, nonce, keys[how.derivation])]
        except nacl.exceptions.CryptoError:
            raise _MacError(
                f"{source.name}: tensor {quote(row.name)} fails authentication in chunk {number}; "
                "fetch the file again",
                source=source.name,
            ) from None

    frames, starts, shift = [], {}, 0
    for row, how in tensors:
        require_limit(source, "a cipher chunk", how.chunk_bytes, _MAX_CHUNK_BYTES)
        if row.nbytes > how.chunk_bytes and not source.sequential:
            # Leave a gap, so that the planner starts a read here and ends reads where chunks end.
            shift += MiB
        starts[row.name] = row.offset + shift
        for number, done in enumerate(range(0, row.nbytes, how.chunk_bytes)):
            offset, nbytes = row.offset + done, min(how.chunk_bytes, row.nbytes - done)
            decode = partial(decrypt, row, how, number, nbytes)
            frames.append(Frame(offset + shift, nbytes, offset, nbytes, decode))
    plain = DecodedSource(job, source, frames, source.size + shift)
    # One chunk that decrypts proves the key. A second try tells a wrong key from a damaged chunk.
    for frame in (frames if plain.sequential else sorted(frames, key=lambda it: it.size))[:2]:
        with suppress(_MacError):
            plain.read(frame.start, frame.size)
            return plain, starts
    raise IntegrityError(
        f"{plain.name} cannot be decrypted: the key is wrong, or the file is damaged; "
        "check the key",
        source=plain.name,
    )


def _key(job: Job, source: Source, key: str | bytes, derivation: Derivation | None) -> bytes:
    import nacl.pwhash

    if not isinstance(key, str):
        if len(key) != KEY_BYTES:
            raise OptionError(
                f"a raw key for {source.name} has {KEY_BYTES} bytes, not {len(key)}; "
                "give a passphrase as a str"
            )
        return key
    if derivation is None:
        raise OptionError(
            f"{source.name} was encrypted with a raw key, not a passphrase; "
            f"give the key as {KEY_BYTES} bytes"
        )
    passes, memory, salt = derivation
    require_limit(source, "its key derivation's memory", memory, _MAX_KDF_BYTES)
    work = "its key derivation's passes times memory"
    require_limit(source, work, passes * memory, _MAX_KDF_PASSES * _MAX_KDF_BYTES)
    try:
        passphrase = key.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise OptionError("the passphrase is not valid Unicode; check it") from None
    known: dict[tuple[Derivation, bytes], bytes] = job.shared("derived keys", dict)
    # One at a time: shards often share a salt, and each derivation takes much memory.
    with job.shared(_key, threading.Lock):
        job.raise_if_cancelled()
        if (derivation, passphrase) not in known:
            if not known:  # Later ones use the same memory again.
                job.claim_memory(source.name, memory)
            try:
                raw = nacl.pwhash.argon2id.kdf(KEY_BYTES, passphrase, salt, passes, memory)
            except nacl.exceptions.RuntimeError:
                raise BudgetError(
                    f"deriving the key of {source.name} needs {memory} bytes; free memory"
                ) from None
            known[derivation, passphrase] = raw
        return known[derivation, passphrase]
