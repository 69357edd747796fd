"""Each format's own reader, with every check that it offers."""

import zipfile

import pytest
import torch
from safetensors.torch import load_file
from tensorizer import DecryptionParams, TensorDeserializer

SUFFIXES = (".safetensors", ".pt", ".tensors")
each_format = pytest.mark.parametrize("suffix", SUFFIXES)


def read_tensorizer(path, key=None):
    secret = None
    if key is not None:
        secret = (
            DecryptionParams.from_string if isinstance(key, str) else DecryptionParams.from_key
        )(key)
    with TensorDeserializer(path, device="cpu", verify_hash=True, encryption=secret) as file:
        return {name: tensor.detach() for name, tensor in file.items()}


def read_pt(path, mmap=False):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=mmap)


def read(path):
    return {".safetensors": load_file, ".pt": read_pt, ".tensors": read_tensorizer}[path.suffix](
        path
    )


def resolved(tensors):
    return {name: tensor.detach().resolve_conj().resolve_neg() for name, tensor in tensors.items()}


def awkward_tensors(device="cpu"):
    """Every way for a tensor not to be just its storage."""
    generator = torch.Generator().manual_seed(0)
    base = torch.randn(96, 130, generator=generator).to(device)
    waves = torch.randn(40, 50, dtype=torch.complex64, generator=generator).to(device)
    return {
        "base": base,
        "tied": base,
        "rows": base[3:9],
        "transposed": base.t(),
        "stepped": base[1::3, 5::2],
        "bits": base.view(torch.int16),
        "nothing": base[:0],
        "alone_transposed": base.clone().t(),
        "alone_slice": base.clone()[50:52],
        "one_element": base.clone()[2:3, 7],
        "long_rows": base.clone().view(-1, 2).t(),
        "expanded": torch.arange(3.0, device=device).expand(700, 3),
        "channels_last": base.view(2, 3, 16, 130).contiguous(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(base + 1),
        "computed": torch.nn.Parameter(base + 2) * 2,
        "waves": waves,
        "conjugate": waves.conj(),
        "negative": waves.conj().imag,
        "float8": base.to(torch.float8_e4m3fn).t(),
        "flags": (base > 0).t(),
    }
