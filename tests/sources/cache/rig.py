"""Looking into a cache's folder, and at what an origin was asked."""

import hashlib

import torch

from streamer.sources.base import PROBE_BYTES
from streamer.units import MiB
from tests.rigs.origin import Handler
from tests.rigs.tensors import random_tensor


class UniqueTags(Handler):
    """Gives ETags in the form of a digest, as S3 does, so that the version is not weak."""

    def answer(self, path):
        answer = super().answer(path)
        if tag := answer.headers.get("ETag"):
            answer.headers["ETag"] = f'"{hashlib.md5(tag.encode()).hexdigest()}"'
        return answer


def model(seed=0, mib=12):
    """Tensors whose ends fall inside extents."""
    count = mib * MiB // 3 // 4 - 1001
    return {f"t{n}": random_tensor((count + n,), torch.int32, seed * 10 + n) for n in range(3)}


def extents(cache):
    return sorted(cache.glob("v1/*/*/*-*-*"), key=lambda path: int(path.name.split("-")[0]))


def disk_bytes(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def fetched(origin):
    """The bytes served since the last call, less the probes that open a file."""
    answers, origin.answers = origin.answers, []
    served = [a for a in answers if a.status < 300 and (a.start or len(a.body) > PROBE_BYTES)]
    return sum(len(answer.body[: answer.cut]) for answer in served)


def go_down(origin, status=503, **headers):
    origin.meddle = lambda answer: answer.refuse(status, **headers)
