"""Checkpoints to test with, and bit-exact comparison."""

import json
import math

import torch
from safetensors.torch import save_file


def random_tensor(shape, dtype, seed=0):
    """Random bits, NaNs and all."""
    generator = torch.Generator().manual_seed(seed)
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return torch.empty(shape, dtype=dtype)
    top = 2 if dtype is torch.bool else 256
    raw = torch.randint(top, (nbytes,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).view(shape)


def random_blocks(count, nbytes=8 << 20):
    """Byte tensors of one size."""
    return {f"t{n:02}": random_tensor((nbytes,), torch.uint8, n) for n in range(count)}


def small_model(seed=0, layers=4, width=256):
    """About 0.4 MiB a layer at the default width, with odd sizes and mixed dtypes."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {"steps": torch.tensor(seed), "mask": random_tensor((3,), torch.uint8, seed)}
    for n in range(layers):
        weight = torch.randn(width, width, generator=generator)
        tensors[f"layers.{n}.weight"] = weight
        tensors[f"layers.{n}.gate"] = (weight[1:] + 1).to(torch.bfloat16)
        tensors[f"layers.{n}.bias"] = torch.randn(width + 1, generator=generator).half()
    return tensors


def write(tensors, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata)
    path.chmod(0o644)
    return path


def write_sharded(tensors, folder, shards=3):
    """As transformers lays a model out. Returns the index's path."""
    weight_map = {}
    for n in range(shards):
        file = f"model-{n + 1:05}-of-{shards:05}.safetensors"
        names = list(tensors)[n::shards]
        write({name: tensors[name] for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def raw_file(header, data=b""):
    """A safetensors file that its own writer would not make."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_sparse(path, sizes):
    """Tensors of zeros that take no room on disk."""
    header, end = {}, 0
    for n, size in enumerate(sizes):
        header[f"t{n}"] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        end += size
    with path.open("wb") as file:
        file.truncate(file.write(raw_file(header)) + end)
    return path


def bits(tensor):
    flat = tensor.detach().cpu().reshape(-1)
    if not flat.numel():
        return torch.empty(0, dtype=torch.uint8)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_identical(got, expected):
    assert sorted(got) == sorted(expected)
    for name, tensor in expected.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(got[name]), bits(tensor)), name


def cast(tensors, dtype):
    ordinary = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return {name: t.to(dtype) if t.dtype in ordinary else t for name, t in tensors.items()}


FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def hard_floats(dtype):
    """Every 16-bit float. For a wider type, random bits and the values around each rounding tie."""
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16)
    if dtype.itemsize == 2:
        return every.view(dtype)
    parts = [random_tensor((dtype.itemsize << 16,), torch.uint8).view(dtype)]
    for narrow in (torch.float16, torch.bfloat16):
        exact = every.view(narrow).to(dtype)
        ties = exact[:-1] / 2 + exact[1:] / 2
        parts += [exact, ties, ties.nextafter(exact[:-1]), ties.nextafter(exact[1:])]
    return torch.cat(parts)


def assert_cast_like_torch(got, stored):
    """The same bits, except that a NaN only has to stay one."""
    expected, nan = stored.to(got.dtype), stored.isnan()
    assert nan.any()
    assert torch.equal(got.isnan(), nan)
    assert_identical({"values": got[~nan]}, {"values": expected[~nan]})
