"""`streamer.open`: what its reads give."""

import random

import pytest
import torch
from torch import nn

import streamer
from streamer import Config, IntegrityError, NotFoundError, OptionError, Read, Shard
from tests.formats.writers import SUMMED, WRITERS, flip, key_for, writable
from tests.rigs.late_device import LateDevice
from tests.rigs.processes import wait_until
from tests.rigs.slices import assert_random_reads, assert_same, awkward_tensors, with_views
from tests.rigs.tensors import assert_identical, cast, random_tensor, write, write_sharded

WEIGHT, BIAS = "layers.0.weight", "layers.0.bias"
ROWS, COLUMNS = (slice(8, 16),), (slice(None), slice(4, 20))
SMALL = Config(chunk_bytes=4096, staging_bytes=1 << 20)


@pytest.fixture
def opened(checkpoint):
    with streamer.open(checkpoint) as opened:
        yield opened


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("config", [None, SMALL], ids=["default", "small"])
def test_random_reads_agree_with_torch(kind, config, tmp_path):
    tensors = writable(kind, awkward_tensors())
    if kind in ("zip", "rezipped", "deflated", "legacy"):
        tensors = with_views(tensors)
    path = WRITERS[kind](tensors, tmp_path / "weights.bin")
    for verify in {False, kind in SUMMED}:
        with streamer.open(path, key=key_for(kind), verify=verify, config=config) as opened:
            assert_random_reads(opened, tensors, random.Random(f"{kind} {config} {verify}"))


@pytest.mark.parametrize("route", ["http", "mmap", "via", "late device"])
def test_random_reads_by_each_route(route, tmp_path, request):
    tensors = with_views(awkward_tensors())
    torch.save(tensors, source := tmp_path / "m.pt")
    if route == "http":
        source, options = f"{request.getfixturevalue('origin').url}/m.pt", {"verify": True}
    elif route == "via":
        options = {"via": request.getfixturevalue("client")}
    else:
        options = {"mmap": True} if route == "mmap" else {"device": LateDevice()}
    with streamer.open(source, **options) as opened:
        assert_random_reads(opened, tensors, random.Random(route))


def test_reads_come_in_order_from_several_files(tensors, tmp_path):
    names = sorted(tensors, reverse=True)
    with streamer.open(write_sharded(tensors, tmp_path).parent) as opened:
        assert_same(opened.read(iter(names)), [tensors[name] for name in names])
        assert opened.read([]) == list(opened.stream([])) == []


def test_a_stream_gives_plain_names(opened, tensors):
    got = dict(opened.stream(opened.info.tensors))
    assert_identical(got, tensors)
    assert {type(name) for name in got} == {str}


@pytest.mark.parametrize("slices", [None, ROWS, COLUMNS])
@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"transform": lambda _, t: t}], ids=list)
def test_the_same_read_twice_gives_separate_tensors(checkpoint, tensors, slices, options):
    with streamer.open(checkpoint, **options) as opened:
        reads = [Read(WEIGHT, slices)] * 3
        for got in (opened.read(reads), [tensor for _, tensor in opened.stream(reads)]):
            got[1].zero_()
            assert_same(got[::2], [tensors[WEIGHT][slices or ()]] * 2)


@pytest.mark.parametrize("mmap", [False, True])
def test_overlapping_reads_give_separate_tensors(checkpoint, tensors, mmap):
    with streamer.open(checkpoint, mmap=mmap) as opened:
        whole, rows = opened.read([WEIGHT, Read(WEIGHT, (slice(0, 2),))])
    whole.zero_()
    assert_same([rows], [tensors[WEIGHT][:2]])


def test_a_stream_refuses_slices_that_its_names_would_not_tell_apart(opened):
    with pytest.raises(OptionError, match="could not tell the reads"):
        opened.stream([Read(WEIGHT, (slice(9, 11),)), Read(WEIGHT, (slice(0, 2),))])


def test_ties_share_memory_as_in_load(tmp_path):
    torch.save(dict.fromkeys("ab", torch.ones(4, 4)), tmp_path / "m.pt")
    with streamer.open(tmp_path / "m.pt") as opened:
        a, b = opened.read(["a", "b"])
        assert a.data_ptr() == b.data_ptr()
        assert [tensor.tied_to for tensor in opened.info.tensors.values()] == [None, "a"]


def test_the_nearest_dtype_wins(checkpoint):
    reads = [WEIGHT, Read(WEIGHT, dtype="f64"), Read("mask", dtype="f64")]
    with streamer.open(checkpoint, dtype="bf16") as opened:
        assert [t.dtype for t in opened.read(reads)] == [torch.bfloat16, torch.float64, torch.uint8]
        assert [t.dtype for t in opened.read(reads[:2], dtype="f16")] == [torch.half, torch.double]


def test_info_is_what_inspect_gives(checkpoint):
    with streamer.open(checkpoint, exclude=["*.bias"]) as opened:
        assert opened.info == streamer.inspect(checkpoint, exclude=["*.bias"])
        with pytest.raises(OptionError, match=r"no tensor 'layers\.0\.bias'"):
            opened.read([BIAS])


def test_slices_count_within_a_shard(checkpoint, tensors):
    with streamer.open(checkpoint, shard=Shard(1, 2, {"*.weight": 1})) as opened:
        piece = tensors[WEIGHT][:, 128:]
        assert opened.info.tensors[WEIGHT].shape == piece.shape
        assert_same(opened.read([WEIGHT, Read(WEIGHT, COLUMNS)]), [piece, piece[COLUMNS]])


def test_files_chooses_by_the_first_pattern_that_matches(tmp_path):
    for name in ("a1", "a2", "b", "sub/model"):
        write({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    for files, names in [(["x/*", "a*", "b*"], ["a1", "a2"]), (["sub/"], ["sub/model"])]:
        with streamer.open(tmp_path, files=files) as opened:
            assert list(opened.info.tensors) == names
    with pytest.raises(NotFoundError, match=r"no file like 'c\*'"):
        streamer.open(tmp_path, files=["c*"])


def test_into_fills_only_its_own_elements(opened, tensors):
    fused = torch.zeros(24, 256)
    parts = [fused[:8], fused[16:].T[:16].T]
    got = opened.read([Read(WEIGHT, ROWS, parts[0]), Read(WEIGHT, (*ROWS, slice(16)), parts[1])])
    assert got[0] is parts[0] and got[1] is parts[1]
    expected = torch.zeros(24, 256)
    expected[:8], expected[16:, :16] = tensors[WEIGHT][8:16], tensors[WEIGHT][8:16, :16]
    assert_same([fused], [expected])


@pytest.mark.parametrize("transposed", [False, True])
def test_into_a_parameter_is_noticed_by_autograd(opened, tensors, transposed):
    weight = nn.Parameter(torch.ones(256, 256).T if transposed else torch.ones(256, 256))
    loss, address = weight.square().sum(), weight.data_ptr()
    assert opened.read([Read(WEIGHT, into=weight)])[0] is weight
    assert weight.data_ptr() == address and weight.requires_grad and weight.is_leaf
    assert_same([weight], [tensors[WEIGHT]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_into_an_inference_tensor(opened, tensors):
    with torch.inference_mode():
        reads = [Read(WEIGHT, into=it) for it in (torch.ones(256, 256), torch.ones(256, 256).T)]
        assert_same(opened.read(reads), [tensors[WEIGHT]] * 2)


BAD_READS = {
    "no tensor 'absent'": lambda: "absent",
    "no tensor 3": lambda: 3,
    r"cannot fill float32 \[256, 8\]": lambda: Read(WEIGHT, ROWS, torch.ones(256, 8)),
    "cannot fill int32": lambda: Read(WEIGHT, ROWS, torch.ones(8, 256, dtype=torch.int32)),
    "on meta": lambda: Read(WEIGHT, ROWS, torch.ones(8, 256, device="meta")),
    "expanded": lambda: Read(WEIGHT, ROWS, torch.ones(256).expand(8, 256)),
    "into must be a tensor": lambda: Read(WEIGHT, into=[]),
    "of its own": lambda: Read(WEIGHT, into=torch.ones(1), dtype="f16"),
    "dtype must be": lambda: Read(WEIGHT, dtype=torch.int8),
    "device must be": lambda: Read(WEIGHT, device="tpu"),
    "positive steps": lambda: Read(WEIGHT, (slice(None, None, -1),)),
    "does not slice": lambda: Read(WEIGHT, (slice(None, None, 0),)),
    "at most one slice": lambda: Read(BIAS, COLUMNS),
    "give a tuple": lambda: Read(WEIGHT, slice(8)),
    r"which \(3,\)": lambda: Read(WEIGHT, (3,)),
}


@pytest.mark.parametrize("message", BAD_READS)
def test_a_bad_read_writes_nothing_and_leaves_it_usable(opened, tensors, message):
    into = torch.zeros(256, 256)
    with pytest.raises(OptionError, match=message):
        opened.read([Read(WEIGHT, into=into), BAD_READS[message]()])
    assert not into.any()
    assert_same(opened.read([BIAS]), [tensors[BIAS]])


@pytest.mark.parametrize("reads", [WEIGHT, Read(WEIGHT)], ids=["name", "Read"])
def test_one_read_needs_a_list_too(opened, reads):
    with pytest.raises(OptionError, match="even for one"):
        opened.stream(reads)


def test_into_attached_memory_is_refused(opened, checkpoint, tensors, client):
    client.load(checkpoint, name="m", device="cpu")
    attached = client.attach("m")
    with pytest.raises(OptionError, match="attached memory"):
        opened.read([Read("layers.1.weight", into=attached[WEIGHT])])
    assert_identical(attached, tensors)


def test_a_transform_gets_each_slice(checkpoint, tensors):
    with streamer.open(checkpoint, transform=lambda _, tensor: tensor.neg_()) as opened:
        got = opened.read([Read(WEIGHT, ROWS), WEIGHT, Read(WEIGHT, COLUMNS)])
        assert_same(got, [-tensors[WEIGHT][it] for it in (ROWS, (), COLUMNS)])
        with pytest.raises(OptionError, match="into cannot go with transform"):
            opened.read([Read(WEIGHT, into=torch.ones(256, 256))])


@pytest.mark.parametrize("kind", ["summed", "tensorizer", "zip"])
@pytest.mark.parametrize(
    "reads",
    [[()], [ROWS], [COLUMNS], [(), ()], [(slice(0, 12),), ROWS, COLUMNS]],
    ids=["whole", "rows", "columns", "twice", "overlapping"],
)
def test_verify_finds_damage(kind, reads, tensors, tmp_path):
    path = WRITERS[kind](tensors, tmp_path / "weights.bin")
    flip(path, path.read_bytes().index(tensors[WEIGHT][10, 5:].numpy().tobytes()))
    with streamer.open(path, verify=True) as opened:
        assert_same(opened.read(["layers.3.gate"]), [tensors["layers.3.gate"]])
        with pytest.raises(IntegrityError, match="fails its"):
            opened.read([Read(WEIGHT, slices) for slices in reads])
        with pytest.raises(OptionError, match="open it again"):
            opened.read([BIAS])


@pytest.mark.parametrize("damaged", [0, 1])
def test_verify_covers_each_reading_of_overlapping_slices(tmp_path, origin, damaged):
    """The origin damages one answer, of those that hold a byte which two reads want."""
    weight = random_tensor((1024, 1024), torch.int32)
    streamer.save({"w": weight}, path := tmp_path / "m.safetensors")
    position, seen = path.read_bytes().index(weight[600].numpy().tobytes()), []

    def meddle(answer):
        if 0 <= (at := position - answer.start) < len(answer.body):
            if len(seen) == damaged:
                answer.body = (
                    answer.body[:at] + bytes([answer.body[at] ^ 1]) + answer.body[at + 1 :]
                )
            seen.append(answer)

    origin.meddle = meddle
    reads = [
        Read("w", (slice(700),)),
        Read("w", (slice(500, None),), torch.zeros_like(weight[500:])),
    ]
    with streamer.open(f"{origin.url}/m.safetensors", verify=True) as opened:
        if damaged == 0:
            with pytest.raises(IntegrityError):
                opened.read(reads)
        else:
            assert_same(opened.read(reads), [weight[:700], weight[500:]])
    assert len(seen) == 1


@pytest.mark.parametrize("columns", [slice(None), slice(8, 16)], ids=["rows", "boxes"])
def test_many_small_slices_take_few_requests(tmp_path, origin, columns):
    weight = random_tensor((4000, 256), torch.float32)
    write({"w": weight}, tmp_path / "m.safetensors")
    slices = [(slice(row, row + 2), columns) for row in range(0, 4000, 4)]
    with streamer.open(f"{origin.url}/m.safetensors") as opened:
        got = opened.read([Read("w", each) for each in slices])
    assert_same(got, [weight[each] for each in slices])
    assert len(origin.answers) <= 12


def test_a_few_rows_fetch_little(tmp_path, origin):
    write({"w": torch.ones(4000, 1024)}, tmp_path / "m.safetensors")
    with streamer.open(f"{origin.url}/m.safetensors") as opened:
        before = origin.served
        opened.read([Read("w", (slice(2000, 2008),))])
    assert origin.served - before == 8 * 4096


def test_a_daemon_serves_it_and_is_let_go_on_close(checkpoint, tensors, client):
    with streamer.open(checkpoint, via=client, dtype="bf16") as opened:
        checkpoint.unlink()
        assert_identical(dict(opened.stream(tensors)), cast(tensors, torch.bfloat16))
        opened.read([WEIGHT])[0].zero_()
        assert_same(opened.read([WEIGHT]), [tensors[WEIGHT].bfloat16()])
    [model] = client.models()
    wait_until(lambda: not client.status(model.id).clients, 10)
    client.unload(model.id)
    assert client.models() == [] and opened.info.format == "resident"


def test_progress_counts_from_the_opening(checkpoint, tensors):
    seen = []
    with streamer.open(checkpoint, progress=seen.append) as opened:
        for count in (1, 2):
            opened.read([WEIGHT])
            assert seen[-1].done and seen[-1].bytes == count * tensors[WEIGHT].nbytes


def test_move_on_the_host(opened):
    tensor = torch.arange(4.0)
    assert opened.move(tensor) is opened.move(tensor, "cpu") is tensor
    assert_same([opened.move(tensor, "cpu", torch.half)], [tensor.half()])
