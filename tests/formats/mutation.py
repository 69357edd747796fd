"""Valid files to mutate, and the rule that every mutant must keep. Shared with fuzz/."""

import struct
import warnings
import zipfile

import torch

import streamer
from streamer.errors import FormatError, IntegrityError
from tests.formats.writers import WRITERS, key_for

_EDGES = [0, 1, 0x7F, 0xFF, 0xFFFF, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**64 - 1]


def seed_file(kind, path):
    """A small valid file that uses most of what its format can say."""
    base = torch.arange(12.0).reshape(3, 4)
    value = {"w": base, "é": base.bfloat16(), "n": torch.tensor(3), "b": base > 4}
    if kind in ("tensorizer", "encrypted"):
        value |= {"meta": torch.ones(2, 3, device="meta"), "in": {"list": [base + 1]}}
        return _without_padding(WRITERS[kind](value, path).read_bytes())
    value["none"] = torch.empty(0, 2)
    if kind not in ("safetensors", "summed"):
        value |= {"in": [base.T, {0: torch.nn.Parameter(base[1:])}], "u": base.to(torch.uint16)}
        value["z"] = base.cfloat().conj()
    return WRITERS[kind](value, path).read_bytes()


def seed_pickle(path, protocol=2):
    seed_file("zip", path)
    torch.save(torch.load(path), path, pickle_protocol=protocol)
    with zipfile.ZipFile(path) as archive:
        return archive.read(archive.namelist()[0])


def _without_padding(data):
    """tensorizer pads its index to 256 KiB, where most mutations would go to waste."""
    count, length = struct.unpack_from("<QQ", data, 57)
    position, spots = 73, []
    for _ in range(count):
        position += 3 + struct.unpack_from("<H", data, position)[0]
        position += 1 + data[position]
        position += 1 + 4 * data[position]
        spots.append(position)
        position += 24
    cut = 73 + length - position
    short = bytearray(data[:position] + data[73 + length :])
    struct.pack_into("<Q", short, 65, length - cut)
    for spot in spots:
        struct.pack_into(
            "<QQ", short, spot, *(n - cut for n in struct.unpack_from("<QQ", data, spot))
        )
    return bytes(short)


def mutate(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, width = random.randrange(len(data)), random.choice([1, 2, 4, 8])
        match random.randrange(8):
            case 0:
                del data[at : at + width]
            case 1:
                data[at:at] = random.randbytes(width)
            case 2:
                other = random.randrange(len(data))
                data[at : at + width] = data[other : other + width]
            case 3:
                data[at : at + width] = random.choice(_EDGES).to_bytes(8, "little")[:width]
            case 4:
                data[at] = random.randrange(256)
            case _:
                data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def load_or_refuse(kind, path, verify):
    """The tensors, or `None` for a proper refusal, and the warnings. Anything else escapes."""
    refusals = (FormatError, IntegrityError) if verify or key_for(kind) else FormatError
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            return streamer.load(path, verify=verify, key=key_for(kind)), warned
        except refusals:
            return None, warned
