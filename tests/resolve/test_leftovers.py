"""A folder's load gives all its weights, or names the rest."""

import os

import pytest
import torch

import streamer
from streamer.errors import FormatError, NotFoundError, StreamerWarning
from streamer.resolve.leftovers import MOST_LOOKS
from streamer.sources.local import LocalLocation
from tests.rigs.tensors import assert_identical, write, write_sharded

pytestmark = pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")

MAIN, MORE = {"main": torch.arange(3.0)}, {"more": torch.arange(5.0)}
CLEAN = """config.json generation_config.json tokenizer.json tokenizer.model spiece.model merges.txt
README.md LICENSE NOTICE .gitattributes chat_template.jinja modeling.py figure.PNG tokenizer.bin
training_args.bin optimizer.pt scheduler.pt rng_state_0.pth random_states_3.pkl latest
sampler.bin scaler.pt dl_state_dict.bin model.non_ema.safetensors
events.out.tfevents.17.host checkpoint-500/model.safetensors runs/a/b 1_Pooling/config.json
pytorch_model.bin model.fp16.safetensors consolidated.safetensors consolidated.00.pth tf_model.h5
pytorch_model-00001-of-00002.bin flax_model.msgpack rust_model.ot model-Q4_K_M.gguf onnx/model.onnx
openvino_model.bin original/consolidated.00.pth .cache/huggingface/x"""


@pytest.fixture
def looks(monkeypatch):
    """The names of what is opened or listed."""
    seen = []

    def counted(real):
        return lambda self: seen.append(os.path.basename(self.name)) or real(self)

    for method in ("open", "children"):
        monkeypatch.setattr(LocalLocation, method, counted(getattr(LocalLocation, method)))
    return seen


def test_a_clean_folder_costs_no_look_and_no_word(tmp_path, looks):
    for name in CLEAN.split():
        write(MORE, tmp_path / name)
    write(MAIN, tmp_path / "model.safetensors")
    assert_identical(streamer.load(tmp_path), MAIN)
    assert [it for it in looks if it != tmp_path.name] == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    "main, other",
    [
        ("ae.safetensors", "flux.sft"),
        ("ae.safetensors", "FLUX.SAFETENSORS"),
        ("ae.safetensors", "flux"),
        ("ae.safetensors", "flux.pth.tar"),
        ("ae.safetensors", "text_encoder.pt"),
        ("ae.safetensors", "final.model"),
        ("llama-3.1.safetensors", "llama-3.2.ckpt"),
        ("adapter_model.safetensors", "base.safetensors"),
        ("model.safetensors", "mtp.safetensors"),
        ("model.safetensors", "model.vision.safetensors"),
        ("model.safetensors", "sampler.safetensors"),
        ("model.safetensors", "tokenizer/model.safetensors"),
        ("model.safetensors", "assets/voice.pt"),
        ("model.safetensors", "sampler_head.safetensors"),
        ("model.safetensors", "tokenizer.safetensors"),
        ("model.safetensors", "2_Dense/model.safetensors"),
        ("model.safetensors", "codec/v1/weights"),
    ],
)
def test_other_weights_are_named_and_can_be_had(tmp_path, main, other):
    write(MAIN, tmp_path / main)
    path = write(MORE, tmp_path / other)
    if path.suffix in (".tar", ".pt", ".ckpt", ".model"):
        torch.save(MORE, path)
    shown = os.path.dirname(other) + "/" if "/" in other else other
    with pytest.warns(StreamerWarning, match=f"left out: '{shown}'; name the file"):
        assert_identical(streamer.load(tmp_path), MAIN)
    assert_identical(streamer.load([tmp_path, path]), MAIN | MORE)


def test_in_a_bucket_and_through_its_cache(tmp_path, minio):
    write(MAIN, tmp_path / "m/ae.safetensors")
    write(MORE, tmp_path / "m/flux.sft")
    write(MORE, tmp_path / "m/vae/weights")
    url = minio.upload(tmp_path / "m", "leftovers")
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        with pytest.warns(StreamerWarning, match=r"left out: 'flux\.sft', 'vae/';"):
            assert_identical(streamer.load(url, config=streamer.Config(cache_dir=cache)), MAIN)


def test_a_shard_that_the_index_misses(tmp_path):
    index = write_sharded(MAIN | MORE, tmp_path, shards=2)
    index.write_text('{"weight_map": {"main": "model-00001-of-00002.safetensors"}}')
    with pytest.warns(StreamerWarning, match="left out: 'model-00002-of-00002"):
        assert_identical(streamer.load(tmp_path), MAIN)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("flux.gguf", b"GGUF\3" + bytes(20), r"'flux\.gguf' is a GGUF file"),
        ("clip.pt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("vae/model.safetensors", b"", "empty or in no known format; fetch it again"),
        ("vae/model.safetensors", b"<!DOCTYPE html><title>Sign in</title>", "an HTML page"),
        ("ae.safetensors.aria2", b"\0\1", "download is unfinished"),
    ],
)
def test_weights_that_cannot_be_read_are_named_too(tmp_path, name, content, message):
    write(MAIN, tmp_path / "ae.safetensors")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.warns(StreamerWarning, match=message):
        assert_identical(streamer.load(tmp_path), MAIN)


def test_what_holds_no_weights_needs_no_word(tmp_path):
    write(MAIN, tmp_path / "model.safetensors")
    torch.save({"lr": 0.1}, tmp_path / "args.pt")
    (tmp_path / "vocab.bin").write_bytes(bytes(range(256)))
    (tmp_path / "notes").write_text("trained on a Tuesday")
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("absent")
    os.mkfifo(tmp_path / "pipe")
    assert_identical(streamer.load(tmp_path), MAIN)


def test_looking_is_bounded_and_says_where_it_stopped(tmp_path, looks):
    write(MAIN, tmp_path / "model.safetensors")
    for n in range(200):
        (tmp_path / f"{n:03}.dat").write_bytes(b"\1")
    (tmp_path / "loop").symlink_to(".")
    with pytest.warns(StreamerWarning, match=rf"in '{MOST_LOOKS:03}\.dat'.*not examined"):
        assert_identical(streamer.load(tmp_path), MAIN)
    assert len([it for it in looks if it != tmp_path.name]) == 1 + MOST_LOOKS


@pytest.mark.parametrize("name", ["flux.sft", "MODEL.SAFETENSORS", "weights"])
def test_the_only_weights_load_under_any_name(tmp_path, name):
    write(MAIN, tmp_path / name)
    (tmp_path / "config.json").write_text("{}")
    assert_identical(streamer.load(tmp_path), MAIN)


@pytest.mark.parametrize("names", ["a.sft b.sft", "m-00001-of-00002.sft", "m.bak", "tokenizer.pt"])
def test_unless_there_is_doubt(tmp_path, names):
    for name in names.split():
        write(MAIN, tmp_path / name)
    with pytest.raises(NotFoundError, match=f"there are weights in '{names.split()[0]}'"):
        streamer.load(tmp_path)


@pytest.mark.parametrize("call", [streamer.load, streamer.inspect, streamer.verify])
def test_a_folder_never_gives_no_tensors(tmp_path, call):
    torch.save({"step": 7}, tmp_path / "common.pt")
    with pytest.raises(FormatError, match=r"gives no tensors, since 'common\.pt' has none"):
        call(tmp_path)
    write(MAIN, tmp_path / "flux.sft")
    with pytest.raises(FormatError, match=r"there are weights in 'flux\.sft'"):
        call(tmp_path)


def test_a_variant_of_any_name_needs_no_word(tmp_path):
    write(MAIN, tmp_path / "model.safetensors")
    write({"main": torch.ones(3)}, tmp_path / "model.v2.safetensors")
    assert_identical(streamer.load(tmp_path), MAIN)


def test_an_empty_file_points_to_the_other_format(tmp_path):
    write({}, tmp_path / "model.safetensors")
    torch.save(MAIN, tmp_path / "pytorch_model.bin")
    with pytest.raises(FormatError, match=r"there are weights in 'pytorch_model\.bin'"):
        streamer.load(tmp_path)
