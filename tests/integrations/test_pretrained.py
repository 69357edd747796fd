"""`from_pretrained`, against transformers' own loader."""

import gc
import weakref

import pytest
import torch
import transformers

import streamer
from streamer.devices import HOST
from streamer.errors import OptionError
from streamer.integrations.transformers.builder import ModelBuilder, asks_for_kernels
from tests.conftest import hub_model
from tests.integrations.reference import (
    TOKENS,
    edit_config,
    edit_weights,
    load_reference,
    logits,
    save_tiny,
)
from tests.rigs.tensors import assert_identical

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def tiny(tmp_path):
    return save_tiny(tmp_path / "tiny")


def assert_same_model(model, reference):
    assert type(model) is type(reference) and not model.training
    assert_identical(model.state_dict(), reference.state_dict())
    assert_identical(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert len(list(model.parameters())) == len(list(reference.parameters()))  # The same ties.
    assert torch.equal(logits(model), logits(reference))


@pytest.mark.parametrize(
    ("repository", "in_s3"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("openai-community/gpt2", False),
        ("google-t5/t5-small", True),
        ("google-bert/bert-base-uncased", False),
    ],
)
def test_logits_equal_transformers_from_a_folder_or_from_s3(repository, in_s3, minio, recwarn):
    folder = hub_model(repository)
    reference = load_reference(folder)
    model = streamer.from_pretrained(minio.upload(folder, repository) if in_s3 else folder)
    assert_same_model(model, reference)
    if model.can_generate():
        assert model.generation_config == reference.generation_config
    # BERT's file also holds the heads of its pretraining.
    assert any("no place for" in str(each.message) for each in recwarn) == ("bert" in repository)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (model.name_or_path, folder))
    assert ours("Hello, world") == theirs("Hello, world")
    assert ours.chat_template == theirs.chat_template


def test_each_kind_of_source(tiny, served):
    assert_same_model(streamer.from_pretrained(**served(tiny)), load_reference(tiny))


def test_layers_that_transformers_keeps_in_float32_are_never_narrowed(tmp_path, client):
    config = transformers.T5Config(d_model=32, d_ff=48, num_layers=1, vocab_size=128)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model = streamer.from_pretrained(tmp_path, dtype="float16")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}
    reference = load_reference(tmp_path, dtype=torch.float16)
    assert_same_model(model, reference)
    assert_same_model(streamer.from_pretrained(tmp_path, dtype="float16", via=client), reference)


def test_transformers_merges_experts(tmp_path):
    folder = save_tiny(tmp_path, "Mixtral", num_local_experts=4)
    stored = streamer.inspect(folder).tensors
    model = streamer.from_pretrained(folder)
    assert len(model.state_dict()) < len(stored)
    assert_same_model(model, load_reference(folder))


@pytest.mark.parametrize("gone", ["1.w2", "3.w1"])
def test_a_missing_expert_is_refused(tmp_path, gone):
    folder = save_tiny(tmp_path, "Mixtral", num_local_experts=4)
    edit_weights(folder, {f"model.layers.0.block_sparse_moe.experts.{gone}.weight": None})
    with pytest.raises(streamer.FormatError, match=r"misshapen"):
        streamer.from_pretrained(folder)


@pytest.mark.parametrize(
    "kept", [["model.embed_tokens"], ["lm_head"], ["lm_head", "model.embed_tokens"]]
)
def test_ties_hold_whichever_name_the_file_kept(tmp_path, kept):
    folder, weight = save_tiny(tmp_path, tie_word_embeddings=True), torch.randn(128, 64)
    stored = {f"{name}.weight": weight.clone() for name in kept}
    edit_weights(folder, {"model.embed_tokens.weight": None} | stored)
    model = streamer.from_pretrained(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, weight)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"1 missing: '{DOWN}'"),
        (torch.ones(3, 3), r"down_proj.weight is \[3, 3\], not \[64, 96\]"),
        (torch.ones(64, 96, dtype=torch.int8), "names no quantisation"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_any_transfer(
    tiny, origin, tensor, message
):
    edit_weights(tiny, {DOWN: tensor})
    with pytest.raises(streamer.FormatError, match=message):
        streamer.from_pretrained(f"{origin.url}/tiny")
    assert not any(answer.start for answer in origin.answers)


def test_weights_that_the_model_has_no_place_for_are_named(tiny):
    edit_config(tiny, num_hidden_layers=1)
    with pytest.warns(streamer.StreamerWarning, match=r"9 tensors .* 'model.layers.1."):
        assert_same_model(streamer.from_pretrained(tiny), load_reference(tiny))


def test_an_adapter_is_not_left_out_in_silence(tiny):
    (tiny / "adapter_config.json").write_text("{}")
    with pytest.warns(streamer.StreamerWarning, match="adapter"):
        streamer.from_pretrained(tiny)


@pytest.mark.parametrize("name", ["revision", "subfolder", "gguf_file", "token", "cache_dir"])
def test_arguments_that_would_choose_other_files_are_refused(tiny, name):
    with pytest.raises(OptionError, match=f"does not take {name}"):
        streamer.from_pretrained(tiny, **{name: "other"})


def test_the_defaults_that_wrappers_pass_on_are_taken(tiny):
    model = streamer.from_pretrained(tiny, revision=None, subfolder="", force_download=False)
    assert_same_model(model, load_reference(tiny))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_in_the_callers_grad_mode(tiny, mode):
    with mode():
        model = streamer.from_pretrained(tiny, transform=lambda name, tensor: tensor * 1)
        assert_same_model(model, load_reference(tiny))


def test_a_transform_may_work_in_place_on_what_a_torch_file_ties(tmp_path):
    state = load_reference(save_tiny(tmp_path, tie_word_embeddings=True)).state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    model = streamer.from_pretrained(tmp_path, transform=lambda name, tensor: tensor.mul_(2))
    assert_identical(model.state_dict(), {name: tensor * 2 for name, tensor in state.items()})
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tie_that_the_weights_contradict_is_settled_as_transformers_does(tiny):
    edit_config(tiny, tie_word_embeddings=True)
    assert_same_model(streamer.from_pretrained(tiny), load_reference(tiny))


@pytest.mark.filterwarnings("ignore:.* has no place for")
def test_a_new_head_takes_strict_false_and_the_old_one_is_not_read(tiny):
    arguments = {"model_class": transformers.AutoModelForSequenceClassification, "num_labels": 5}
    with pytest.raises(streamer.FormatError, match=r"'score.weight'.*strict=False"):
        streamer.from_pretrained(tiny, **arguments)
    seen = {}
    model = streamer.from_pretrained(tiny, strict=False, transform=seen.setdefault, **arguments)
    assert model.score.weight.shape == (5, 64) and not model.score.weight.is_meta
    assert DOWN in seen and "lm_head.weight" not in seen
    assert_identical(model.model.state_dict(), load_reference(tiny).model.state_dict())


@pytest.mark.parametrize(
    "model_class", [None, transformers.LlamaForCausalLM, transformers.AutoModelForCausalLM]
)
def test_other_arguments_go_to_transformers(tiny, model_class):
    arguments = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "dtype": "auto"}
    model = streamer.from_pretrained(tiny, model_class=model_class, device_map="cpu", **arguments)
    assert model.config._attn_implementation == "eager"
    assert_same_model(model, load_reference(tiny, **arguments))


def test_a_device_map_that_offloads(tiny, tmp_path):
    arguments = {"device_map": {"model": "cpu", "lm_head": "disk"}}
    model = streamer.from_pretrained(tiny, offload_folder=tmp_path / "offload", **arguments)
    assert torch.equal(logits(model), logits(load_reference(tiny)))


def test_the_dtype_is_the_configs_or_else_the_checkpoints(tmp_path):
    folder = save_tiny(tmp_path, dtype=torch.float16)
    for named, expected in (("bfloat16", torch.bfloat16), (None, torch.float16)):
        edit_config(folder, dtype=named)
        model = streamer.from_pretrained(folder)
        assert model.dtype is expected
        assert_same_model(model, load_reference(folder))


def test_transformers_own_quantisers(tiny, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    int8 = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    model = streamer.from_pretrained(tiny, quantization_config=int8)
    assert type(model.get_parameter(DOWN)).__name__ == "Int8Tensor"
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny, quantization_config=int8)
    assert torch.equal(logits(model), logits(reference))
    reference.save_pretrained(tmp_path / "int8")
    with pytest.raises(streamer.FormatError, match="saved by torchao"):
        streamer.from_pretrained(tmp_path / "int8")


def test_an_fp8_checkpoint(tiny, client):
    changes = {}
    for name, weight in streamer.load(tiny, include=["*_proj.weight"]).items():
        changes[name] = (weight * 64).to(torch.float8_e4m3fn)
        changes[f"{name}_scale_inv"] = torch.rand([size // 32 for size in weight.shape]) / 32
    edit_weights(tiny, changes)
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "dequantize": True}
    edit_config(tiny, quantization_config=fp8)
    assert_same_model(streamer.from_pretrained(tiny), load_reference(tiny))
    # The daemon must not narrow the scales.
    shared = streamer.from_pretrained(tiny, dtype="bfloat16", via=client)
    assert_same_model(shared, load_reference(tiny, dtype=torch.bfloat16))
    edit_weights(tiny, {DOWN: None, f"{DOWN}_scale_inv": None})
    with pytest.raises(streamer.FormatError, match="1 missing"):
        streamer.from_pretrained(tiny)


def test_it_generates_and_saves(tiny, tmp_path):
    model = streamer.from_pretrained(tiny / "model.safetensors")
    expected = load_reference(tiny).generate(TOKENS, max_new_tokens=4)
    assert torch.equal(model.generate(TOKENS, max_new_tokens=4), expected)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(model, load_reference(tmp_path / "again"))


def test_code_beside_the_weights_is_never_run(tiny, tmp_path):
    (tiny / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tiny, auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    for model_class in (None, transformers.AutoModelForCausalLM):
        model = streamer.from_pretrained(tiny, model_class=model_class)
        assert type(model) is transformers.LlamaForCausalLM
    with pytest.raises(OptionError, match="no code from a source"):
        streamer.from_pretrained(tiny, trust_remote_code=True)
    edit_config(tiny, model_type="custom")
    with pytest.raises(streamer.FormatError, match="pass model_class="):
        streamer.from_pretrained(tiny)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("encoding", "end", "cause"),
    [("utf-8-sig", "}", "BOM"), ("utf-16", "}", "decode byte"), ("utf-8", ",}", r"line \d+")],
)
def test_a_config_that_does_not_parse_says_why(tiny, encoding, end, cause):
    file = tiny / "config.json"
    file.write_text(file.read_text().rstrip().removesuffix("}") + end, encoding)
    with pytest.raises(streamer.FormatError, match=f"config.json.*{cause}"):
        streamer.from_pretrained(tiny)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": None}, "names no class"),
        ({"architectures": ["pipeline"]}, "names no class"),
        ({"hidden_size": "wide"}, "cannot read"),
        ({"hidden_act": "SILU"}, "config.json.*SILU"),
        ({"vocab_size": -1}, "config.json"),
        ({"attn_implementation": "someone/kernel"}, "code from the Hub"),
        ({"attn_implementation": "flash_attention_2"}, "code from the Hub"),
        ({"dtype": "int8"}, "cannot build"),
        ({"architectures": ["BertModel"]}, "cannot build"),
        ({"quantization_config": {"bits": 4}}, "cannot build"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "cannot build"),
    ],
)
def test_bad_configs(tiny, changes, message):
    edit_config(tiny, **changes)
    for mmap in (False, True):  # The second tries without a dry run.
        with pytest.raises(streamer.FormatError, match=message):
            streamer.from_pretrained(tiny, mmap=mmap)


def test_a_model_that_fetches_a_kernel_by_itself_must_be_allowed_to(tiny, monkeypatch):
    from transformers.integrations import hub_kernels

    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetched.append, raising=False)

    class Fetching(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            hub_kernels.get_kernel_hub("someone/kernel")

    with pytest.raises(streamer.StreamerError, match=r"someone/kernel.*use_kernels=True"):
        streamer.from_pretrained(tiny, model_class=Fetching)
    assert not fetched
    streamer.from_pretrained(tiny, model_class=Fetching, allow_all_kernels=True)
    assert set(fetched) == {"someone/kernel"}


def test_a_quantiser_may_fetch_its_kernel_unless_that_is_forbidden():
    chosen = {"quantization_config": object()}
    assert asks_for_kernels(chosen) and not asks_for_kernels(chosen | {"use_kernels": False})


def test_bad_arguments(tiny):
    with pytest.raises(OptionError, match="transformers class"):
        streamer.from_pretrained(tiny, model_class=torch.nn.Linear)
    with pytest.raises(OptionError, match="cannot build"):
        streamer.from_pretrained(tiny, model_class=transformers.AutoModelForImageClassification)
    with pytest.raises(OptionError, match="not both"):
        streamer.from_pretrained(tiny, device="cpu", device_map="cpu")
    with pytest.raises(TypeError, match="dtyp"):
        streamer.from_pretrained(tiny, dtyp="float16")


def test_an_unknown_quantisation_does_not_excuse_narrow_weights(tiny):
    edit_config(tiny, quantization_config={"quant_method": "modelopt"})
    assert_same_model(streamer.from_pretrained(tiny), load_reference(tiny))
    edit_weights(tiny, {DOWN: torch.ones(64, 96).to(torch.float8_e4m3fn)})
    with pytest.raises(streamer.FormatError, match="no quantisation that transformers knows"):
        streamer.from_pretrained(tiny)


@pytest.mark.parametrize("most, one", [("bfloat16", "float32"), ("float16", "bfloat16")])
def test_without_a_dtype_in_the_config_it_is_transformers_choice(tiny, most, one):
    edit_config(tiny, dtype=None)
    narrow = streamer.load(tiny, dtype=most)
    edit_weights(tiny, narrow | {DOWN: narrow[DOWN].to(getattr(torch, one))})
    model = streamer.from_pretrained(tiny)
    assert model.dtype == getattr(torch, most)
    assert_same_model(model, load_reference(tiny))


def test_a_tie_in_a_pickle_is_transformed_once(tmp_path):
    folder = save_tiny(tmp_path, tie_word_embeddings=True)
    state = load_reference(folder).state_dict()
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    model = streamer.from_pretrained(folder, transform=lambda n, t: t * (1 + ("embed" in n)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, 2 * state["lm_head.weight"])


def test_what_cannot_be_honoured_is_refused(tiny):
    with pytest.raises(OptionError, match="would cast back"):
        streamer.from_pretrained(tiny, transform=lambda _, tensor: tensor.to(torch.int8))
    with pytest.raises(OptionError, match="does not take tp_plan"):
        streamer.from_pretrained(tiny, tp_plan="auto")


def test_the_inputs_of_a_conversion_are_freed(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, "Mixtral", num_local_experts=8, intermediate_size=512)
    blocks, allocate = [], type(HOST).allocate

    def watched(device, nbytes):
        block = allocate(device, nbytes)
        blocks.append((weakref.ref(block if block.base is None else block.base), nbytes))
        return block

    monkeypatch.setattr(type(HOST), "allocate", watched)
    model = streamer.from_pretrained(folder)
    gc.collect()
    kept = sum(nbytes for storage, nbytes in blocks if storage() is not None)
    assert 0 < kept < sum(parameter.nbytes for parameter in model.parameters()) / 10


@pytest.mark.parametrize("way", ["plain", "mmap", "via"])
def test_skipping_the_dry_run_changes_no_result(tiny, client, way, monkeypatch):
    options = {"plain": {}, "mmap": {"mmap": True}, "via": {"via": client}}[way]
    reference, dry_runs, dry_run = load_reference(tiny), [], ModelBuilder.dry_run
    monkeypatch.setattr(ModelBuilder, "dry_run", lambda *it: dry_runs.append(1) or dry_run(*it))
    assert_same_model(streamer.from_pretrained(tiny, **options), reference)
    assert len(dry_runs) == (way == "plain")

    edit_weights(tiny, {"a.spare": reference.state_dict()[DOWN].clone()})
    with pytest.warns(streamer.StreamerWarning, match=r"no place for: 'a\.spare'"):
        assert_same_model(streamer.from_pretrained(tiny, **options), reference)

    edit_config(tiny, intermediate_size=1 << 34)  # Its missing weights must never get memory.
    with pytest.raises(streamer.FormatError, match="misshapen"):
        streamer.from_pretrained(tiny, **options)
