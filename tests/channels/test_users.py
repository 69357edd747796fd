"""A channel's versions in a daemon, and in transformers."""

import pytest
import torch

import streamer
from streamer import Publisher
from streamer.writers.publishing.daemon import DaemonTarget
from tests.rigs.tensors import assert_identical, small_model

from .rig import folder_of, nbytes, publish_steps, stepped


def test_a_version_through_a_daemon(channel, client):
    versions = publish_steps(channel, 3)
    assert_identical(streamer.load(channel, version=2, via=client), versions[2])
    assert_identical(streamer.load(channel, via=client), versions[3])


def test_publishing_into_a_daemon(client, tmp_path, monkeypatch):
    sent, request = [], DaemonTarget._request

    def counted(self, job, held, method, body):
        sent.append(sum(map(len, body)))
        return request(self, job, held, method, body)

    monkeypatch.setattr(DaemonTarget, "_request", counted)
    (tmp_path / "config.json").write_text("{}")
    name, models = "streamer://team/pushed", [stepped(small_model(), seed) for seed in range(4)]
    with Publisher(name, files=tmp_path, via=client) as publisher:
        first = publisher.publish(models[0])
        assert publisher.publish(models[1]) == first + 1
        assert sent[-1] < nbytes(models[1]) / 20
        assert_identical(streamer.load(name, via=client), models[1])
        with pytest.raises(streamer.ConflictError):
            Publisher(name, via=client)
        client.unload("team/pushed", force=True)  # So the next delta has no base.
        assert publisher.publish(models[2]) == first + 2
        assert_identical(streamer.load(name, via=client), models[2])
    with Publisher(name, via=client) as publisher:
        assert publisher.publish(models[3]) == client.status("team/pushed").version == first + 3
    assert_identical(streamer.load(name, via=client), models[3])


def test_no_daemon():
    with pytest.raises(streamer.UnreachableError):
        Publisher("streamer://a", via=streamer.Client("http://127.0.0.1:1"))


def test_transformers_opens_a_full_version_and_we_open_any(channel, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    config.tie_word_embeddings = True
    model, tokens = AutoModelForCausalLM.from_config(config), torch.arange(9)[None]
    model.save_pretrained(tmp_path / "base")
    with Publisher(channel, files=tmp_path / "base") as publisher:
        publisher.publish(model)
        stock = AutoModelForCausalLM.from_pretrained(folder_of(channel, 1))
        assert torch.equal(stock(tokens).logits, model(tokens).logits)
        model.lm_head.weight.data += 1
        publisher.publish(model)
    assert_identical(streamer.from_pretrained(channel).state_dict(), model.state_dict())
    assert_identical(streamer.from_pretrained(channel, version=1).state_dict(), stock.state_dict())
