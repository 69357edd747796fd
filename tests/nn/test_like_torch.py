"""Generated modules and old checkpoints, against `load_state_dict`."""

import collections
import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import weight_norm

import streamer
from streamer.errors import FormatError, OptionError
from tests.rigs.tensors import assert_identical, write


class Stateful(nn.Module):
    state = "unset"

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(()))


class Renamed(nn.Linear):
    """Version 1 called its weight `kernel`, had a `cache`, and could lack a bias."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            if f"{prefix}kernel" in state:
                state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").clone()
            state.pop(f"{prefix}cache", None)
            state.setdefault(f"{prefix}bias", torch.full((3,), 7.0))
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def split_in_two():
    def hook(module, state, prefix, *_):
        if f"{prefix}both" in state:
            state[f"{prefix}weight"] = state[f"{prefix}bias"] = state.pop(f"{prefix}both")

    module = nn.LayerNorm(3)
    module.register_load_state_dict_pre_hook(hook)
    return module


def with_optional_bias():
    def hook(module, keys):
        keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith("spare")]

    module = nn.Linear(3, 3)
    module.spare = nn.Parameter(torch.ones(1))
    module.register_load_state_dict_post_hook(hook)
    return module


def move(state, prefix, **names):
    for new, old in names.items():
        state[prefix + old] = state.pop(prefix + new.replace("__", "."))


def old_weight_norm(state, at):
    originals = {
        f"parametrizations__weight__original{n}": f"weight_{it}" for n, it in enumerate("gv")
    }
    move(state, at, **originals)


def old_renamed(state, at):
    move(state, at, weight="kernel", bias="cache")


def old_split(state, at):
    move(state, at, weight="both")
    del state[f"{at}bias"]


EXTRAS = [None, {}, 3, torch.ones(2), {"step": 1, "amax": [torch.arange(3.0), (None, b"\xff")]}]
EXTRAS += [collections.OrderedDict(a={1}, b=torch.Size([2]), c=torch.bfloat16, d=bytearray(b"x"))]
EXTRAS += [{(1, "x"): 1j, "on": torch.device("cpu"), "seen": collections.Counter("aab")}]
# Each kind of layer, and how an older release of it would have saved its state.
LAYERS = [
    (lambda: nn.Linear(3, 3), lambda state, at: None),
    (lambda: checkpoint_wrapper(nn.BatchNorm1d(3)), lambda state, at: None),
    (lambda: nn.BatchNorm1d(3), lambda state, at: state.pop(f"{at}num_batches_tracked")),
    (lambda: weight_norm(nn.Linear(3, 3)), old_weight_norm),
    (lambda: Renamed(3, 3), old_renamed),
    (split_in_two, old_split),
    (with_optional_bias, lambda state, at: state.pop(f"{at}spare")),
    (Scaled, lambda state, at: state.update({f"{at}scale": torch.randn(4)[2:3]})),
    (Stateful, lambda state, at: None),
]


def generate(rng):
    """A function that builds a module, and a checkpoint that may or may not fit it."""
    layers = rng.choices(LAYERS, k=rng.randint(1, 4))

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Identity(), nn.Sequential(*(make() for make, _ in layers)))

    state = build().state_dict()
    for name, value in state.items():
        state[name] = value + 1 if torch.is_tensor(value) else rng.choice(EXTRAS)
    for number, (_, age) in enumerate(layers):
        if rng.random() < 0.7:
            age(state, f"1.{number}.")
    if (draw := rng.random()) < 0.1:
        del state[rng.choice(list(state))]
    elif draw < 0.2:
        state[rng.choice(["stray", "1.0.stray"])] = torch.ones(1)
    elif draw < 0.3:
        state[rng.choice(list(state))] = torch.ones(5, 5)
    return build, state if rng.random() < 0.3 else dict(state)  # A dict has no versions.


def assert_same_state(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    for name in [name for name in theirs if name.endswith("_extra_state")]:
        assert repr(ours.pop(name)) == repr(theirs.pop(name))
    assert_identical(ours, theirs)


@pytest.mark.parametrize("strict", [True, False])
def test_generated_modules(tmp_path, strict):
    file, outcomes = tmp_path / "m.pt", collections.Counter()
    for seed in range(70):
        build, state = generate(random.Random(seed))
        torch.save(state, file)
        ours, theirs = build(), build()
        try:
            expected = theirs.load_state_dict(torch.load(file, weights_only=True), strict)
        except RuntimeError:
            outcomes["refused"] += 1
            with pytest.raises(FormatError, match="does not fit"):
                streamer.load_into(ours, file, strict=strict)
            assert_same_state(ours, build())
        else:
            outcomes["loaded"] += 1
            report = streamer.load_into(ours, file, strict=strict)
            assert_same_state(ours, theirs)
            assert len(report.unexpected_keys) == len(expected.unexpected_keys)
            missing = (key.replace("_checkpoint_wrapped_module.", "") for key in expected[0])
            assert sorted(report.missing_keys) == sorted(missing)
    assert outcomes["refused"] > 1 and outcomes["loaded"] > 30


@pytest.mark.parametrize("shared", [False, True])
def test_old_names_and_defaults_on_meta(tmp_path, client, shared):
    def build():
        layers = nn.BatchNorm1d(3), weight_norm(nn.Linear(3, 3)), Renamed(3, 3), split_in_two()
        return nn.Sequential(*layers, Scaled())

    state, theirs = dict(build().state_dict()), build()
    del state["0.num_batches_tracked"]
    for age, at in ((old_weight_norm, "1."), (old_renamed, "2."), (old_split, "3.")):
        age(state, at)
    state["4.scale"] = torch.randn(1)
    with torch.device("meta"):
        ours = build()
    streamer.load_into(
        ours, write(state, tmp_path / "m.safetensors"), via=client if shared else None
    )
    theirs.load_state_dict(state)
    assert_same_state(ours, theirs)
    assert ours[3].weight.data_ptr() != ours[3].bias.data_ptr()


def test_versions_and_extra_state_follow_rename(tmp_path):
    saved, ours = (nn.Sequential(Renamed(3, 3), Stateful()) for _ in range(2))
    saved[1].state = {"amax": torch.ones(2)}
    torch.save({"model": (state := saved.state_dict())}, file := tmp_path / "m.pt")
    streamer.load_into(ours, file, rename=lambda name: name.removeprefix("model."))
    assert_same_state(ours, saved)
    del state["0.bias"]  # Only version 1 could lack it.
    torch.save({"model": state}, file)
    with pytest.raises(FormatError, match=r"1 missing: '0\.bias'"):
        streamer.load_into(ours, file, rename=lambda name: name.removeprefix("model."))


@pytest.mark.filterwarnings("ignore:.*BytesIO")
def test_extra_state_that_cannot_be_built(tmp_path):
    loop = []
    loop.append(loop)
    wide = [0]
    for _ in range(60):
        wide = [wide, wide]
    for state, cause in ((loop, "depth"), (wide, "size"), (io.BytesIO(), "never built")):
        torch.save({"_extra_state": state, "w": torch.ones(1)}, tmp_path / "m.pt")
        with pytest.raises(FormatError, match=cause):
            streamer.load_into(Stateful(), tmp_path / "m.pt", strict=False)


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, state, *_: state.update(weight=state["weight"].T),
        lambda module, state, *_: state["weight"].data.mul_(2),
        lambda module, state, *_: setattr(module, "kept", state.pop("bias")),
        lambda module, state, *_: setattr(module, "bias", nn.Parameter(torch.zeros(3))),
    ],
)
def test_a_hook_that_needs_values_is_never_skipped_in_silence(tmp_path, hook):
    module, state = nn.Linear(3, 3), nn.Linear(3, 3).state_dict()
    before, file = copy.deepcopy(module), write(state, tmp_path / "m.safetensors")
    module.register_load_state_dict_pre_hook(hook)
    with pytest.raises(OptionError, match=r"own loading code.*load_state_dict"):
        streamer.load_into(module, file)
    assert_same_state(module, before)
    assert not hasattr(module, "kept")
    streamer.load_into(module, file, transform=lambda _, tensor: -tensor)
    assert torch.equal(module.weight, -state["weight"])


def test_a_post_hook_sees_the_loaded_weights(tmp_path):
    module, seen = nn.Linear(3, 3), []
    module.register_load_state_dict_post_hook(lambda it, _: seen.append(it.bias.tolist()))
    streamer.load_into(module, write(state := nn.Linear(3, 3).state_dict(), tmp_path / "m"))
    assert seen == [state["bias"].tolist()]


def test_lazy_layers_take_their_shapes_from_the_checkpoint(tmp_path):
    saved = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    file, lazy = write(saved.state_dict(), tmp_path / "m"), nn.LazyLinear(3)
    streamer.load_into(ours := nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), file)
    assert torch.equal(ours(inputs := torch.randn(2, 4)), saved(inputs))
    with pytest.raises(OptionError, match="lazy"):
        streamer.load_into(lazy, file, strict=False)


def test_a_stored_buffer_that_the_module_computes_is_left_alone(tmp_path):
    module = nn.Linear(3, 3)
    module.register_buffer("mask", torch.ones(2), persistent=False)
    file = write(module.state_dict() | {"mask": torch.zeros(9)}, tmp_path / "m")
    assert streamer.load_into(module, file) == ([], []) and module.mask.tolist() == [1, 1]
    assert streamer.load_into(module, file, strict=False) == ([], ["mask"])


def test_optional_excuses_only_what_it_names(tmp_path):
    file = write({"weight": torch.ones(3, 3), "step": torch.ones(1)}, tmp_path / "m")
    assert streamer.load_into(nn.Linear(3, 3), file, optional=["b*", "step"]) == (
        ["bias"],
        ["step"],
    )
    with pytest.raises(FormatError, match=r"module: 1 unexpected: 'step'.*optional="):
        streamer.load_into(nn.Linear(3, 3), file, optional=["bias"])


def test_a_tensor_that_cannot_be_read_matters_only_if_the_module_wants_it(tmp_path):
    state, sparse = nn.Linear(3, 3).state_dict(), torch.eye(3).to_sparse()
    torch.save(state | {"graph": sparse}, file := tmp_path / "m.pt")
    assert streamer.load_into(nn.Linear(3, 3), file, strict=False) == ([], ["graph"])
    assert streamer.load_into(nn.Linear(3, 3), file, rename={"graph": None}) == ([], [])
    with pytest.raises(FormatError, match=r"'graph' is not a dense tensor"):
        streamer.load_into(nn.Linear(3, 3), file, rename={"weight": None, "graph": "weight"})
