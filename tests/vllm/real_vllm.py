"""The official vLLM wheel, which finds us by our entry point. Use `tests/vllm/run`."""

from tests.vllm import engine  # isort: skip (it sets what vLLM reads as it is imported)

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import huggingface_hub
import pytest
import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.resolver import LoRAResolverRegistry
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.model_executor.models.adapters import _load_st_projector
from vllm.model_executor.models.mistral import MistralForCausalLM

import streamer
from streamer.errors import FormatError, OptionError, StreamerError
from streamer.integrations import vllm as plugin
from streamer.integrations.vllm import filling
from streamer.integrations.vllm.lora import StreamerResolver
from tests.integrations.reference import edit_config, edit_weights
from tests.rigs.origin import start_origin
from tests.rigs.processes import start_daemon, wait_until
from tests.rigs.tensors import assert_identical, write
from tests.sources.stores import start_hub
from tests.standin.engines import run_with_cuda_torch
from tests.vllm import models
from tests.vllm.engine import FOLLOWING, addresses, build, configure, default, ours, parameters
from tests.vllm.models import weights_of

pytestmark = pytest.mark.timeout(300)
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank")
    with engine.ranks(configure(models.moe(folder / "moe")), folder / "store"):
        yield


@pytest.fixture(autouse=True)
def folder_root(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMER_FOLDER_ROOT", str(tmp_path / "folders"))


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory, minio_server):
    with start_daemon(tmp_path_factory.mktemp("daemon"), env=minio_server.environment) as running:
        yield running


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A kind's folder, and its parameters by the default loader. Do not change them."""

    @cache
    def saved(kind):
        folder = models.KINDS[kind](tmp_path_factory.mktemp(kind))
        return folder, default(folder)

    return saved


@pytest.fixture
def tiny(saved, tmp_path):
    return Path(shutil.copytree(saved("dense")[0], tmp_path / "tiny"))


@pytest.fixture
def other(tmp_path):
    return models.dense(tmp_path / "other")


@pytest.fixture(params=["plan", "no plan"])
def planned(request, monkeypatch):
    if request.param == "no plan":
        monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
        monkeypatch.setattr(filling, "_BATCH_BYTES", 50_000)
    return request.param == "plan"


def runs(model):
    """As far as this wheel goes on a CPU."""
    try:
        return model.model.norm(torch.ones(1, 64)) is not None
    except StreamerError:
        return False


# Sources


@pytest.mark.parametrize("kind", models.KINDS)
def test_from_a_folder(saved, kind, planned):
    folder, expected = saved(kind)
    assert_identical(ours(folder), expected)


@pytest.mark.parametrize("kind", models.KINDS)
def test_from_minio_and_then_from_the_daemon_alone(saved, kind, minio, client):
    folder, expected = saved(kind)
    source = minio.upload(folder, kind)
    assert_identical(ours(streamer.model_folder(source)), expected)
    client.load(source + "/consolidated.safetensors" * (kind == "both_layouts"), name=kind)
    for file in folder.iterdir():
        minio.client.delete_object(Bucket=minio.bucket, Key=f"{kind}/{file.name}")
    assert_identical(ours(streamer.model_folder(f"streamer://{kind}", via=client)), expected)


def test_a_name_with_its_origin_stopped(saved, other, daemon, client, monkeypatch):
    folder, expected = saved("dense")
    with start_origin(folder) as origin:
        client.load(origin.url + "/", name="prod")
    assert_identical(ours(other, source="streamer://prod", via=daemon.url), expected)
    monkeypatch.setenv("STREAMER_URL", daemon.url)
    assert_identical(ours(other, source="streamer://prod"), expected)


def test_the_other_of_two_layouts(saved, minio, client, tmp_path):
    both, alone = saved("both_layouts")[0], tmp_path / "alone"
    shutil.copytree(both, alone, ignore=shutil.ignore_patterns("consolidated*", "params.json"))
    expected = default(alone)
    assert_identical(ours(both, "--config-format", "hf"), expected)
    client.load(minio.upload(both, "either"), name="either")
    assert_identical(ours(streamer.model_folder("streamer://either", via=client)), expected)


def test_through_a_daemon(saved, daemon, client):
    folder, expected = saved("dense")
    config = configure(folder, via=daemon.url)
    model_loader.get_model_loader(config.load_config).download_model(config.model_config)
    assert len(client.models()) == 1
    assert_identical(parameters(build(config)), expected)
    assert len(client.models()) == 1


@pytest.mark.parametrize(
    ("name", "ref"), [("org/repo", "main"), ("org/repo", "exp/v2"), ("gpt2", "main")]
)
def test_the_hubs_weights_are_of_the_commit_of_the_config(
    saved, other, tmp_path, monkeypatch, name, ref
):
    folder, expected = saved("dense")
    with start_hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        hub.id = name
        shutil.copytree(folder, hub.commit(ref), dirs_exist_ok=True)
        api = huggingface_hub.HfApi(hub.api.url)
        config = configure(folder, "--config-format", "hf")
        config.model_config.model = name
        config.model_config.revision = api.resolve_revision(name, revision=ref, cache_dir=tmp_path)
        shutil.copytree(other, hub.commit(ref), dirs_exist_ok=True)
        assert_identical(parameters(build(config)), expected)


@pytest.mark.filterwarnings("error:.*left out")
def test_the_projection_of_sentence_transformers(tiny, minio):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    modules = [
        {"path": at, "type": f"sentence_transformers.models.{it}"} for at, it in kinds.items()
    ]
    weight = torch.randn(8, 64)
    write({"linear.weight": weight}, tiny / "2_Dense/model.safetensors")
    (tiny / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "2_Dense/config.json": {"in_features": 64, "out_features": 8, "bias": False},
    }.items():
        (tiny / name).write_text(json.dumps(content))
    config = configure(streamer.model_folder(minio.upload(tiny, "embedder")))
    assert torch.equal(_load_st_projector(config.model_config)[0].weight, weight)
    assert_identical(parameters(build(config)), default(tiny))
    lost = Path(shutil.copytree(tiny, tiny.with_name("lost")))
    os.truncate(lost / "2_Dense/model.safetensors", 100)
    with pytest.raises(FormatError, match="2_Dense"):
        ours(lost)


def test_remote_code_and_a_models_own_files(tiny, minio, monkeypatch):
    (tiny / "own.py").write_text(
        "import transformers\nclass Own(transformers.MistralConfig): pass\n"
    )
    edit_config(tiny, auto_map={"AutoConfig": "own.Own"})
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tiny.with_name("code"))
    )
    expected = default(tiny, "--trust-remote-code")
    whole = weights_of(tiny)
    for part, stem in {"transformer": "model.layers", "vae_decoder": ("lm", "model.e")}.items():
        chosen = {name: it for name, it in whole.items() if name.startswith(stem)}
        write(chosen, tiny / part / "own.safetensors")
    write(
        {"norm.weight": whole["model.norm.weight"], "spare": torch.ones(1)},
        tiny / "end/own.safetensors",
    )
    edit_weights(tiny, {name: -it for name, it in whole.items()})
    folder = streamer.model_folder(minio.upload(tiny, "parts"), code=True)
    last = model_loader.DefaultModelLoader.Source(str(folder), None, "end", "model.")
    last.allow_patterns_overrides, last.is_unused_weight = ["absent/*", "own*"], "spare".__eq__
    patterns = ["[tv]*er/*.safetensors"]
    monkeypatch.setattr(MistralForCausalLM, "allow_patterns_overrides", patterns, raising=False)
    monkeypatch.setattr(MistralForCausalLM, "secondary_weights", [last], raising=False)
    model = build(config := configure(folder, "--trust-remote-code"))
    assert type(config.model_config.hf_config).__name__ == "Own"
    assert_identical(parameters(model), expected)
    assert_identical(
        dict(get_bound_model_loader(model).get_all_weights(config.model_config, model)), whole
    )


def test_a_draft_model_reads_its_own_weights_and_may_lack_embeddings(
    tiny, other, tmp_path, planned
):
    eagle = models.dense(tmp_path / "eagle", "Llama", num_hidden_layers=1)
    unused = ("lm_head", "model.embed_tokens", "model.norm", "model.layers.0.input_layernorm")
    own = {
        name.removeprefix("model."): it
        for name, it in weights_of(eagle).items()
        if not name.startswith(unused)
    }
    write(own | {"fc.weight": torch.randn(64, 128)}, eagle / "model.safetensors")
    drafting = {"method": "eagle", "model": str(eagle), "num_speculative_tokens": 1}
    config = configure(tiny, "--speculative-config", json.dumps(drafting), source=str(other))
    assert_identical(parameters(build(config)), default(other))
    draft = parameters(build(config, config.speculative_config.draft_model_config))
    assert torch.equal(draft["model.fc.weight"], weights_of(eagle)["fc.weight"].bfloat16())
    edit_weights(eagle, {"fc.weight": None})  # It does not report what it loads.
    with pytest.raises(FormatError, match=r"lacks 'model\.fc\.weight'"):
        build(config, config.speculative_config.draft_model_config)


# The plan


def test_the_weights_go_straight_into_their_parameters(saved, monkeypatch):
    reads, read = [], streamer.Checkpoint.read
    monkeypatch.setattr(
        streamer.Checkpoint, "read", lambda it, more: reads.extend(more) or read(it, more)
    )
    model = build(configure(saved("moe")[0]))
    assert {it.into.untyped_storage().data_ptr() for it in reads} == {*addresses(model).values()}
    assert sum(it.into.numel() for it in reads) == sum(it.numel() for it in model.parameters())


def derives(model, weights):
    model.model.norm.weight.data.add_(model.lm_head.weight[0])


def moves(model, weights):
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


def keeps(model, weights):
    model.kept = weights["lm_head.weight"]


@pytest.mark.parametrize("habit", [derives, moves, keeps])
def test_a_model_that_does_more_than_copy(tiny, monkeypatch, habit):
    load = MistralForCausalLM.load_weights

    def load_weights(model, weights):
        loaded = load(model, (weights := dict(weights)).items())
        habit(model, weights)
        return loaded

    monkeypatch.setattr(MistralForCausalLM, "load_weights", load_weights)
    model = build(configure(tiny))
    assert_identical(parameters(model), default(tiny))
    assert habit is not keeps or torch.equal(model.kept, weights_of(tiny)["lm_head.weight"])


# Bad input


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ("mlp.down_proj", "down_proj"),
        ("self_attn.k_proj", "qkv_proj.weight.k"),
        ("input_layernorm", "input_layernorm"),
    ],
)
def test_an_incomplete_checkpoint_is_refused(tiny, part, named, planned):
    edit_weights(tiny, {f"model.layers.1.{part}.weight": None})
    with pytest.raises(FormatError, match=rf"tiny is incomplete.*layers\.1\.\S*{named}"):
        ours(tiny)
    assert ours(tiny, enable_weights_track=False)


@pytest.mark.parametrize(
    ("kind", "gone"),
    [
        ("fp8", "model.layers.1.mlp.down_proj.weight_scale"),
        ("awq", "model.layers.0.mlp.down_proj.qzeros"),
        ("mistral", "vision_encoder.ln_pre.weight"),
    ],
)
def test_quantised_models_and_those_that_do_not_report_are_checked_too(
    tmp_path, kind, gone, planned
):
    (file,) = models.KINDS[kind](tmp_path / kind).glob("*.safetensors")
    write({name: it for name, it in streamer.load(file).items() if name != gone}, file)
    with pytest.raises(FormatError, match=f"lacks '{gone}'"):
        ours(file.parent)


def test_a_missing_shard_is_refused(tiny):
    streamer.from_pretrained(tiny).save_pretrained(tiny / "sharded", max_shard_size="100KB")
    assert_identical(ours(tiny / "sharded"), default(tiny))
    next((tiny / "sharded").glob("model-00002-*")).unlink()
    with pytest.raises(streamer.SourceError, match="model-00002"):
        ours(tiny / "sharded")


def test_a_missing_expert_is_refused_and_a_drafts_fewer_are_not(tmp_path, monkeypatch):
    folder = models.moe(tmp_path / "moe")
    expected, last = default(folder), "model.layers.0.block_sparse_moe.experts.3"
    edit_weights(folder, {"mtp.layers.0.mlp.experts.0.w1.weight": torch.ones(2)})
    mixtral = type(build(configure(models.moe(tmp_path / "whole"))))
    load = mixtral.load_weights
    monkeypatch.setattr(
        mixtral, "load_weights", lambda it, given: load(it, (w for w in given if "mtp" not in w[0]))
    )
    assert_identical(ours(folder), expected)
    edit_weights(folder, {f"{last}.w{n}.weight": None for n in (1, 2, 3)})
    with pytest.raises(FormatError, match=f"lacks '{last}.w1.weight'"):
        ours(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("moe", {}, r"block_sparse_moe"),
        ("multimodal", {}, r"language_model"),
        ("fp8", {"hidden_size": 64, "intermediate_size": 96}, r"_scale"),
        ("tied", {}, r"_norm"),
        ("dense", {"num_hidden_layers": 3}, r"layers\.2\."),
        ("dense", {"num_hidden_layers": 1}, r"layers\.1\."),
        ("dense", {"intermediate_size": 64}, r"layers\.0\.mlp\.down_proj"),
        ("dense", {"intermediate_size": 128}, r"layers\.0\.mlp\.down_proj.*cut short"),
    ],
)
def test_another_architecture_is_refused(tiny, tmp_path, kind, changes, named):
    source = models.KINDS[kind](tmp_path / "source", **changes)
    with pytest.raises(FormatError, match=f"source .*{named}"):
        ours(tiny, source=str(source))


@pytest.mark.parametrize("kind", ["dense", "llama"])
def test_biases_that_vllm_would_drop_are_refused_unless_they_are_zero(saved, kind, tmp_path):
    folder, name = (
        shutil.copytree(saved(kind)[0], tmp_path / kind),
        "layers.1.self_attn.k_proj.bias",
    )
    edit_weights(folder, {f"model.{name}": torch.zeros(64)})
    assert_identical(ours(folder), saved(kind)[1])
    edit_weights(folder, {f"model.{name}": torch.ones(64)})
    with pytest.raises(FormatError, match=f"no place for 'model.{name}'"):
        ours(folder)


def test_a_tied_model_takes_a_copy_of_its_head_and_refuses_another(saved, tmp_path):
    tied, expected = saved("tied")
    folder = shutil.copytree(tied, tmp_path / "untied")
    head = weights_of(tied)["model.embed_tokens.weight"]
    edit_weights(folder, {"lm_head.weight": head})
    model = build(config := configure(tied, source=str(folder)))
    head[-1] += 1
    edit_weights(folder, {"lm_head.weight": head})
    for load in (lambda: engine.reload(config, model), lambda: ours(tied, source=str(folder))):
        with pytest.raises(FormatError, match=r"'lm_head\.weight' of its own"):
            load()
    assert_identical(parameters(model), expected)


@pytest.mark.parametrize(
    "settings", [{"sorce": "x"}, {"verify": "yes"}, {"config": {"speed": 1}}, {"socket": "/x"}]
)
def test_bad_settings(tiny, settings):
    with pytest.raises(OptionError, match="model-loader-extra-config"):
        ours(tiny, **settings)


def test_an_unsupported_vllm_still_starts_with_its_own_loader(saved, monkeypatch):
    monkeypatch.setitem(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, "streamer", None)
    monkeypatch.delitem(sys.modules, "streamer.integrations.vllm.loader")
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.ep_weight_filter", None)
    plugin.register.__wrapped__()
    folder, expected = saved("dense")
    assert_identical(default(folder), expected)
    with pytest.raises(OptionError, match=r"needs vLLM 0\.35"):
        ours(folder)


# Reloading


@pytest.mark.parametrize(
    "flags", [[], FOLLOWING, ["--enable-lora"]], ids=["layerwise", "direct", "lora"]
)
def test_reloading_and_waking(tiny, other, minio, flags):
    config = configure(streamer.model_folder(minio.upload(tiny, "sleeper")), *flags)
    model = build(config)
    before, loader = addresses(model), get_bound_model_loader(model)
    loader.on_sleep(2)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    engine.reload(config, model)
    assert_identical(parameters(model), default(tiny))

    engine.reload(config, model, minio.upload(other, "next"))
    edit_weights(tiny, {"model.layers.1.mlp.up_proj.weight": None})
    with pytest.raises(FormatError, match=r"lacks 'model\.layers\.1\.mlp\.up_proj"):
        engine.reload(config, model, tiny)
    assert_identical(parameters(model), default(other))
    assert addresses(model) == before and runs(model)
    loader.on_sleep(2)
    engine.reload(config, model)  # It wakes from the last path that loaded.
    assert_identical(parameters(model), default(other))

    loader.on_sleep(2)
    with pytest.raises(FormatError):
        engine.reload(config, model, tiny)
    assert not runs(model)


@pytest.mark.parametrize("flags", [[], FOLLOWING], ids=["layerwise", "direct"])
def test_a_reload_that_breaks_off_does_not_serve(tiny, other, origin, flags, monkeypatch):
    monkeypatch.setattr(filling, "_BATCH_BYTES", 50_000)
    model = build(config := configure(tiny, *flags))
    origin.meddle = lambda answer: answer.start + len(answer.body) > 250_000 and answer.refuse(403)
    with pytest.raises(streamer.DeniedError):
        engine.reload(config, model, f"{origin.url}/other")
    assert not runs(model)
    engine.reload(config, model, tiny)
    assert_identical(parameters(model), default(tiny))
    assert runs(model)


# LoRA


def adapter(folder):
    stem = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {
        f"{stem}.lora_A.weight": torch.randn(2, 64),
        f"{stem}.lora_B.weight": torch.randn(64, 2),
    }
    write(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return tensors[f"{stem}.lora_A.weight"]


@pytest.mark.parametrize("kind", ["folder", "s3", "http", "daemon"])
def test_adapters_come_by_name_from_under_the_root_alone(
    kind, tiny, tmp_path, minio, origin, daemon, client, monkeypatch
):
    expected = adapter(tmp_path / "root/team/sql")
    adapter(tmp_path / "secret")
    shutil.copytree(tiny, tmp_path / "root/whole")
    root = {"folder": str(tmp_path / "root"), "http": f"{origin.url}/root/"}.get(kind)
    if kind == "s3":
        minio.upload(tmp_path / "secret", "secret")
        root = minio.upload(tmp_path / "root", "root")
    elif kind == "daemon":
        client.load(tmp_path / "root/team/sql", name="root/team/sql")
        client.load(tmp_path / "secret", name="secret")
        monkeypatch.setenv("STREAMER_URL", daemon.url)
        root = "streamer://root"
    resolver = StreamerResolver(root)
    request = asyncio.run(resolver.resolve_lora("base", "team/sql"))
    helper = PEFTHelper.from_local_dir(request.lora_path, None)
    loaded = LoRAModel.from_local_checkpoint(
        request.lora_path, {"o_proj"}, helper, device="cpu", dtype=torch.float32
    )
    assert torch.equal(loaded.loras["model.layers.0.self_attn.o_proj"].lora_a, expected)
    outside = [
        "../secret",
        "team/../../secret",
        "%2e%2e/secret",
        str(tmp_path / "secret"),
        "s3://models/secret",
    ]
    for name in [*outside, "team/sql?x", "team/sql@v1", "team/sql\n", "", ".", "absent", "whole"]:
        assert asyncio.run(resolver.resolve_lora("base", name)) is None, name
    assert not any("secret" in answer.path for answer in origin.answers)


def test_the_resolver_is_registered_only_when_it_has_a_source(monkeypatch):
    assert "streamer" not in LoRAResolverRegistry.get_supported_resolvers()
    monkeypatch.setenv("STREAMER_LORA_SOURCE", "s3://models/adapters")
    monkeypatch.setattr(LoRAResolverRegistry, "resolvers", {})
    monkeypatch.setattr(
        "vllm.distributed.weight_transfer.WeightTransferEngineFactory._registry", {}
    )
    plugin.register.__wrapped__()
    assert isinstance(LoRAResolverRegistry.get_resolver("streamer"), StreamerResolver)


# Following


@pytest.fixture
def publisher(tmp_path):
    with streamer.Publisher(tmp_path / "channel") as publisher:
        yield publisher


@pytest.fixture
def following(tiny, tmp_path, publisher):
    workers = []

    def following(*flags, load_format="streamer", **info):
        config = configure(tiny, *FOLLOWING, *flags, load_format=load_format)
        workers.append(worker := engine.worker(config, model := build(config)))
        worker.init_weight_transfer_engine(info or {"source": str(tmp_path / "channel")})
        return worker, model

    yield following
    for worker in workers:
        worker.weight_transfer_engine.shutdown()


def step(folder):
    """Change a few elements of each tensor, as a trainer does."""
    weights = weights_of(folder)
    for weight in weights.values():
        weight.view(-1)[::97] += 1
    edit_weights(folder, weights)
    return weights


@pytest.mark.parametrize("load_format", ["streamer", "auto"])
def test_an_update_equals_a_fresh_start(following, publisher, other, planned, load_format):
    worker, model = following(load_format=load_format)
    before, history = addresses(model), {}
    for _ in range(3):
        old, version = parameters(model), publisher.publish(step(other))
        wait_until(lambda: worker.streamer_stage(version)["staged"])  # noqa: B023
        assert_identical(parameters(model), old)
        engine.update(worker, version=version)
        history[version] = default(other)
        assert_identical(parameters(model), history[version])
    engine.update(worker, version=min(history))
    assert_identical(parameters(model), history[min(history)])
    wait_until(lambda: worker.streamer_stage()["staged"] == version)
    engine.update(worker)
    assert_identical(parameters(model), history[version])
    assert worker.streamer_stage() == {"staged": version, "serving": version, "error": None}
    assert addresses(model) == before and not worker.has_incomplete_weight_update()


def test_an_update_needs_a_pause_that_cleared_the_caches(following, publisher, other):
    worker, model = following()
    core, old, version = engine.core(worker), parameters(model), publisher.publish(step(other))

    def assert_refused():
        with pytest.raises(streamer.ConflictError, match="not paused"):
            engine.update(worker, version=version)

    assert_refused()
    core.pause_scheduler(clear_cache=False)
    assert_refused()
    assert_identical(parameters(model), old)
    core.pause_scheduler(clear_cache=True)
    engine.update(worker, version=version)
    assert_identical(parameters(model), default(other))
    core.resume_scheduler()
    assert_refused()
    engine.update(worker, version=version, require_pause=False)


def test_after_a_reload_no_update_is_said_to_be_served(following, publisher, other):
    worker, model = following()
    engine.update(worker, version=(version := publisher.publish(step(other))))
    assert worker.streamer_stage()["serving"] == version
    engine.reload(worker.vllm_config, model)
    assert worker.streamer_stage()["serving"] is None


def test_the_pause_needs_no_store(following, publisher, other, tmp_path):
    version = publisher.publish(step(other))
    with start_origin(tmp_path) as origin:
        worker, model = following(source=f"{origin.url}/channel")
        wait_until(lambda: worker.streamer_stage(version)["staged"])
    engine.update(worker, version=version, timeout=0)
    assert_identical(parameters(model), default(other))


def test_following_a_daemons_name(following, tiny, other, daemon, client):
    worker, model = following(source="streamer://prod", via=daemon.url)
    for folder in (other, tiny):
        client.alias("prod", held := client.load(folder).id)
        wait_until(lambda: worker.streamer_stage()["staged"] == held)
        engine.update(worker, version=held)
        assert_identical(parameters(model), default(folder))


def test_a_failure_before_the_first_write_leaves_the_old_weights(following, publisher, other):
    worker, model = following()
    old, name = parameters(model), "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(StreamerError):
        engine.update(worker, version=7, timeout=0.1)
    whole = weights_of(other)
    changes = [torch.ones(3, 3), whole[name].to(torch.int8)]
    for bad in [
        {it: whole[it] for it in whole if it != name},
        *(whole | {name: it} for it in changes),
    ]:
        version = publisher.publish(bad)
        wait_until(lambda: name in (worker.streamer_stage(version)["error"] or ""))  # noqa: B023
        with pytest.raises(FormatError, match=name):
            engine.update(worker, version=version)
    assert_identical(parameters(model), old)
    worker.start_weight_update()
    worker.finish_weight_update()
    assert runs(model) and not worker.has_incomplete_weight_update()


def test_a_failure_after_it_does_not_serve(following, publisher, other, planned):
    worker, model = following()
    with pytest.raises(FormatError, match="zebra"):
        engine.update(worker, version=publisher.publish(step(other) | {"zebra": torch.ones(1)}))
    worker.start_weight_update()
    with pytest.raises(StreamerError, match="failed"):
        worker.finish_weight_update()
    assert not runs(model) and worker.has_incomplete_weight_update()
    engine.update(worker, version=publisher.publish(step(other)))
    assert_identical(parameters(model), default(other))
    assert runs(model)


# Other processes


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert done.returncode == 0, done.stderr.partition("nanobind: leaked")[0][-6000:]


def test_two_ranks_under_streamer_run(tmp_path, origin):
    """See `two_ranks.py`, which reads each copy once."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 2048}
    models.dense(tmp_path / "dense", tie_word_embeddings=True, **sizes)
    models.dense(tmp_path / "own_head", **sizes)
    models.moe(tmp_path / "moe", **sizes)
    copies = {"run": "dense", "tensor": "dense", "pipeline": "dense", "experts": "moe"}
    copies |= {f"{name}-whole": kind for name, kind in copies.items() if name != "run"}
    copies |= {"reload": "dense"}
    for name, kind in copies.items():
        (tmp_path / name).symlink_to(tmp_path / kind)
    script = [sys.executable, "-m", "tests.vllm.two_ranks", "{}", tmp_path, origin.url]
    output_of(sys.executable, "-m", "streamer_app", "run", f"{origin.url}/run/", "--", *script)
    for name in copies:
        served = sum(
            len(it.body) for it in origin.answers if it.path == f"/{name}/model.safetensors"
        )
        assert 0.99 < served / (tmp_path / name / "model.safetensors").stat().st_size <= 1.15, name


def test_on_the_stand_in_driver(tmp_path):
    run_with_cuda_torch("tests.vllm.on_stand_in", tmp_path, scratch=tmp_path)
    log = tmp_path / "remarks"
    assert not log.exists() or not re.search("FAULT|VIOLATION", log.read_text())
