"""What `from_pretrained` gives can be trained, saved, and reloaded by its own library."""

import copy
import pickle

import diffusers
import pytest
import torch

import streamer
from tests.integrations.reference import TOKENS, load_reference, save_tiny
from tests.rigs.tensors import assert_identical


def llama(folder):
    return save_tiny(folder, tie_word_embeddings=True), lambda it: it(TOKENS, labels=TOKENS).loss


def mixtral(folder):
    return save_tiny(folder, "Mixtral"), lambda it: it(TOKENS, labels=TOKENS).loss


def autoencoder(folder):
    diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4).save_pretrained(folder)
    return folder, lambda it: it(torch.ones(1, 3, 8, 8)).sample.square().sum()


@pytest.mark.parametrize("how", ["read", "mapped", "attached"])
@pytest.mark.parametrize("save", [llama, mixtral, autoencoder])
def test_a_step_changes_this_model_alone_and_is_saved(tmp_path, client, save, how):
    folder, loss = save(tmp_path / "model")
    options = {"read": {}, "mapped": {"mmap": True}, "attached": {"via": client}}[how]
    model = streamer.from_pretrained(folder, **options).train()
    before = copy.deepcopy(model.state_dict())
    loss(model).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    after = copy.deepcopy(model.state_dict())
    assert sum(not torch.equal(before[name], it) for name, it in after.items()) > len(after) / 2
    assert_identical(streamer.from_pretrained(folder, **options).state_dict(), before)
    for destination in (tmp_path / "tuned", folder):
        model.save_pretrained(destination)
        assert_identical(type(model).from_pretrained(destination).state_dict(), after)
    assert_identical(model.state_dict(), after)


def test_a_pickled_model_does_not_need_us(tmp_path):
    data = pickle.dumps(streamer.from_pretrained(save_tiny(tmp_path)))
    assert b"streamer.integrations" not in data
    assert_identical(pickle.loads(data).state_dict(), load_reference(tmp_path).state_dict())
