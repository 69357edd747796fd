"""Who meets whom on each row. We get our defaults; peers also get their best known settings."""

from dataclasses import replace
from pathlib import Path

import torch

from .checkpoints import as_tensorizer, as_torch, dense, dense_model, many, sparse
from .measure import Contender, Row, installed
from .rig import Rig

RUNAI = "Run:ai"
RUNAI_BUFFERED = "Run:ai, buffered reads"
RESERVED = "POST /load, with --reserve"
_RESERVE_BYTES = 2400 << 20
PINNED_COPY = "pinned copy"
ATTACH_FROM_HOST = "attach from host memory"
GPU = "cuda:0"


def ours(file: Path, label: str = "streamer", source=None, loader="ours", **options) -> Contender:
    return Contender(label, "ours", loader, source or file, file, options)


def peer(file: Path, label: str, loader: str, source=None, **options) -> Contender:
    return Contender(label, "peer", loader, source or file, file, options, needed=False)


def floor(file: Path, label: str, loader: str, **options) -> Contender:
    return Contender(label, "floor", loader, file, file, options)


def tensorizer_peer(file: Path) -> Contender:
    """Not on Many, whose names its writer cannot fit in its index."""
    return peer(tensorizer_file(file), "tensorizer", "tensorizer")


def tensorizer_file(file: Path) -> Path:
    return as_tensorizer(file) if installed("tensorizer") else file


def local_peers(file: Path) -> list[Contender]:
    return [
        peer(file, RUNAI, "runai"),
        peer(file, RUNAI_BUFFERED, "runai", fs_strategy="sync_buffered"),
        peer(file, "safetensors", "safetensors", clone=True),
        peer(file, "safetensors, pread", "safetensors", backend="pread"),
        peer(file, "fastsafetensors", "fastsafetensors"),
        peer(as_torch(file), "torch.load", "torch_load"),
    ]


def warm(rig: Rig) -> Row:
    file = dense(rig.data)
    contenders = [
        ours(file),
        ours(as_torch(file), "streamer, .pt"),
        ours(tensorizer_file(file), "streamer, .tensors"),
        floor(file, "preadv floor", "preadv_floor"),
        tensorizer_peer(file),
    ]
    return Row("Dense, page cache warm", contenders + local_peers(file))


def cold(rig: Rig) -> Row:
    file = dense(rig.data)
    return Row("Dense, cold", [ours(file), tensorizer_peer(file), *local_peers(file)], warm=False)


def cast(rig: Rig) -> Row:
    file = dense(rig.data)
    contenders = [
        ours(file, dtype="float16"),
        peer(file, "safetensors", "safetensors", use="cast"),
        peer(file, RUNAI_BUFFERED, "runai", fs_strategy="sync_buffered", use="cast"),
        peer(file, "fastsafetensors", "fastsafetensors", use="cast"),
        peer(tensorizer_file(file), "tensorizer", "tensorizer", use="cast"),
    ]
    return Row("Dense cast to float16, page cache warm", contenders, dtype=torch.float16)


def _pretrained(rig: Rig, **ways: dict) -> list[Contender]:
    file = dense_model(rig.data)
    contenders = [peer(file, "transformers", "pretrained", file.parent, by="transformers")]
    return contenders + [ours(file, k, file.parent, "pretrained", **it) for k, it in ways.items()]


def pretrained(rig: Rig) -> Row:
    ways = {"streamer": {}, "mmap=True": {"mmap": True}, "via=": {"url": rig.daemon()}}
    return Row("from_pretrained to the first token, page cache warm", _pretrained(rig, **ways))


def pretrained_cold(rig: Rig) -> Row:
    return Row("from_pretrained to the first token, cold", _pretrained(rig, streamer={}), False)


def cache(rig: Rig) -> Row:
    file = dense(rig.data)
    fast, slow = f"{rig.nginx.url}/models/{file.name}", f"{rig.shaped}/{file.name}"
    caching = {"loader": "cached", "folder": str(rig.data)}
    contenders = [
        ours(file, "no cache", fast),
        ours(file, "filling the cache", fast, **caching),
        ours(file, "from the cache", fast, **caching, full=True),
        ours(file, "1 GB/s, no cache", slow, config={"readers": 12}),
        ours(file, "1 GB/s, filling the cache", slow, **caching, readers=12),
    ]
    return Row("Dense through the disk cache", contenders)


def _remote(rig: Rig, url: str) -> list[Contender]:
    file = dense(rig.data)
    other, s3 = tensorizer_file(file), f"s3://models/{file.name}"
    return [
        ours(file, source=f"{url}/models/{file.name}"),
        ours(file, "streamer, as S3", s3, endpoint=url),
        peer(file, "Run:ai, as S3", "runai", s3, endpoint=url),
        peer(file, "Run:ai, as S3, 2 clients", "runai", s3, endpoint=url, obj_concurrency=2),
        peer(other, "tensorizer", "tensorizer", f"{url}/models/{other.name}"),
    ]


def http(rig: Rig) -> Row:
    file = dense(rig.data)
    shaped = [
        ours(file, "streamer, shaped origin", f"{rig.shaped}/{file.name}"),
        ours(file, "streamer, shaped, 1% stalling", f"{rig.shaped}/stalling/{file.name}"),
    ]
    return Row("Dense over loopback HTTP", _remote(rig, rig.nginx.url) + shaped)


def https(rig: Rig) -> Row:
    return Row("Dense over loopback HTTPS", _remote(rig, rig.nginx.tls_url))


def many_tensors(rig: Rig) -> Row:
    file = many(rig.data)
    contenders = [ours(file), ours(many(rig.data, 4608), "streamer, a tenth as many")]
    return Row("Many, page cache warm", contenders + local_peers(file))


def daemon(rig: Rig) -> Row:
    file, loading, holding = dense(rig.data), rig.daemon(), rig.daemon()
    contenders = [
        ours(file, "POST /load", loader="daemon_load", url=loading),
        floor(file, "shared-memory floor", "preadv_floor", shared=True),
        ours(file, "attach", loader="attach", url=holding),
        ours(file, "attach, touching every page", loader="attach", url=holding, touch=True),
        peer(file, RUNAI_BUFFERED, "runai", fs_strategy="sync_buffered"),
    ]
    return Row("Dense through the daemon", contenders)


def reserve(rig: Rig) -> Row:
    file, url = dense(rig.data), rig.daemon("--reserve", str(_RESERVE_BYTES))
    contenders = [
        ours(file, RESERVED, loader="daemon_load", url=url, reserve=_RESERVE_BYTES),
        peer(file, RUNAI_BUFFERED, "runai", fs_strategy="sync_buffered"),
    ]
    return Row("Dense through a daemon with a reserve", contenders)


def mapped(rig: Rig) -> Row:
    file = dense(rig.data)
    return Row("Dense, mapped", [ours(file, mmap=True), peer(file, "safetensors", "safetensors")])


def mapped_many(rig: Rig) -> Row:
    file = many(rig.data)
    return Row("Many, mapped", [ours(file, mmap=True), peer(file, "safetensors", "safetensors")])


def staging(rig: Rig) -> Row:
    contenders = [
        Contender("idle source and device", "ours", "idle_pipeline", "", None, {"gigabytes": 50}),
        Contender("Dense, idle device", "ours", "drain", dense(rig.data), None),
        Contender("ten times Dense, idle device", "ours", "drain", sparse(rig.data, 10), None),
    ]
    return Row("The staged pipeline, without a GPU", contenders)


def gpu_peers(file: Path, warm=True, with_tensorizer=True, **task) -> list[Contender]:
    """Every peer, at each setting that could be its best. Makes no file."""
    options = {"device": GPU, **task}

    def setting(label: str, loader: str, likely: bool, path: Path = file, **settings) -> Contender:
        return replace(peer(path, label, loader, **options, **settings), long_shot=not likely)

    # InstantTensor, fastsafetensors and Run:ai bypass the page cache unless they are told not to.
    fast, big = "fastsafetensors", {"bbuf_size_kb": 256 << 10}
    peers = [
        setting("InstantTensor, mmap", "instanttensor", warm, backend="MMAP"),
        setting("InstantTensor, buffered", "instanttensor", warm, backend="BUFFERED"),
        setting("InstantTensor", "instanttensor", not warm),
        setting(f"{fast}, buffered", fast, warm, buffered=True),
        setting(f"{fast}, buffered, 256 MiB", fast, False, buffered=True, **big),
        setting(fast, fast, not warm),
        setting(RUNAI_BUFFERED, "runai", warm, fs_strategy="sync_buffered"),
        setting(RUNAI, "runai", not warm),
        setting("safetensors, pread", "safetensors", True, backend="pread"),
        setting("safetensors", "safetensors", warm),
    ]
    if not warm:
        peers += [
            setting(f"{fast}, 256 MiB", fast, False, **big),
            setting(f"{fast}, GDS", fast, False, nogds=False),
        ]
    if with_tensorizer:
        copy = file.with_suffix(".tensors")
        peers += [
            setting("tensorizer", "tensorizer", True, copy),
            setting("tensorizer, 16 readers", "tensorizer", False, copy, readers=16),
        ]
    return peers


def ours_with_gds(file: Path) -> Contender:
    contender = ours(file, "streamer, gds=True", device=GPU, config={"gds": True})
    return replace(contender, needed=False, long_shot=True)


def gpu(rig: Rig) -> Row:
    file = dense(rig.data)
    tensorizer_file(file)
    contenders = [
        floor(file, PINNED_COPY, "pinned_copy", device=GPU),
        ours(file, device=GPU),
        ours_with_gds(file),
        ours(file, ATTACH_FROM_HOST, loader="attach", url=rig.daemon(), device=GPU),
    ]
    return Row("Dense to a GPU, page cache warm", contenders + gpu_peers(file))


ROWS = {
    "warm": warm,
    "cold": cold,
    "cast": cast,
    "pretrained": pretrained,
    "pretrained-cold": pretrained_cold,
    "http": http,
    "https": https,
    "many": many_tensors,
    "daemon": daemon,
    "reserve": reserve,
    "cache": cache,
    "mmap": mapped,
    "mmap-many": mapped_many,
    "staging": staging,
    "gpu": gpu,
}
