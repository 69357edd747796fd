"""Each format's own writer, and the changes that other tools make to its files."""

import io
import pickle
import zipfile
from functools import partial

import torch
from safetensors.torch import save_file
from tensorizer import EncryptionParams, TensorSerializer

from streamer.dtypes import from_torch
from streamer.formats.safetensors import checksums
from tests.rigs.tensors import bits

KEY = bytes(range(32))


def tensorize(tensors, path, encryption=None):
    serializer = TensorSerializer(str(path), encryption=encryption)
    # It encrypts in place, and may be slow to undo that.
    serializer.write_state_dict(_cloned(tensors))
    serializer.close()
    return path


def _cloned(value):
    if isinstance(value, dict):
        return {name: _cloned(child) for name, child in value.items()}
    return [_cloned(child) for child in value] if isinstance(value, list) else value.clone()


def encrypt(tensors, path):
    return tensorize(tensors, path, EncryptionParams(KEY))


def encrypt_with(passphrase, tensors, path):
    cheap = EncryptionParams.from_string(passphrase, opslimit=1, memlimit=8192)
    return tensorize(tensors, path, cheap)


def pickled(value, path, **options):
    torch.save(value, path, **options)
    return path


legacy = partial(pickled, _use_new_zipfile_serialization=False)


def rezip(path, method=zipfile.ZIP_STORED, *, edit=None, extra=b"", zip64=False, reverse=False):
    """`edit` maps a record's name within the folder to new bytes, or to `None` to drop it."""
    with zipfile.ZipFile(path) as archive:
        records = [(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records[::-1] if reverse else records:
            data = (edit or {}).get(name.partition("/")[2], data)
            if data is not None:
                info = zipfile.ZipInfo(name)
                info.compress_type, info.extra = method, extra
                with archive.open(info, "w", force_zip64=zip64) as record:
                    record.write(data)
    return path


def rezipped(tensors, path, **options):
    return rezip(pickled(tensors, path), **options)


def with_pickle(data, path, method=zipfile.ZIP_STORED):
    """An archive with this pickle, and a storage `0` of four floats."""
    return rezip(pickled(torch.arange(4.0), path), method, edit={"data.pkl": data})


class Call:
    """Pickles as a call to a function."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def forged_view(offset, shape, stride):
    """The pickle of a view of storage `0`, which torch need not agree to."""
    storage, buffer = object(), io.BytesIO()
    pickler = pickle.Pickler(buffer, 2)
    identity = ("storage", torch.FloatStorage, "0", "cpu", 4)
    pickler.persistent_id = lambda value: identity if value is storage else None
    rebuild = torch._utils._rebuild_tensor_v2
    pickler.dump({"w": Call(rebuild, storage, offset, shape, stride, False, {})})
    return buffer.getvalue()


def plain_safetensors(tensors, path, metadata=None):
    save_file(tensors, path, metadata)
    return path


def summed_safetensors(tensors, path):
    rows, digests = [], []
    for name, tensor in tensors.items():
        hasher = checksums.hasher()
        hasher.update(bits(tensor).numpy().data)
        rows.append((name, from_torch(tensor.dtype), tuple(tensor.shape)))
        digests.append(hasher.digest())
    return plain_safetensors(tensors, path, {checksums.KEY: checksums.encode(rows, digests)})


WRITERS = {
    "safetensors": plain_safetensors,
    "summed": summed_safetensors,
    "tensorizer": tensorize,
    "encrypted": encrypt,
    "zip": pickled,
    "rezipped": partial(rezipped, extra=b"UT\5\0\1\0\0\0\0"),
    "deflated": partial(rezipped, method=zipfile.ZIP_DEFLATED),
    "legacy": legacy,
}
SUMMED = [kind for kind in WRITERS if kind not in ("safetensors", "legacy")]


def writable(kind, tensors):
    """tensorizer cannot encrypt an empty tensor."""
    return {name: t for name, t in tensors.items() if t.numel() or kind != "encrypted"}


def key_for(kind):
    return KEY if kind == "encrypted" else None


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def patch(path, position, new):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(new)
