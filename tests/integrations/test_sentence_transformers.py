"""`from_pretrained` of a sentence-transformers model, against that library's own loader."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import streamer
from streamer.errors import FormatError
from tests.integrations.reference import aligned, edit_config, edit_weights
from tests.rigs.tensors import assert_identical

SENTENCES = ["a b", "b b a"]


def save_bert(folder, model_class=transformers.BertModel, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, **changes)
    model_class(config).save_pretrained(folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={it: n for n, it in enumerate(words)}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentences")
    first = modules.Transformer(str(save_bert(folder / "bert")))
    layers = [first, modules.Pooling(16), modules.Dense(16, 4), modules.Normalize()]
    model = SentenceTransformer(modules=layers, prompts={"query": "a "}, device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def load(source, **arguments):
    return streamer.from_pretrained(source, model_class=SentenceTransformer, **arguments)


def assert_same(model, folder, **arguments):
    reference = aligned(SentenceTransformer(str(folder), device="cpu", **arguments))
    assert type(model) is SentenceTransformer and not model.training
    assert_identical(model.state_dict(), reference.state_dict())
    assert (model.encode_query(SENTENCES) == reference.encode_query(SENTENCES)).all()


def test_the_embeddings_are_the_same(saved, served, recwarn):
    where = served(saved)
    recwarn.clear()
    assert_same(load(**where), saved)
    assert not [it for it in recwarn if "left out" in str(it.message)]


def test_without_its_class_it_is_the_transformers_model(saved):
    with pytest.warns(streamer.StreamerWarning, match="left out: '2_Dense/'"):
        assert type(streamer.from_pretrained(saved)) is transformers.BertModel


def test_weights_that_are_no_module_are_still_named(folder):
    shutil.copytree(folder / "2_Dense", folder / "vision")
    with pytest.warns(streamer.StreamerWarning, match="left out: .*'vision/'"):
        load(folder)


def test_the_transformer_comes_through_the_daemon_in_its_dtype(saved, client):
    model = load(saved, dtype="bfloat16", via=client, truncate_dim=2)
    assert_same(model, saved, model_kwargs={"dtype": torch.bfloat16}, truncate_dim=2)
    assert len(client.models()) == 1


@pytest.mark.parametrize("served", ["disk", "hub"], indirect=True)
def test_a_transformer_in_a_subfolder(folder, served):
    listed = json.loads((folder / "modules.json").read_text())
    (inner := folder / "0_Transformer").mkdir()
    for file in folder.glob("*.*"):
        if file.name not in ("modules.json", "config_sentence_transformers.json"):
            file.rename(inner / file.name)
    listed[0]["path"] = inner.name
    (folder / "modules.json").write_text(json.dumps(listed))
    assert_same(load(**served(folder)), folder)


def test_a_plain_model_and_a_cross_encoder(tmp_path):
    assert_same(load(plain := save_bert(tmp_path / "plain")), plain)
    ranker = save_bert(tmp_path / "ranker", transformers.BertForSequenceClassification)
    ours = streamer.from_pretrained(ranker, model_class=CrossEncoder)
    theirs = aligned(CrossEncoder(str(ranker), device="cpu"))
    assert (ours.predict([SENTENCES]) == theirs.predict([SENTENCES])).all()


@pytest.mark.parametrize(("part", "name"), [("", "pooler.dense.bias"), ("2_Dense", "linear.bias")])
def test_a_missing_weight_is_refused(folder, part, name):
    edit_weights(folder / part, {name: None})
    with pytest.raises(FormatError, match=f"1 missing: '{name}'"):
        load(folder)
    assert load(folder, optional=[name]).encode(SENTENCES).shape == (2, 4)


def test_missing_dense_weights_are_refused(folder):
    (folder / "2_Dense/model.safetensors").unlink()
    with pytest.raises(streamer.NotFoundError, match="2_Dense"):
        load(folder, strict=False)


def test_no_code_is_run_on_the_sources_word(folder, monkeypatch):
    edit_config(folder, "sentence_bert_config.json", model_args={"attn_implementation": "a/kernel"})
    with pytest.raises(FormatError, match="ask for a kernel"):
        load(folder)
    (folder / "planted.py").write_text("")
    monkeypatch.syspath_prepend(folder)
    (folder / "modules.json").write_text('[{"name": "0", "path": "", "type": "planted.Module"}]')
    with pytest.raises(FormatError, match=r"planted\.Module"):
        load(folder)
    assert not [name for name in sys.modules if "planted" in name]


def test_it_is_saved_and_reloaded(saved, tmp_path):
    model = load(saved, mmap=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(2)
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    assert_same(model, tmp_path / "tuned")
