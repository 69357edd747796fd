"""What a rank should get, by torch's own account."""

import fnmatch

import torch

DIMS = {"*.weight": 1, "*.gate": 0, "*.bias": -1, "mask": 0}


def chunk(tensor, rank, world_size, dim):
    pieces = tensor.chunk(world_size, dim)
    return pieces[rank] if rank < len(pieces) else tensor.narrow(dim, 0, 0)


def pieces_of(tensors, shard):
    pieces = {}
    for name, tensor in tensors.items():
        dim = next((d for glob, d in shard.dims.items() if fnmatch.fnmatchcase(name, glob)), None)
        pieces[name] = tensor if dim is None else chunk(tensor, shard.rank, shard.world_size, dim)
    return pieces


def views():
    """Tensors as only `torch.save` keeps them."""
    base = torch.randn(48, 70, generator=torch.Generator().manual_seed(0))
    square = base[:, :48].clone()
    return {
        "base": base,
        "tied": base,
        "square": square,
        "turned": square.T,
        "window": base[5:40:3, 7:61:2],
        "spread": base[3].expand(9, 70),
        "overlapping": base.view(-1).unfold(0, 50, 7),
        "cube": base.view(6, 8, 70).permute(2, 0, 1),
    }
