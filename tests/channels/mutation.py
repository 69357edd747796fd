"""A version in plain pieces, and sealing them with valid checksums again. Shared with fuzz/.

A mutant of the stored file would nearly always fail a checksum, and never reach the parsers.
"""

import json
from contextlib import closing

import numpy as np
import zstandard

from streamer.config import Config
from streamer.dtypes import DTYPES
from streamer.errors import FormatError, IntegrityError
from streamer.formats.channel.manifest import Manifest, encode_manifest
from streamer.formats.channel.patches import digest
from streamer.formats.channel.source import Base, Delta, VersionSource
from streamer.runtime.job import Job
from streamer.sources.base import Reader, Source, copy_across
from streamer.writers.publishing.snapshot import Snapshot, Update
from streamer.writers.publishing.targets import header_for


class BytesSource(Source):
    name, version = "input", None

    def __init__(self, data):
        self.head, self.size = data, len(data)

    def reader(self, offset, nbytes):
        assert 0 <= offset < offset + nbytes <= self.size
        return _BytesReader(memoryview(self.head)[offset : offset + nbytes])


class _BytesReader(Reader):
    def __init__(self, data):
        self._data = data

    def fill(self, buffers):
        assert sum(map(len, buffers)) <= len(self._data)
        self._data = self._data[copy_across([self._data], buffers) :]


def seed_pieces():
    """The header, the three sections and the delta of a version with each kind of patch."""
    snapshot, noise = Snapshot(1024), np.random.default_rng(0).bytes(1024)
    sparse = (np.arange(200) % 50 == 0).astype("<u4").tobytes()
    tensors = [("noise", "uint8", 1024, noise), ("é", "float32", 200, sparse)]
    tensors += [("gone", "uint8", 224, bytes(224)), ("ones", "int16", 600, b"\1" * 1200)]
    for version in (1, 2):
        with closing(Update(snapshot, version, None)) as update:
            for name, dtype, size, data in tensors:
                if version == 1 or name != "gone":
                    data = data if version == 2 else bytes(len(data))
                    update.add(name, DTYPES[dtype], (size,), [memoryview(data)])
            update.tie("tied", "ones")
            delta = update.finish()
    assert {patch[1] for patch in delta.patches} == {0, 1, 2}
    header = header_for("0" * 16, 2, snapshot, {})
    header = type(header)(**vars(header) | {"start": 1, "full": 1, "parts": [delta.unsent_bytes]})
    data = encode_manifest(header, delta.patches, snapshot.all_digests(), snapshot.layout)
    end = 28 + int.from_bytes(data[8:12], "little")
    fields, sections = json.loads(data[28:end]), []
    for size, _ in fields.pop("sections"):
        sections.append(zstandard.decompress(data[end : end + size]))
        end += size
    return [json.dumps(fields).encode(), *sections, b"".join(delta.unsent)]


def sealed(pieces, tensors_frame=None):
    text, *sections, delta = pieces
    frames = [zstandard.compress(it, 1) for it in sections]
    frames[2] = tensors_frame or frames[2]
    listed = json.dumps([(len(it), digest(it).hex()) for it in frames]).encode()
    text = b'{"sections": %s, %s' % (listed, text[1:])
    prefix = b"\x89STRVER\n" + len(text).to_bytes(4, "little") + digest(text)
    return b"".join([prefix, text, *frames]), delta


def read_or_refuse(files):
    """The refusal, or `None` once every tensor has been read. Any other error escapes."""
    data, part = map(BytesSource, files)
    with closing(Job(Config())) as job:
        try:
            manifest = Manifest(job, data)
            contents, sizes = manifest.contents(), manifest.header.parts
            if sizes != [part.size]:
                return FormatError("the resolver refuses a part of another size")
            delta = Delta(manifest.patches(), [(part, 0)])
            source = VersionSource(job, "input", manifest, contents, Base(0, {}), [delta])
            for entry in source.index(verify=True).entries:
                source.read(entry.offset, min(entry.nbytes, 1 << 20))
        except (FormatError, IntegrityError) as error:
            return error
    return None
