"""The benchmarks' checkpoints: random bits, made once and kept in a folder."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.rigs.tensors import write_sparse

DEFAULT_FOLDER = Path(
    os.environ.get("STREAMER_BENCH_DATA", Path(__file__).parents[1] / ".cache/bench")
)


def dense_shapes(layers: int = 16) -> dict[str, tuple[int, ...]]:
    """Llama-3.2-1B's tensors: 146 of them and 2.47 GB in bfloat16, at 16 layers."""
    hidden, inner, shared = 2048, 8192, 512
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (shared, hidden),
        "self_attn.v_proj": (shared, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {"model.embed_tokens.weight": (128256, hidden), "model.norm.weight": (hidden,)} | {
        f"model.layers.{n}.{name}.weight": shape
        for n in range(layers)
        for name, shape in layer.items()
    }


def dense(folder: Path = DEFAULT_FOLDER, layers: int = 16) -> Path:
    name = "dense" if layers == 16 else f"dense-{layers}"
    return _once(folder / f"{name}.safetensors", lambda to: _write(dense_shapes(layers), to))


def many(folder: Path = DEFAULT_FOLDER, count: int = 46_080) -> Path:
    """Tensors of 16 KiB, named like a mixture of experts."""
    shapes = {
        f"model.layers.{n // 768}.mlp.experts.{n % 768 // 3}.w{n % 3}.weight": (64, 128)
        for n in range(count)
    }
    return _once(folder / f"many-{count}.safetensors", lambda to: _write(shapes, to))


def sparse(folder: Path = DEFAULT_FOLDER, times: int = 10) -> Path:
    """Zeros, `times` the size of Dense, that take no room on disk."""
    sizes = [2 * math.prod(shape) for shape in dense_shapes().values()] * times
    return _once(folder / f"sparse-{times}.safetensors", lambda to: write_sparse(to, sizes))


def as_torch(original: Path) -> Path:
    return _once(original.with_suffix(".pt"), lambda to: torch.save(_copied(original), to))


def as_tensorizer(original: Path) -> Path:
    from tensorizer import TensorSerializer

    def write(to: Path) -> None:
        serializer = TensorSerializer(str(to))
        serializer.write_state_dict(load_file(original))
        serializer.close()

    return _once(original.with_suffix(".tensors"), write)


def _copied(path: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def _write(shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        raw = random.integers(0, 1 << 64, math.prod(shape) // 4, dtype=np.uint64).view(np.uint16)
        # Random signs and mantissas under small exponents, so that arithmetic on them is sane.
        raw &= 0x81FF
        raw |= 0x3C00
        tensors[name] = torch.from_numpy(raw).view(torch.bfloat16).view(shape)
    save_file(tensors, path, {"format": "pt"})


def _once(path: Path, write) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
        write(partial)
        partial.chmod(0o644)
        with partial.open("rb") as file:
            os.fsync(file.fileno())  # Dirty pages cannot be dropped to make it cold.
        partial.rename(path)
    return path
