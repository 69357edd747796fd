"""GPUDirect Storage against a stand-in for the cuFile library, with host memory as the card."""

import ctypes
import errno
import fcntl
import os
import threading
import warnings

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import streamer
from streamer.devices import cufile, gds
from streamer.devices.gds import PAGE
from streamer.writers import tensors as live
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, cast, random_tensor, small_model
from tests.writers.readers import awkward_tensors, each_format, read, resolved

bindings = pytest.importorskip("cuda.bindings.cufile")
pytestmark = pytest.mark.filterwarnings("error::streamer.StreamerWarning")

GDS = streamer.Config(gds=True, chunk_bytes=64 << 10)
MODE = bindings.BoolConfigParameter
MODEL = {"pages": random_tensor((1 << 18,), torch.float64), **small_model(), "no": torch.ones(0)}


class Refused(Exception):
    pass


class Library:
    """The bindings' own records and names, over plain reads and writes."""

    Descr, FileHandleType = bindings.Descr, bindings.FileHandleType
    BoolConfigParameter, cuFileError = MODE, Refused

    def __init__(self):
        self.modes = {MODE.PROPERTIES_ALLOW_COMPAT_MODE: True}
        self.users = 0
        self.has_driver = self.has_file_system = True
        self.files = {}
        self.moved = 0
        self.addresses = []
        self.most = 1 << 40
        self.fault = None

    def get_parameter_bool(self, name):
        return self.modes.get(name, False)

    def set_parameter_bool(self, name, value):
        if self.users:
            raise Refused("DRIVER_ALREADY_OPEN")
        self.modes[name] = value

    def driver_open(self):
        if not self.has_driver:
            raise Refused("DRIVER_NOT_INITIALIZED")
        self.users += 1

    def handle_register(self, address):
        kind, _, fd = (ctypes.c_int * 3).from_address(address)
        assert kind == self.FileHandleType.OPAQUE_FD
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        assert flags & os.O_DIRECT
        if not self.has_file_system:
            raise Refused("IO_NOT_SUPPORTED")
        fcntl.fcntl(fd, fcntl.F_SETFL, flags & ~os.O_DIRECT)  # cuFile takes any address.
        self.files[1000 + fd] = fd
        return 1000 + fd

    def handle_deregister(self, handle):
        os.fstat(self.files.pop(handle))

    def read(self, *arguments):
        return self._move(os.preadv, *arguments)

    def write(self, *arguments):
        return self._move(os.pwritev, *arguments)

    def _move(self, call, handle, address, size, offset, start):
        assert size and size % PAGE == offset % PAGE == 0
        if self.fault and len(self.addresses) >= 3:
            return self.fault()
        self.addresses.append(address)
        memory = (ctypes.c_char * min(size, self.most)).from_address(address + start)
        count = call(self.files[handle], [memory], offset)
        self.moved += count
        return count


class Card(LateDevice):
    """Also copies within its own memory, and from many threads."""

    def __init__(self):
        super().__init__(delay=0.0005)
        self._lock = threading.Lock()

    def copy(self, pairs):
        with self._lock:
            return super().copy(pairs)

    def drain(self):
        with self._lock:
            super().drain()


@pytest.fixture
def library(monkeypatch, tmp_path):
    streamer.save({}, tmp_path / "probe", format="pt")  # A first event loop keeps descriptors.
    try:
        os.close(os.open(tmp_path / "probe", os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no O_DIRECT")
    (tmp_path / "probe").unlink()
    stand_in, descriptors = Library(), psutil.Process().num_fds()
    monkeypatch.setattr(cufile, "_bindings", lambda: stand_in)
    yield stand_in
    assert not stand_in.files and psutil.Process().num_fds() <= descriptors


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(live, "is_on_gpu", lambda tensor: True)


@pytest.fixture
def file(tmp_path):
    streamer.save(MODEL, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def load(source, **options):
    seen = []
    options = {"device": Card(), "config": GDS} | options
    return streamer.load(source, progress=seen.append, **options), seen[-1]


def errno_as_a_code():
    raise ValueError("5 is not a valid OpError")  # As the bindings do.


FAULTS = {
    "answered -5011": lambda: -5011,
    "stopped after": lambda: 0,
    "upgrade": lambda: None,
    "not a valid OpError": errno_as_a_code,
}


@given(st.integers(0, 5 * PAGE), st.integers(0, 5 * PAGE))
def test_pages_within_and_around_a_range(offset, nbytes):
    start, stop = gds.pages_within(offset, nbytes)
    assert offset <= start <= stop <= offset + nbytes
    whole = [p for p in range(0, 11 * PAGE, PAGE) if offset <= p <= offset + nbytes - PAGE]
    assert list(range(start, stop, PAGE)) == whole
    start, stop = gds.pages_around(offset, nbytes)
    assert start % PAGE == stop % PAGE == 0
    assert 0 <= offset - start < PAGE and 0 <= stop - offset - nbytes < PAGE


@given(st.integers(1, 9 * PAGE), st.data())
def test_short_transfers_resume_on_a_page(size, data):
    reached = 0

    def move(start, count):
        nonlocal reached
        assert start <= reached and start % PAGE == count % PAGE == 0
        reached = min(size, start + data.draw(st.integers(PAGE, count)))
        return reached - start

    gds.move_all(move, gds.pages_around(0, size)[1], size)
    assert reached == size


def test_a_library_that_hides_its_mode_is_not_trusted():
    assert gds.why_not_direct({})
    assert not gds.why_not_direct({"PROPERTIES_ALLOW_COMPAT_MODE": False})


@each_format
@pytest.mark.parametrize("most", [1 << 40, PAGE + 100])
def test_loading(library, tmp_path, suffix, most):
    library.most = most
    streamer.save(MODEL, tmp_path / f"m{suffix}")
    got, stats = load(tmp_path / f"m{suffix}")
    assert_identical(got, MODEL)
    assert (stats.path, stats.copy_bytes, stats.bytes) == ("gds", 0, stats.total_bytes)
    assert library.moved >= stats.total_bytes


def test_a_second_load_finds_the_driver_open(library, file):
    assert [load(file)[1].path for _ in range(2)] == ["gds", "gds"]


def test_aligned_ranges_land_in_the_tensor_itself(library, file):
    got, _ = load(file, include=["pages"])
    assert got["pages"].data_ptr() in library.addresses


def test_streaming_within_a_small_window(library, file):
    config = streamer.Config(gds=True, staging_bytes=64 << 10)
    assert_identical(dict(streamer.stream(file, device=Card(), config=config)), MODEL)
    assert library.moved > MODEL["pages"].nbytes


def test_it_is_off_unless_asked_for(library, file):
    assert load(file, config=None)[1].path == "pinned" and not library.users


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"has_driver": False}, "DRIVER_NOT_INITIALIZED"),
        ({"has_file_system": False}, "IO_NOT_SUPPORTED"),
        ({"users": 1}, "allow_compat_mode"),
        ({"modes": {MODE.FORCE_COMPAT_MODE: True}}, "force_compat_mode"),
        *(({"fault": fault}, reason) for reason, fault in FAULTS.items()),
    ],
)
def test_falling_back(library, on_gpu, tmp_path, change, reason):
    vars(library).update(change)
    with pytest.warns(streamer.StreamerWarning, match=reason) as saved:
        streamer.save(MODEL, tmp_path / "m.pt", config=GDS)
    assert_identical(read(tmp_path / "m.pt"), MODEL)
    library.addresses.clear()
    with pytest.warns(streamer.StreamerWarning, match=reason) as loaded:
        got, stats = load(tmp_path / "m.pt")
    assert_identical(got, MODEL)
    assert (stats.path, stats.bytes, len(saved), len(loaded)) == ("pinned", stats.total_bytes, 1, 1)


def test_a_driver_that_will_not_open_gets_its_mode_back(library):
    library.has_driver = False
    with pytest.raises(cufile.CuFileError):
        cufile.open_driver()
    assert library.modes[MODE.PROPERTIES_ALLOW_COMPAT_MODE]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"verify": True}, "checksums"),
        ({"dtype": torch.half}, "casts"),
        ({"device": "cpu"}, "host"),
    ],
)
def test_loads_that_need_the_host(library, file, options, reason):
    with pytest.warns(streamer.StreamerWarning, match=reason):
        got, stats = load(file, **options)
    assert stats.path != "gds" and not library.moved
    assert_identical(got, cast(MODEL, torch.half) if "dtype" in options else MODEL)


def test_remote_and_encrypted_files(origin, on_gpu, file, tmp_path):
    with pytest.warns(streamer.StreamerWarning, match="encryption"):
        streamer.save(MODEL, tmp_path / "m.tensors", key=bytes(32), config=GDS)
    for source, key in ((f"{origin.url}/{file.name}", None), (tmp_path / "m.tensors", bytes(32))):
        with pytest.warns(streamer.StreamerWarning, match="not a local file|checksums"):
            got, stats = load(source, key=key)
        assert_identical(got, MODEL)
        assert stats.path == "pinned"


def test_a_file_system_without_o_direct(library, file, monkeypatch):
    real = os.open

    def refusing(path, flags, *rest, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)
    with pytest.warns(streamer.StreamerWarning, match="O_DIRECT"):
        assert_identical(load(file)[0], MODEL)


def test_a_file_that_changes_is_an_error(library, file):
    library.fault = lambda: os.truncate(file, 100) or 0
    with warnings.catch_warnings(action="ignore"), pytest.raises(streamer.IntegrityError):
        load(file)


@each_format
@pytest.mark.parametrize("most", [1 << 40, PAGE + 100])
def test_saving_gives_the_same_file(library, on_gpu, tmp_path, suffix, most):
    library.most = most
    tensors = MODEL | awkward_tensors()
    streamer.save(tensors, tmp_path / f"host{suffix}")
    assert not library.moved
    streamer.save(tensors, path := tmp_path / f"card{suffix}", config=GDS)
    assert path.read_bytes() == (tmp_path / f"host{suffix}").read_bytes()
    assert_identical(read(path), resolved(tensors))
    assert library.moved > 0.9 * path.stat().st_size
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="it may work here")
def test_the_real_bindings_without_a_card(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # cuFile logs to the current folder.
    with pytest.warns(streamer.StreamerWarning, match="opening the driver"):
        got, stats = load(file)
    assert_identical(got, MODEL)
    assert stats.path == "pinned"
