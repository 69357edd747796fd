"""The three products of examples/sharded_matmul.py, on one process and on several ranks.

python -m benchmarks.matmul --size 4096 --ranks 4 --chunk-rows 64 256 --json matmul.json
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import streamer
from examples.sharded_matmul import PRODUCTS, load_rows

from .torchrun import launch, watched

_WHOLE = {"A@B.T": lambda a, b: a @ b.T, "A@B": lambda a, b: a @ b, "A.T@B": lambda a, b: a.T @ b}


def measure(multiply, a, b):
    multiply(a, b)  # BLAS and gloo set up their own buffers once.
    dist.barrier()
    product, seconds, grown = watched(partial(multiply, a, b))
    inputs = a.nbytes + b.nbytes
    sizes = {"input_bytes": inputs, "peak_bytes": inputs + grown, "output_bytes": product.nbytes}
    return product, {"seconds": seconds, **sizes}


def alone(folder):
    """Plain torch. Its products are what the ranks are checked against."""
    a, b = map(streamer.load(folder / "inputs.safetensors").get, "AB")
    runs = {name: measure(multiply, a, b) for name, multiply in _WHOLE.items()}
    save_file({name: product for name, (product, _) in runs.items()}, folder / "whole.safetensors")
    return {name: figures for name, (_, figures) in runs.items()}


def sharded(folder, chunk_rows):
    a, b = load_rows(folder / "inputs.safetensors")
    report = {}
    for name, multiply in PRODUCTS.items():
        product, report[name] = measure(partial(multiply, chunk_rows=chunk_rows), a, b)
        [expected] = load_rows(folder / "whole.safetensors", [name])
        # Sums run in another order, and each has as many terms as a row.
        torch.testing.assert_close(product, expected, rtol=0, atol=1e-4 * a.shape[1] ** 0.5)
    return report


def rank_main(folder, *chunk_rows):
    return [sharded(folder, rows) for rows in chunk_rows] if chunk_rows else alone(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--chunk-rows", type=int, nargs="+", default=[256])
    parser.add_argument("--json", type=argparse.FileType("w"), default=sys.stdout)
    arguments = parser.parse_args()
    if min(arguments.size, arguments.ranks, *arguments.chunk_rows) < 1:
        parser.error("every number must be at least 1")
    with tempfile.TemporaryDirectory() as name:
        folder, shape = Path(name), (arguments.size, arguments.size)
        torch.manual_seed(0)
        save_file({"A": torch.randn(shape), "B": torch.randn(shape)}, folder / "inputs.safetensors")
        [one] = launch(1, "benchmarks.matmul", folder)
        ranks = launch(arguments.ranks, "benchmarks.matmul", folder, *arguments.chunk_rows)
    per_rank = [
        {
            "chunk_rows": rows,
            **{
                name: {key: statistics.mean(it[run][name][key] for it in ranks) for key in figures}
                for name, figures in one.items()
            },
        }
        for run, rows in enumerate(arguments.chunk_rows)
    ]
    setting = {"size": arguments.size, "ranks": arguments.ranks, "cores": os.cpu_count()}
    json.dump(setting | {"one_process": one, "mean_per_rank": per_rank}, arguments.json, indent=2)


if __name__ == "__main__":
    main()
