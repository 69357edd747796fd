"""What people point a loader at by mistake is named, with what to do."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch

import streamer
from streamer.errors import FormatError, NotFoundError, StreamerWarning
from tests.rigs.tensors import assert_identical, write, write_sharded

ONE = {"w": torch.ones(3)}
NOISE = bytes(range(128, 256))


def written(writer):
    writer(buffer := io.BytesIO())
    return buffer.getvalue()


def tar_of(name):
    def writer(buffer):
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            archive.addfile(tarfile.TarInfo(name))

    return written(writer)


# A format whose writer is not installed is given by the bytes that its files start with.
FILES = {
    "m.tar": (tar_of("model.safetensors"), "a tar archive; unpack"),
    "m.nemo": (tar_of("./model_config.yaml"), "NeMo archive.*model_weights.ckpt"),
    "m.tar.gz": (gzip.compress(NOISE), "gzip; unpack"),
    "m.xz": (lzma.compress(NOISE), "xz; unpack"),
    "m.bz2": (bz2.compress(NOISE), "bzip2; unpack"),
    "m.zst": (b"\x28\xb5\x2f\xfd" + NOISE, "zstd; unpack"),
    "m.7z": (b"7z\xbc\xaf\x27\x1c" + NOISE, "7z archive; unpack"),
    "m.h5": (b"\x89HDF\r\n\x1a\n" + NOISE, "HDF5.*export"),
    "m.npy": (written(lambda file: np.save(file, np.ones(3))), "NumPy array.*numpy.load"),
    "m.onnx": (b"\x08\x0a\x12\x07pytorch" + NOISE, "ONNX model.*export"),
    "m.onnx_data": (NOISE, "data of an ONNX model"),
    "m.llamafile": (b"MZqFpD='\n" + NOISE, "llamafile.*safetensors"),
    "m.engine": (b"ftrt" + NOISE, "TensorRT engine"),
    "model.bin": (b"\6\0\0\0\x0c\0WhisperSpec\0" + NOISE, "CTranslate2"),
    "frozen.pb": (b"\n\x2a\n\5input\x12\x0bPlaceholder" + NOISE, "frozen TensorFlow graph"),
    "m.tflite": (b"\x1c\0\0\0TFL3" + NOISE, "TensorFlow Lite"),
    "m.gguf": (b"GGUF\3\0\0\0" + NOISE, "GGUF.*safetensors"),
    "ggml-base.bin": (b"lmgg" + NOISE, "GGML.*safetensors"),
    "openvino_model.bin": (NOISE, "OpenVINO"),
    "m.msgpack": (b"\x81\xa1w\xc7\x14\x01\x93\x91\x02\xa7float32\xc4\x08" + bytes(8), "Flax"),
    "saved_model.pb": (b"\x08\x01\x12" + NOISE, "TensorFlow checkpoint or SavedModel"),
    "m.ckpt.data-00000-of-00001": (NOISE, "TensorFlow checkpoint"),
    "m.pkl": (pickle.dumps({"w": np.ones(3)}), "plain pickle.*torch.save"),
    "t.pkl": (pickle.dumps(ONE), "plain pickle.*torch.save"),
    "lfs.safetensors": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "lfs.safetensors.index.json": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "xet.safetensors": (b"# xet version 0\nfilesize = 9\n", "Xet pointer"),
    "m.pt.dvc": (b"outs:\n- md5: 0a\n  path: m.pt\n", "dvc pull"),
    "annex.pt": (b"/annex/objects/SHA256E-s9--0a.pt\n", "git annex get"),
    "link.pt": (b"../../blobs/" + b"0a" * 32, "link of a Hub cache"),
    "page.pt": (b"<!DOCTYPE html><title>Sign in</title>", "HTML page.*credentials"),
    "xml.pt": (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code>', "XML.*credentials"),
    "json.pt": (b'{"error": "Invalid credentials"}', "server's error.*credentials"),
    "text.pt": (b"Entry not found", "text, not weights"),
    "zeros.pt": (bytes(100_000), "only zeros.*fetch it again"),
    "m.crdownload": (NOISE, "unfinished download"),
}
SIDE_FILES = {
    "config.json": (b'{"model_type": "llama"}', "model's config; name the model's folder"),
    "sample.png": (
        b"\x89PNG\r\n" + NOISE,
        "an image, so in no known format of weights; name the model's folder",
    ),
    "tokenizer.json": (b'{"version": "1.0", "added_tokens": []}', "tokenizer's file; name"),
    "tokenizer.model": (b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02", "SentencePiece tokenizer; name"),
}


def refusal(source, kind, message):
    with pytest.raises(kind, match=message) as raised:
        streamer.load(source)
    assert not any(it in str(raised.value) for it in ("damaged", "check the path", "not exist"))


@pytest.mark.parametrize("name", FILES)
def test_a_file_and_a_folder_of_it(tmp_path, name):
    content, message = FILES[name]
    (tmp_path / name).write_bytes(content)
    refusal(tmp_path / name, FormatError, message)
    refusal(tmp_path, (FormatError, NotFoundError), message)


@pytest.mark.parametrize("name", SIDE_FILES)
def test_a_side_file(tmp_path, name):
    content, message = SIDE_FILES[name]
    (tmp_path / name).write_bytes(content)
    refusal(tmp_path / name, FormatError, message)
    refusal(tmp_path, NotFoundError, f"it has '{name}'; fetch the weights")


@pytest.mark.parametrize(
    "member, message",
    [
        ("w.npy", "NumPy archive"),
        ("model.weights.h5", "Keras model"),
        ("model.safetensors", "zip archive of a model's folder.*; unpack"),
    ],
)
def test_a_zip_that_is_not_torchs(tmp_path, member, message):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr(member, "")
    refusal(tmp_path, NotFoundError, message)
    refusal(tmp_path / "m.zip", FormatError, message)


def test_an_unpacked_torch_file(tmp_path):
    zipfile.ZipFile(io.BytesIO(written(lambda file: torch.save(ONE, file)))).extractall(tmp_path)
    for path in ("archive", "archive/data.pkl", "archive/data/0"):
        refusal(tmp_path / path, (FormatError, NotFoundError), "unpacked torch file; name")


@pytest.mark.parametrize(
    "names, message",
    [
        ("", "is an empty folder"),
        ("training_args.bin optimizer.pt", r"it has 'optimizer\.pt'.*fetch the weights"),
        ("checkpoint-5/a .git/a", "its folders: 'checkpoint-5/'$"),
        ("_CHECKPOINT_METADATA params/manifest.ocdbt", "Orbax"),
        ("blobs/a refs/main snapshots/a/b", "Hub cache.*hf://"),
        ("m.safetensors.part1of2 m.safetensors.part2of2", "split file.*cat"),
    ],
)
def test_a_folder(tmp_path, names, message):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(NOISE)
    refusal(tmp_path, NotFoundError, message)


@pytest.mark.parametrize("suffix", ["incomplete", "part", "crdownload"])
def test_a_download_that_has_its_size_may_not_have_its_bytes(tmp_path, suffix):
    path = write(ONE, tmp_path / f"model.safetensors.{suffix}")
    refusal(tmp_path, NotFoundError, "unfinished download")
    with pytest.warns(StreamerWarning, match="unfinished download"):
        assert_identical(streamer.load(path), ONE)


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_a_hub_snapshot_without_its_blobs(tmp_path, name):
    if "-of-" in name:
        write_sharded(ONE, tmp_path, shards=1)
        (tmp_path / name).unlink()
    for link in (name, "config.json"):
        (tmp_path / link).symlink_to("../../blobs/0a")
    for source in (tmp_path, tmp_path / name):
        refusal(source, NotFoundError, r"broken symbolic link to '\.\./\.\./blobs/0a'.*cp -rL")
