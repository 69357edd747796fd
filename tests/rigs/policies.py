"""A small model that changes a little at each step, as one in training does."""

import torch
from torch import nn

from tests.rigs.tensors import assert_identical


class Policy(nn.Module):
    """It has a tie, buffers that are saved and one that is not, and sizes that divide unevenly."""

    def __init__(self, seed=0, width=130):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.embed = nn.Embedding(301, width)
        self.up = nn.Linear(width, 254)
        self.down = nn.Linear(254, width)
        self.head = nn.Linear(width, 301, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("steps", torch.tensor(seed))
        self.register_buffer("nothing", torch.empty(0, 3))
        self.register_buffer("scale", torch.ones(width, device="cpu"), persistent=False)
        for parameter in self.parameters():
            if not parameter.is_meta:
                parameter.data.normal_(generator=generator)

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).relu()) * self.scale)


def on_meta():
    with torch.device("meta"):
        return Policy()


def policy_at(version):
    """Each version differs from the last in about 2% of its elements."""
    model = Policy()
    model.steps.fill_(version)
    for parameter in model.parameters():
        parameter.data.view(-1)[version % 100 :: 100] += version
    return model


def assert_holds(model, version):
    state = model if isinstance(model, dict) else model.state_dict()
    assert_identical(state, policy_at(version).state_dict())


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def is_attached(tensor):
    """Whether a host tensor lies in a daemon's memory."""
    with open("/proc/self/maps") as maps:
        spans = (line.split()[0].split("-") for line in maps if "streamer-model" in line)
        return any(int(start, 16) <= tensor.data_ptr() < int(stop, 16) for start, stop in spans)
