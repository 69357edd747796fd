"""The benchmarks' checkpoints: random bits, made once and kept in a folder.

torch is imported only where it is needed, since importing it takes longer than writing Dense.
"""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

DEFAULT_FOLDER = Path(
    os.environ.get("STREAMER_BENCH_DATA", Path(__file__).parents[1] / ".cache/bench")
)
_PIECE_BYTES, _PIECES_PER_SYNC = 32 << 20, 32

Shapes = dict[str, tuple[int, ...]]


def dense_shapes(layers: int = 16) -> Shapes:
    """Llama-3.2-1B's tensors: 146 of them and 2.47 GB in bfloat16, at 16 layers."""
    return _llama_shapes(layers, hidden=2048, inner=8192, shared=512)


def large_shapes() -> Shapes:
    """Llama-3.1-8B's tensors: 291 of them and 16.06 GB in bfloat16."""
    shapes = _llama_shapes(32, hidden=4096, inner=14336, shared=1024)
    return shapes | {"lm_head.weight": shapes["model.embed_tokens.weight"]}


def many_shapes(count: int = 46_080) -> Shapes:
    """Tensors of 16 KiB, named like a mixture of experts."""
    return {
        f"model.layers.{n // 768}.mlp.experts.{n % 768 // 3}.w{n % 3}.weight": (64, 128)
        for n in range(count)
    }


def _llama_shapes(layers: int, hidden: int, inner: int, shared: int) -> Shapes:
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
    return random_checkpoint(folder / f"{name}.safetensors", dense_shapes(layers))


def dense_model(folder: Path = DEFAULT_FOLDER) -> Path:
    """Dense's file in a folder of its own, with Llama-3.2-1B's config."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config |= {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    config |= {"vocab_size": 128256, "tie_word_embeddings": True}
    file, original = folder / "llama/model.safetensors", dense(folder)
    _once(file.with_name("config.json"), lambda to: to.write_text(json.dumps(config)))
    return _once(file, lambda to: to.hardlink_to(original))


def many(folder: Path = DEFAULT_FOLDER, count: int = 46_080) -> Path:
    return random_checkpoint(folder / f"many-{count}.safetensors", many_shapes(count))


def random_checkpoint(path: Path, shapes: Shapes) -> Path:
    return _once(path, lambda to: _write(shapes, to))


def sparse(folder: Path = DEFAULT_FOLDER, times: int = 10) -> Path:
    """Zeros, `times` the size of Dense, that take no room on disk."""
    from tests.rigs.tensors import write_sparse

    sizes = [2 * math.prod(shape) for shape in dense_shapes().values()] * times
    return _once(folder / f"sparse-{times}.safetensors", lambda to: write_sparse(to, sizes))


def as_torch(original: Path) -> Path:
    import torch
    from safetensors.torch import load_file

    def write(to: Path) -> None:
        torch.save({name: tensor.clone() for name, tensor in load_file(original).items()}, to)

    return _once(original.with_suffix(".pt"), write)


def as_tensorizer(original: Path) -> Path:
    from safetensors.torch import load_file
    from tensorizer import TensorSerializer

    def write(to: Path) -> None:
        serializer = TensorSerializer(str(to))
        serializer.write_state_dict(load_file(original))
        serializer.close()

    return _once(original.with_suffix(".tensors"), write)


def header_for(shapes: Shapes) -> tuple[bytes, int]:
    """How a safetensors file of these bfloat16 tensors starts, and how many bytes follow."""
    entries, nbytes = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, nbytes = nbytes, nbytes + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, nbytes]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, nbytes


def _write(shapes: Shapes, path: Path) -> None:
    """Write bfloat16 tensors in safetensors' own layout, in pieces and on every core."""
    header, nbytes = header_for(dict(sorted(shapes.items())))
    path.write_bytes(header)

    def write_piece(start: int) -> None:
        words = np.random.PCG64(start).random_raw(_PIECE_BYTES // 8).view(np.uint16)
        # Random signs and mantissas under small exponents, so that arithmetic on them is sane.
        words &= 0x81FF
        words |= 0x3C00
        with path.open("r+b") as file:
            file.seek(len(header) + start)
            file.write(words[: (nbytes - start) // 2])
            # Sync along the way. One sync of the whole file could not be interrupted.
            if (start // _PIECE_BYTES + 1) % _PIECES_PER_SYNC == 0:
                os.fdatasync(file.fileno())

    with ThreadPoolExecutor(min(16, os.cpu_count())) as pool:
        list(pool.map(write_piece, range(0, nbytes, _PIECE_BYTES)))


def partial_path(path: Path, pid: int) -> Path:
    """Where process `pid` writes a checkpoint until it is whole."""
    return path.with_name(f"partial-{pid}-{path.name}")


def _once(path: Path, write) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = partial_path(path, os.getpid())
        write(partial)
        partial.chmod(0o644)
        with partial.open("rb") as file:
            os.fsync(file.fileno())  # Dirty pages cannot be dropped to make it cold.
        partial.rename(path)
    return path
