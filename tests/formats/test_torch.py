import argparse
import collections
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch

import streamer
from streamer.errors import FormatError, StreamerWarning
from streamer.units import GiB
from tests.formats.writers import (
    WRITERS,
    Call,
    forged_view,
    legacy,
    patch,
    pickled,
    rezip,
    rezipped,
    with_pickle,
)
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, bits, cast, random_tensor

ONE = torch.ones(1)


@pytest.fixture(params=["zip", "deflated", "legacy"])
def write(request):
    return WRITERS[request.param]


def views():
    base = torch.arange(24.0).reshape(4, 6)
    shared = {"base": base, "tied": base, "t": base.T, "part": base[1:3, ::2], "cell": base[2, 1]}
    return shared | {"wide": base[0].expand(3, 6), "none": base[:0], "other": torch.ones(5)[2:]}


def assert_views_kept(got, dtype=torch.float32):
    expected = views()
    assert_identical(got, cast(expected, dtype))
    del expected["none"]
    for name, tensor in expected.items():
        assert got[name].stride() == tensor.stride()
        shared = got[name].untyped_storage().data_ptr() == got["base"].untyped_storage().data_ptr()
        assert shared == (name != "other")


def test_views_and_sharing_are_kept(write, path, client):
    write(views(), path)
    assert_views_kept(streamer.load(path))
    assert_views_kept(streamer.load(path, mmap=True))
    assert_views_kept(streamer.load(path, device=LateDevice()))
    assert_views_kept(streamer.load(path, dtype="bf16"), torch.bfloat16)
    assert_views_kept(dict(streamer.stream(path)))
    assert_identical(streamer.load(path, include=["part"]), {"part": views()["part"]})
    assert streamer.inspect(path).bytes == (24 + 5) * 4
    client.load(path, name="views", device="cpu")
    assert_views_kept(client.attach("views"))


def test_nesting_flattens_to_dotted_names(write, path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    loop = [ONE]
    loop.append(loop)
    noted = torch.ones(2)
    noted.note = "kept in __dict__"
    extras = [3, 0.5, None, b"x", {1}, 1j, 2**70, torch.Size([1]), torch.device("cpu"), torch.int8]
    root = {
        "model": module.state_dict(keep_vars=True),
        "state": collections.defaultdict(dict, {0: {"m": (ONE, [noted])}, (1, "x"): ONE}),
        "extras": extras,
        "loop": loop,
    }
    expected = {f"model.{name}": tensor for name, tensor in module.state_dict().items()}
    expected |= {"state.0.m.0": ONE, "state.0.m.1.0": noted, "state.1.x": ONE, "loop.0": ONE}
    assert_identical(streamer.load(write(root, path)), expected)
    assert_identical(streamer.load(write(ONE, path)), {"tensor": ONE})
    assert streamer.load(write({}, path)) == {}
    with pytest.raises(FormatError, match=r"two tensors flatten to the name 'a\.b'"):
        streamer.load(write({"a": {"b": ONE}, "a.b": ONE}, path))


def test_conj_and_neg_bits_are_applied(write, path):
    z = torch.randn(50_000, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    z[100] = 0
    tensors = {"z": z, "conj": z.conj(), "both": torch._neg_view(z.conj())[5:]}
    tensors["neg"] = z.clone().conj().imag
    assert tensors["neg"].is_neg()
    # Part by part, since torch's vectorised complex negation loses the sign of a zero.
    expected = {"z": z, "conj": torch.complex(z.real, -z.imag), "neg": -z.imag}
    expected["both"] = torch.complex(-z.real, z.imag)[5:]
    write(tensors, path)
    assert_identical(streamer.load(path), expected)
    assert_identical(streamer.load(path, mmap=True), expected)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_big_endian(method, path):
    dtypes = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]
    tensors = {str(n): random_tensor((70_001,), dtype) for n, dtype in enumerate(dtypes)}
    edit = {"byteorder": b"big"}
    for name, tensor in tensors.items():
        width = tensor.real.itemsize
        edit[f"data/{name}"] = bits(tensor).view(-1, width).flip(1).numpy().tobytes()
    rezipped(tensors, path, method=method, edit=edit | {".format_version": None})
    assert_identical(torch.load(path), tensors)
    assert_identical(streamer.load(path, verify=True), tensors)


@pytest.mark.parametrize(
    "options",
    [
        {"zip64": True},
        {"reverse": True},
        {"reverse": True, "method": zipfile.ZIP_DEFLATED},
        {"extra": b"FB\3\0ZZZ"},
        {"edit": {"byteorder": None, ".format_version": None, ".storage_alignment": None}},
    ],
)
def test_rezipped(options, tensors, path):
    assert_identical(streamer.load(rezipped(tensors, path, **options), verify=True), tensors)


def test_rezipped_through_a_pipe(tensors, path):
    """Its records get data descriptors like torch's, but not torch's padding."""
    script = (
        "import sys, zipfile\nold = zipfile.ZipFile(sys.argv[1])\n"
        "with zipfile.ZipFile(sys.stdout.buffer, 'w') as new:\n"
        "    for name in old.namelist(): new.writestr(name, old.read(name))"
    )
    path.write_bytes(
        subprocess.check_output([sys.executable, "-c", script, pickled(tensors, path)])
    )
    assert_identical(streamer.load(path, verify=True), tensors)


def test_another_storage_alignment(tensors, path):
    config = pytest.importorskip("torch.utils.serialization").config
    with config.patch("save.storage_alignment", 4096):
        assert_identical(streamer.load(pickled(tensors, path), verify=True), tensors)


def test_records_beyond_4_gib(path, origin):
    """A sparse file: torch frames its storages and writes none, and then the small ones go in."""
    tensors = {"a": torch.ones(3), "huge": torch.empty(4 * GiB + 5, dtype=torch.uint8)}
    tensors |= {"z": torch.arange(3.0), "none": torch.empty(0)}
    with torch.serialization.skip_data():
        torch.save(tensors, path)
    with zipfile.ZipFile(path) as archive, path.open("r+b") as file:
        for key, name in (("0", "a"), ("2", "z")):
            file.seek(archive.getinfo(f"weights/data/{key}").header_offset + 26)
            file.seek(sum(memoryview(file.read(4)).cast("H")), os.SEEK_CUR)
            file.write(tensors[name].numpy().tobytes())
    with pytest.warns(StreamerWarning, match="saved without its data"):
        found = streamer.inspect(f"{origin.url}/{path.name}")
        got = streamer.load(path, exclude=["huge"])
    assert found.tensors["huge"].bytes == tensors.pop("huge").nbytes and len(origin.answers) == 2
    assert_identical(got, tensors)


def test_sharded_bins(tensors, tmp_path):
    weight_map = {
        name: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, name in enumerate(tensors)
    }
    for shard, save in zip(sorted(set(weight_map.values())), (pickled, legacy), strict=True):
        save({n: t for n, t in tensors.items() if weight_map[n] == shard}, tmp_path / shard)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_identical(streamer.load(index), tensors)


def test_an_application_object_is_never_imported(write, tensors, path, tmp_path, monkeypatch):
    """Field case 11."""
    (tmp_path / "trainer_app.py").write_text("class Settings: pass\nclass Table(dict): pass")
    monkeypatch.syspath_prepend(tmp_path)
    application = __import__("trainer_app")
    settings = application.Settings()
    settings.mean = torch.ones(2)
    write({"settings": settings, "model": application.Table(tensors)}, path)
    del sys.modules["trainer_app"]
    with pytest.warns(StreamerWarning, match=r"trainer_app\.Settings.*1 tensors.*left out"):
        got = streamer.load(path)
    assert "trainer_app" not in sys.modules
    assert_identical(got, {f"model.{name}": tensor for name, tensor in tensors.items()})


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("write", [pickled, legacy])
def test_nothing_is_called(write, protocol, path, tmp_path):
    victim = tmp_path / "victim"
    victim.mkdir()
    calls = [Call(shutil.rmtree, str(victim)), Call(eval, f"__import__('os').rmdir('{victim}')")]
    root = {"w": ONE, "calls": calls, "args": argparse.Namespace(a=1), "np": ONE.numpy()}
    with pytest.warns(StreamerWarning, match=r"shutil\.rmtree.*eval.*Namespace"):
        assert_identical(streamer.load(write(root, path, pickle_protocol=protocol)), {"w": ONE})
    assert victim.exists()


def test_a_whole_pickled_model_is_refused(write, path):
    with pytest.raises(FormatError, match=r"Linear.*state_dict"):
        streamer.load(write(torch.nn.Linear(2, 2), path))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        lambda: torch.nn.Parameter(torch.ones(2, device="meta")),
    ],
)
def test_a_weight_that_is_not_dense_is_refused_rather_than_dropped(make, path):
    with pytest.raises(FormatError, match="'odd' is not a dense tensor"):
        streamer.load(pickled({"w": ONE, "odd": make()}, path))


def test_a_forged_view_within_bounds_loads(path):
    got = streamer.load(with_pickle(forged_view(1, (2,), (2,)), path))
    assert got["w"].tolist() == [1.0, 3.0]


@pytest.mark.parametrize(
    "view",
    [
        (0, (5,), (1,)),
        (4, (), ()),
        (1, (2,), (3,)),
        (-1, (1,), (1,)),
        (3, (2,), (-1,)),
        (0, (2, 2), (2**63, 2**63)),
        (0, (2**40, 2**40), (0, 0)),
        (0, (1,) * 65, (1,) * 65),
        (0, (2,), ()),
        (0.0, (2,), (1,)),
    ],
)
def test_a_view_cannot_leave_its_storage(view, path):
    with pytest.raises(FormatError, match="in its pickle, a tensor"):
        streamer.load(with_pickle(forged_view(*view), path))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edit": {"data/0": None}}, "needs 4 bytes and has no record"),
        ({"edit": {"data/0": bytes(3)}}, "needs 4 bytes and has a record of 3"),
        ({"edit": {"data.pkl": None}}, "0 data.pkl"),
        ({"edit": {"data.pkl": pickle.dumps([1])[:-1]}}, "ends early"),
        ({"edit": {"byteorder": b"middle"}}, "byte order"),
        ({"method": zipfile.ZIP_BZIP2}, "neither stored nor deflated"),
    ],
)
def test_a_bad_archive(options, cause, path):
    with pytest.raises(FormatError, match=cause):
        streamer.load(rezip(pickled(ONE, path), **options))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_named(path):
    torch.jit.trace(torch.nn.Linear(1, 1), ONE).save(str(path))
    with pytest.raises(FormatError, match="TorchScript"):
        streamer.load(path)


def test_a_damaged_name_is_noticed_without_verify(path):
    path.write_bytes(pickled({"name": ONE}, path).read_bytes().replace(b"name", b"game"))
    with pytest.raises(FormatError, match=r"data\.pkl.*CRC-32"):
        streamer.load(path)


def test_a_tar_archive_is_named(path, tmp_path):
    with tarfile.open(path, "w") as archive:
        archive.add(pickled(ONE, tmp_path / "pickle"), "pickle")
    with pytest.raises(FormatError, match="is a tar archive"):
        streamer.load(path)


@pytest.mark.skipif(torch.__version__ < (2, 7), reason="this torch does not tell the offsets")
def test_a_file_saved_without_its_data_warns_and_may_be_filled_in(path):
    tensors = {"w": torch.arange(5000.0)}
    with torch.serialization.skip_data():
        torch.save(tensors, path)
    with pytest.warns(StreamerWarning, match="saved without its data"):
        assert not streamer.load(path)["w"].any()
    offset = torch.load(path, map_location="meta")["w"].untyped_storage()._checkpoint_offset
    patch(path, offset, tensors["w"].numpy().tobytes())
    with pytest.warns(StreamerWarning) as said:
        assert_identical(streamer.load(path, verify=True), tensors)
    assert "nothing to verify" in str(said[-1].message)


def test_11_keys_that_are_objects_go_by_their_place(tmp_path):
    a, b = torch.ones(2), torch.zeros(3)
    best = {torch.device("cpu"): a, "plain": b, torch.device("meta"): b, (1, b"x"): a}
    torch.save({"w": a, "best": best}, tmp_path / "m.pt")
    with pytest.warns(streamer.StreamerWarning, match=r"go by place: 'best\.\?3'"):
        loaded = streamer.load(tmp_path / "m.pt")
    assert_identical(loaded, {"w": a, "best.?0": a, "best.plain": b, "best.?2": b, "best.?3": a})


def test_a_tie_survives_a_view_of_another_dtype_between(tmp_path):
    whole = torch.arange(8, dtype=torch.uint8)
    tied = whole.view(torch.float8_e4m3fn)
    torch.save({"a": tied, "b": whole.view(torch.float8_e5m2), "c": tied}, tmp_path / "m.pt")
    loaded = streamer.load(tmp_path / "m.pt")
    assert loaded["a"].data_ptr() == loaded["c"].data_ptr()
    assert all(torch.equal(tensor.view(torch.uint8), whole) for tensor in loaded.values())
