"""The official vLLM wheel, which finds the loader by its entry point. Use `tests/vllm/run`."""

import json
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

import pytest
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 (it lets the CUDA wheel work on a CPU)
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import base_loader, get_model, get_model_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser

import streamer
from streamer.errors import OptionError
from tests.integrations.conftest import folder_root  # noqa: F401 (a fixture)
from tests.integrations.reference import edit_weights, save_tiny
from tests.rigs.tensors import assert_identical, write

pytestmark = pytest.mark.timeout(600)


def configure(model, load_format="streamer", **settings):
    flags = ["--model", str(model), "--load-format", load_format, "--enforce-eager"]
    flags += ["--dtype", "bfloat16", "--max-model-len", "128"]
    flags += ["--model-loader-extra-config", json.dumps(settings)]
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    return EngineArgs.from_cli_args(parsed).create_engine_config()


def parameters(config, model_config=None):
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config, model_config=model_config)
    return {name: weight.detach() for name, weight in model.named_parameters()}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    # Only a model with experts has vLLM make the groups that they need.
    moe = save_tiny(tmp_path_factory.mktemp("moe"), "Mixtral")
    with set_current_vllm_config(configure(moe, "auto")):
        store = tmp_path_factory.mktemp("ranks") / "store"
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture(scope="module")
def expected(smollm):
    found = parameters(configure(smollm, "auto"))
    assert len(found) == 182
    # vLLM may repack weights, and a comparison of what it emptied would prove nothing.
    assert sum(weight.numel() for weight in found.values()) > 134_000_000
    return found


@pytest.fixture
def tiny(tmp_path):
    return save_tiny(tmp_path / "tiny")


def test_from_a_folder(smollm, expected):
    assert_identical(parameters(configure(smollm)), expected)


def test_from_a_hub_name(expected):
    assert_identical(parameters(configure("HuggingFaceTB/SmolLM2-135M-Instruct")), expected)


def test_from_s3(smollm, expected, minio):
    source = minio.upload(smollm, "smol")
    assert_identical(parameters(configure(streamer.model_folder(source), source=source)), expected)


def test_through_a_daemon(smollm, expected, daemon, client):
    config = configure(smollm, via=daemon.url)
    get_model_loader(config.load_config).download_model(config.model_config)
    assert len(client.models()) == 1
    assert_identical(parameters(config), expected)
    assert len(client.models()) == 1


@pytest.mark.parametrize(
    "part", ["mlp.down_proj", "mlp.up_proj", "self_attn.k_proj", "input_layernorm"]
)
def test_an_incomplete_checkpoint_is_refused(tiny, part):
    edit_weights(tiny, {f"model.layers.1.{part}.weight": None})
    with pytest.raises(streamer.FormatError, match=r"tiny is incomplete.*layers\.1\."):
        parameters(configure(tiny))
    assert parameters(configure(tiny, enable_weights_track=False))


def test_a_missing_shard_is_refused(tiny):
    streamer.from_pretrained(tiny).save_pretrained(tiny / "sharded", max_shard_size="100KB")
    assert_identical(parameters(configure(tiny / "sharded")), parameters(configure(tiny, "auto")))
    next((tiny / "sharded").glob("model-00002-*")).unlink()
    with pytest.raises(streamer.SourceError, match="model-00002"):
        parameters(configure(tiny / "sharded"))


def test_experts(tmp_path, monkeypatch):
    # The wheel lacks the CPU kernel that repacks experts once they are loaded.
    monkeypatch.setattr(base_loader, "process_weights_after_loading", lambda *_: None)
    folder = save_tiny(tmp_path / "moe", "Mixtral", num_local_experts=4)
    assert_identical(parameters(configure(folder)), parameters(configure(folder, "auto")))
    whole = streamer.load(folder)
    edit_weights(folder, {name: None for name in whole if "layers.1." in name and ".w3." in name})
    with pytest.raises(streamer.FormatError, match=r"lacks 'model.layers.1.*experts.0.w3.weight'"):
        parameters(configure(folder))
    edit_weights(folder, whole)
    last = "model.layers.0.block_sparse_moe.experts.3"
    edit_weights(folder, {f"{last}.w{n}.weight": None for n in (1, 2, 3)})
    with pytest.raises(streamer.FormatError, match=f"lacks '{last}.w1.weight'"):
        parameters(configure(folder))


def test_source_stands_for_the_first_model_only(tiny, tmp_path):
    target, draft = save_tiny(tmp_path / "target"), save_tiny(tmp_path / "draft")
    config = configure(tiny, source=str(target))
    assert_identical(parameters(config), parameters(configure(target, "auto")))
    drafted = parameters(config, configure(draft).model_config)
    assert_identical(drafted, parameters(configure(draft, "auto")))


def test_a_models_own_files_prefix_and_experts(tiny):
    config = configure(tiny)
    loader = get_model_loader(config.load_config)
    weights = {f"mlp.experts.{n}.w.weight": torch.full((2,), n) for n in range(3)}
    write(weights | {"spare": torch.ones(1)}, tiny / "part" / "own.safetensors")
    loader.local_expert_ids = {1}
    patterns = ["absent/*.bin", "own*"]
    source = loader.Source(str(tiny), None, "part", "audio.", allow_patterns_overrides=patterns)
    source.is_unused_weight = "spare".__eq__
    found = dict(loader._get_weights_iterator(source))
    assert_identical(found, {"audio.mlp.experts.1.w.weight": torch.full((2,), 1)})


def test_a_model_that_cannot_be_checked_says_so(tiny):
    loader = get_model_loader(configure(tiny).load_config)
    with pytest.warns(streamer.StreamerWarning, match="Linear does not report"):
        loader.track_weights_loading(torch.nn.Linear(1, 1), None)


@pytest.mark.parametrize(
    "settings", [{"sorce": "x"}, {"verify": "yes"}, {"config": {"speed": 1}}, {"socket": "/x"}]
)
def test_bad_settings(tiny, settings):
    with pytest.raises(OptionError, match="model-loader-extra-config"):
        parameters(configure(tiny, **settings))
