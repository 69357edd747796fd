"""`from_pretrained` of an adapter, against PEFT's own loader."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import streamer
from streamer.errors import FormatError, NotFoundError, OptionError
from tests.integrations.reference import (
    aligned,
    edit_config,
    edit_weights,
    load_reference,
    logits,
    save_tiny,
)
from tests.rigs.tensors import assert_identical

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LORA_B = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
CAUSAL = {"task_type": "CAUSAL_LM"}
LORA = {"init_lora_weights": False, "target_modules": ["q_proj", "v_proj"]}


def save_adapter(folder, base, config):
    model = peft.get_peft_model(base, config)
    for parameter in (it for it in model.parameters() if it.requires_grad):
        torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base", pad_token_id=0)


@pytest.fixture
def lora(base, tmp_path):
    return save_adapter(tmp_path / "lora", load_reference(base), peft.LoraConfig(**LORA, **CAUSAL))


def assert_same(model, reference):
    assert type(model) is type(reference) and not model.training
    assert_identical(model.state_dict(), aligned(reference).state_dict())
    assert torch.equal(logits(model), logits(reference))
    assert [it.requires_grad for it in model.parameters()] == [
        it.requires_grad for it in reference.parameters()
    ]


def test_a_lora_gives_the_same_logits(lora, base, served):
    model = streamer.from_pretrained(**served(lora))
    assert_same(model, peft.AutoPeftModelForCausalLM.from_pretrained(lora))
    assert not torch.equal(logits(model), logits(load_reference(base)))


def test_the_base_may_be_anywhere(lora, base, minio, hub):
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(lora)
    shutil.copytree(base, hub.commit("v1"), dirs_exist_ok=True)
    save_tiny(hub.commit("main"))
    for name, revision in (("org/repo", "v1"), (minio.upload(base, "lora-base"), None)):
        edit_config(lora, CONFIG, base_model_name_or_path=name, revision=revision)
        assert_same(model := streamer.from_pretrained(lora), reference)
        assert model.peft_config["default"].base_model_name_or_path == name
    for name, error in (("/no/such/base", NotFoundError), (None, OptionError)):
        edit_config(lora, CONFIG, base_model_name_or_path=name)
        with pytest.raises(error, match="base="):
            streamer.from_pretrained(lora)
    assert_same(streamer.from_pretrained(lora, base=base), reference)
    with pytest.raises(FormatError, match="is itself an adapter"):
        streamer.from_pretrained(lora, base=lora)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["norm"], **CAUSAL),
        peft.LoraConfig(**LORA),
        peft.IA3Config(**CAUSAL),
        peft.VeraConfig(r=4, target_modules=["q_proj"], **CAUSAL),
        peft.PromptTuningConfig(num_virtual_tokens=2, **CAUSAL),
    ],
    ids=lambda config: f"{config.peft_type.value}-{config.task_type}",
)
def test_other_kinds_of_adapter(base, tmp_path, config):
    folder = save_adapter(tmp_path / "adapter", load_reference(base), config)
    stock = peft.AutoPeftModelForCausalLM if config.task_type else peft.AutoPeftModel
    for dtype in (torch.float32, torch.bfloat16):
        reference = stock.from_pretrained(folder, dtype=dtype)
        assert_same(streamer.from_pretrained(folder, dtype=dtype), reference)


@pytest.mark.filterwarnings("ignore:.* has no place for")
def test_an_adapter_brings_the_head_that_its_base_lacks(base, tmp_path):
    model = load_reference(base, transformers.AutoModelForSequenceClassification, num_labels=3)
    folder = save_adapter(tmp_path / "cls", model, peft.LoraConfig(**LORA, task_type="SEQ_CLS"))
    ours = streamer.from_pretrained(folder, num_labels=3)
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    assert torch.equal(logits(ours), logits(aligned(theirs)))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_new_tokens_on_a_base_in_s3(base, minio, tmp_path):
    model = streamer.from_pretrained(minio.upload(base, "grown"))
    model.resize_token_embeddings(131, mean_resizing=False)
    folder = save_adapter(tmp_path / "grown", model, peft.LoraConfig(**LORA, **CAUSAL))
    assert torch.equal(logits(streamer.from_pretrained(folder)), logits(model))


def test_the_arguments_of_peft(lora):
    arguments = {"adapter_name": "mine", "is_trainable": True}
    model = streamer.from_pretrained(lora, model_class=peft.AutoPeftModelForCausalLM, **arguments)
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(lora, **arguments)
    assert_same(model.eval(), reference.eval())


def test_an_adapter_beside_a_config_or_a_whole_model(lora, base):
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(lora)
    shutil.copy(base / "config.json", lora)
    assert_same(streamer.from_pretrained(lora), reference)
    shutil.copy(base / "model.safetensors", lora)
    with pytest.warns(streamer.StreamerWarning, match="adapter .* is not applied"):
        plain = streamer.from_pretrained(lora / "model.safetensors")
    assert type(plain) is transformers.LlamaForCausalLM
    assert_identical(plain.state_dict(), load_reference(base).state_dict())
    assert_same(streamer.from_pretrained(lora, model_class=peft.PeftModel), reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({LORA_B: None}, f"1 missing: '{LORA_B}'"),
        ({LORA_B: torch.ones(3, 3)}, r"layers.1.self_attn.q_proj.lora_B"),
        ({LORA_B.replace(".1.", ".2."): torch.ones(64, 8)}, r"no place for: .*layers.2"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(lora, changes, message):
    edit_weights(lora, changes, WEIGHTS)
    with pytest.raises(FormatError, match=message):
        streamer.from_pretrained(lora)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"megatron_config": {"a": 1}, "megatron_core": "planted"}, "on the source's word"),
        ({"peft_type": "UNHEARD"}, "cannot read .*UNHEARD"),
        ({"target_modules": ["absent"]}, "cannot put .*absent"),
    ],
)
def test_bad_configs(lora, changes, message):
    edit_config(lora, CONFIG, **changes)
    with pytest.raises(FormatError, match=message):
        streamer.from_pretrained(lora)


def test_a_lora_records_the_real_source_as_its_base(base, served, tmp_path, monkeypatch):
    model = streamer.from_pretrained(**(arguments := served(base)))
    assert transformers.AutoConfig.from_pretrained(model.name_or_path).vocab_size == 128
    folder = save_adapter(tmp_path / "trained", model, peft.LoraConfig(**LORA, **CAUSAL))
    recorded = json.loads((folder / CONFIG).read_text())["base_model_name_or_path"]
    shutil.rmtree(tmp_path / "folders", ignore_errors=True)
    if arguments["source"] == "hf://org/repo":
        assert recorded == model.config.name_or_path == "org/repo"
    if recorded.startswith("s3://"):  # PEFT cannot read that.
        reloaded = streamer.from_pretrained(folder)
    else:
        monkeypatch.chdir(tmp_path)
        if recorded != str(base):  # Stand in for the Hub, or bring back the daemon's origin.
            shutil.copytree(base, recorded)
        reloaded = aligned(peft.AutoPeftModelForCausalLM.from_pretrained(folder))
    assert torch.equal(logits(reloaded), logits(model))
