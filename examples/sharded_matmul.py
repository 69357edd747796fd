"""Multiply two matrices that no rank holds whole.

    torchrun --nproc-per-node 4 examples/sharded_matmul.py matrices.safetensors --chunk-rows 256

The file holds square matrices `A` and `B`. Each rank loads its rows of both, and ends with its
rows of each product. `--chunk-rows` bounds what a rank holds of the other ranks' rows.
"""

import argparse

import torch
import torch.distributed as dist

import streamer


def load_rows(source, names=("A", "B")):
    shard = streamer.Shard(dist.get_rank(), dist.get_world_size(), dims={"*": 0})
    tensors = streamer.load(source, include=names, shard=shard)
    return [tensors[name] for name in names]


def rows_of(rank, size):
    """The rows that `torch.chunk` gives a rank."""
    each = -(-size // dist.get_world_size())
    return range(size)[rank * each : (rank + 1) * each]


def gathered(mine, size, chunk_rows):
    """Yield all `size` rows of a matrix as `(which rows, those rows)`, a few from each rank."""
    ranks = range(dist.get_world_size())
    chunk_rows = min(chunk_rows, len(rows_of(0, size)))
    sent = mine.new_zeros(chunk_rows, mine.shape[1])  # All-gather wants equal sizes.
    received = [torch.empty_like(sent) for _ in ranks]
    for start in range(0, len(rows_of(0, size)), chunk_rows):
        own = mine[start : start + chunk_rows]
        sent[: len(own)] = own
        dist.all_gather(received, sent)
        for rank in ranks:
            if rows := rows_of(rank, size)[start : start + chunk_rows]:
                yield slice(rows.start, rows.stop), received[rank][: len(rows)]


def a_times_b_transposed(a, b, chunk_rows):
    """Each chunk of B's rows gives some columns of the result."""
    product = torch.empty_like(a)
    for rows, chunk in gathered(b, a.shape[1], chunk_rows):
        product[:, rows] = a @ chunk.T
    return product


def a_times_b(a, b, chunk_rows):
    """Each chunk of B's rows meets some columns of A, and adds to the whole result."""
    product = torch.zeros_like(a)
    for rows, chunk in gathered(b, a.shape[1], chunk_rows):
        product.addmm_(a[:, rows], chunk)
    return product


def a_transposed_times_b(a, b, chunk_rows):
    """Every rank has a term of every row of the result, which is summed at that row's owner."""
    product = torch.empty_like(b)
    for owner in range(dist.get_world_size()):
        owned = rows_of(owner, a.shape[1])
        for start in range(0, len(owned), chunk_rows):
            rows = owned[start : start + chunk_rows]
            term = a[:, rows.start : rows.stop].T @ b
            dist.reduce(term, owner)
            if owner == dist.get_rank():
                product[start : start + len(rows)] = term
    return product


PRODUCTS = {"A@B.T": a_times_b_transposed, "A@B": a_times_b, "A.T@B": a_transposed_times_b}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--chunk-rows", type=int, default=256)
    arguments = parser.parse_args()
    if arguments.chunk_rows < 1:
        parser.error("--chunk-rows must be at least 1")
    dist.init_process_group("gloo")
    a, b = load_rows(arguments.source)
    for name, multiply in PRODUCTS.items():
        total = multiply(a, b, arguments.chunk_rows).sum(dtype=torch.float64)
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"{name} sums to {total:.6g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
