"""Which files of a folder are its model."""

import json
import shutil

import pytest
import torch

import streamer
from streamer.errors import FormatError, NotFoundError, OptionError, StreamerWarning
from streamer.sources.layouts import choose_files
from tests.rigs.tensors import assert_identical, small_model, write, write_sharded

SHARDS = "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
TRAINER = "training_args.bin optimizer.pt scheduler.pt rng_state_0.pth scaler.pt config.json"
UNET = "diffusion_pytorch_model"


@pytest.mark.parametrize(
    "chosen, others, variant",
    [
        ("model.safetensors", f"pytorch_model.bin model.fp16.safetensors {TRAINER}", None),
        ("model.safetensors", f"{INDEX} {SHARDS}", None),
        (INDEX, f"{SHARDS} pytorch_model.bin consolidated.safetensors original/", None),
        ("pytorch_model.bin", f"openvino_model.bin {TRAINER}", None),
        ("pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin", None),
        ("model.tensors", "pytorch_model.bin", None),
        (SHARDS, "._model.safetensors .hidden.safetensors", None),
        ("w-0-of-2.pt w-1-of-2.pt", TRAINER, None),
        ("adapter_model.safetensors", f"adapter_model.bin {TRAINER}", None),
        ("adapter_model.bin", "adapter_config.json", None),
        ("consolidated.safetensors", "params.json", None),
        ("consolidated.safetensors.index.json", "consolidated-00001-of-00001.safetensors", None),
        ("consolidated.00.pth", "params.json", None),
        ("my.safetensors.index.json", "consolidated.safetensors a.safetensors", None),
        ("llama-3.1.safetensors", "llama-3.1.ckpt", None),
        ("a.safetensors b.safetensors", "optimizer.safetensors", None),
        ("model.best.ckpt", TRAINER, None),
        (f"{UNET}.safetensors", f"{UNET}.bin {UNET}.fp16.safetensors", None),
        (f"{UNET}.non_ema.bin", f"{UNET}.safetensors", "non_ema"),
        ("model.safetensors.index.fp16.json", f"{INDEX} model.fp16-1-of-1.safetensors", "fp16"),
        (f"{UNET}.safetensors.fp16.index.json", f"{UNET}.safetensors", "fp16"),
        ("model-1-of-1.fp16.safetensors", "model.safetensors", "fp16"),
        ("vae.fp16.pt", "vae.pt", "fp16"),
    ],
)
def test_what_is_chosen(chosen, others, variant):
    assert choose_files("f", f"{others} {chosen}".split(), variant) == chosen.split()


@pytest.mark.parametrize(
    "choices, others",
    [
        ("epoch1.pt epoch2.pt", TRAINER),
        ("model.pt model.ckpt", ""),
        ("consolidated.00.pth consolidated.01.pth", ""),
        ("model.safetensors adapter_model.safetensors", ""),
        ("consolidated.safetensors adapter_model.safetensors", ""),
        ("model-1-of-1.safetensors adapter_model.bin", ""),
        ("a.safetensors.index.json b.safetensors.index.json", ""),
        ("model-1-of-1.safetensors consolidated.safetensors", ""),
        ("unet/ vae/ v1-5.safetensors", "model_index.json tokenizer/ scheduler/"),
    ],
)
def test_an_ambiguous_folder_lists_its_choices(choices, others):
    with pytest.raises(FormatError) as raised:
        choose_files("f", f"{choices} {others}".split(), None)
    assert all(repr(choice) in str(raised.value) for choice in choices.split())
    assert not any(other in str(raised.value) for other in others.split())


@pytest.mark.parametrize(
    "names, variant, message",
    [
        ("model.fp16.safetensors", None, "use variant='fp16'"),
        ("model.safetensors model.bf16.safetensors", "fp16", "variant='bf16' or variant=None"),
        ("model-00002-of-00003.safetensors", None, "'model-00001-of-00003.*'model-00003-of"),
    ],
)
def test_what_is_lacking_is_named(names, variant, message):
    with pytest.raises(NotFoundError, match=message):
        choose_files("f", names.split(), variant)


@pytest.fixture(params=["listed", "unlisted"])
def folder(request, origin, tmp_path):
    return tmp_path if request.param == "listed" else origin.url


def test_9_only_indexed_files_are_read(tensors, tmp_path, origin):
    write_sharded(small_model(seed=1), tmp_path, shards=2)
    write(small_model(seed=2), tmp_path / "consolidated.safetensors")
    index = write_sharded(tensors, tmp_path, shards=3)
    for source in (tmp_path, origin.url):
        assert_identical(streamer.load(source), tensors)
    assert not [a for a in origin.answers if "of-00002" in a.path or "consolidated" in a.path]
    index.unlink()
    with pytest.raises(FormatError, match=r"consolidated.*2 shards.*3 shards.*00003-of-00003"):
        streamer.load(tmp_path)


@pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")
def test_a_single_file_beside_an_index(tensors, tmp_path):
    single = small_model(seed=1)
    index = write_sharded(tensors, tmp_path)
    write(single, tmp_path / "model.safetensors")
    with pytest.warns(StreamerWarning, match=r"both 'model\.safetensors', which is read, and"):
        assert_identical(streamer.load(tmp_path), single)
    for shard in tmp_path.glob("*-of-*"):  # As transformers does when it saves over shards.
        shard.unlink()
    assert_identical(streamer.load(tmp_path), single)
    head = {"draft.weight": torch.ones(2)}
    write(head, tmp_path / "draft.safetensors")
    weight_map = dict.fromkeys(single, "model.safetensors") | {"draft.weight": "draft.safetensors"}
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_identical(streamer.load(tmp_path), single | head)


def test_a_file_that_is_a_part_of_its_indexs_model(tensors, tmp_path, folder):
    head = {"draft.weight": torch.ones(2)}
    write(tensors, tmp_path / "model.safetensors")
    write(head, tmp_path / "draft.safetensors")
    weight_map = dict.fromkeys(tensors, "model.safetensors") | {"draft.weight": "draft.safetensors"}
    (tmp_path / INDEX).write_text(text := json.dumps({"weight_map": weight_map}))
    assert_identical(streamer.load(folder), tensors | head)
    (tmp_path / INDEX).write_text(text[:-9])
    with pytest.warns(StreamerWarning, match="may be only a part.*not valid JSON"):
        assert_identical(streamer.load(folder), tensors)


@pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")
def test_shards_from_zero_may_lack_their_last(tmp_path):
    for n in range(2):
        write({str(n): torch.ones(1)}, tmp_path / f"model-0000{n}-of-00002.safetensors")
    with pytest.warns(StreamerWarning, match="may lack 'model-00002-of-00002"):
        assert list(streamer.load(tmp_path)) == ["0", "1"]
    write({"2": torch.ones(1)}, tmp_path / "model-00002-of-00002.safetensors")
    assert list(streamer.load(tmp_path)) == ["0", "1", "2"]


def test_tensors_that_the_index_leaves_out_are_named(tensors, tmp_path):
    index = write_sharded(tensors, tmp_path)
    weight_map = json.loads(index.read_text())["weight_map"]
    del weight_map["steps"], tensors["steps"]
    index.write_text(json.dumps({"weight_map": weight_map}))
    with pytest.warns(StreamerWarning, match="does not list 1 tensors.*'steps'"):
        assert_identical(streamer.load(tmp_path), tensors)


def test_9_loose_files_must_not_clash(tensors, tmp_path):
    write(tensors, tmp_path / "a.safetensors")
    write({"steps": torch.ones(1)}, tmp_path / "b.safetensors")
    with pytest.raises(FormatError, match="both hold 'steps'"):
        streamer.load(tmp_path)


def test_8_tensors_that_their_shards_lack_are_listed(tensors, tmp_path, folder):
    index = write_sharded(tensors, tmp_path)
    weight_map = json.loads(index.read_text())["weight_map"]
    weight_map |= dict.fromkeys(["ghost.a", "ghost.b"], weight_map["steps"])
    index.write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(FormatError, match=r"ghost\.a.*ghost\.b"):
        next(iter(streamer.stream(folder)))


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("largest", ["1GB", "20KB"])
def test_what_transformers_saves(tmp_path, folder, variant, largest):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99, n_positions=8)
    models = {name: transformers.GPT2Model(config) for name in (None, "fp16")}
    for name, model in models.items():
        model.save_pretrained(tmp_path, variant=name, max_shard_size=largest)
    assert_identical(streamer.load(folder, variant=variant), models[variant].state_dict())


def test_a_sharded_bin_folder_from_the_hubs_writer(tensors, tmp_path, folder):
    from huggingface_hub import save_torch_state_dict

    save_torch_state_dict(dict(tensors), tmp_path, max_shard_size=30_000, safe_serialization=False)
    assert len(list(tmp_path.glob("pytorch_model-*-of-*.bin"))) > 1
    torch.save({"state": torch.ones(1)}, tmp_path / "optimizer.pt")
    assert_identical(streamer.load(folder, verify=True), tensors)


def test_the_config_may_name_the_weights(tensors, tmp_path, folder):
    config = tmp_path / "config.json"
    write(small_model(seed=1), tmp_path / "model.safetensors")
    write_sharded(tensors, tmp_path / "real")
    config.write_text(json.dumps({"transformers_weights": f"real/{INDEX}"}), "utf-8-sig")
    assert_identical(streamer.load(folder), tensors)
    for path, error in [("absent.safetensors", NotFoundError), ("../x.safetensors", FormatError)]:
        config.write_text(json.dumps({"transformers_weights": path}))
        with pytest.raises(error, match=path):
            streamer.load(folder)
    config.write_text("[not json")
    shutil.rmtree(tmp_path / "real")
    assert_identical(streamer.load(folder), small_model(seed=1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_index_as_windows_saves_it(tensors, tmp_path, folder, encoding):
    shard = "mön\u00a0模型\u3000 #1.safetensors"
    write(tensors, tmp_path / shard)
    text = json.dumps({"weight_map": dict.fromkeys(tensors, shard)}, indent=2, ensure_ascii=False)
    (tmp_path / INDEX).write_text(f"\n{text}\n", encoding, newline="\r\n")
    assert_identical(streamer.load(folder), tensors)


@pytest.mark.parametrize("shard", ["../x", "/etc/x", "a\\..\\..\\x", "a\0", "http://h/x", 5, ["x"]])
def test_an_index_cannot_point_outside_its_folder(tmp_path, shard):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"t": shard}}))
    with pytest.raises(FormatError, match="within the index's folder"):
        streamer.load(tmp_path)


def test_nor_can_a_variant(origin):
    with pytest.raises(OptionError, match="variant"):
        streamer.load(origin.url, variant="/../../x")


@pytest.mark.parametrize("call", [streamer.load, streamer.inspect, streamer.model_folder])
def test_a_bare_hub_name_is_told_its_scheme(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(streamer.SourceError, match=r"write hf://org/Model-1\.5B for"):
        call("org/Model-1.5B")
    with pytest.raises(streamer.SourceError, match=r"does not exist; check the path$"):
        call("./org/Model-1.5B")
