"""A model that is still arriving goes to the GPU through the pinned pool."""

from streamer.loading import pipeline
from streamer.loading.options import parse_options
from streamer.resolve.held import index_held
from streamer.runtime.bridge import run_blocking
from tests.resident.test_arrivals import begin, hold_back, parts  # noqa: F401
from tests.rigs.tensors import assert_identical


def test_each_wave_is_copied_as_it_arrives(client, origin, parts):  # noqa: F811
    hold_back(origin, "a")
    begin(client, origin)
    order, stats = [], []

    def note(name, tensor):
        order.append(name)
        if len(order) == 2:
            origin.gate.set()
        return tensor

    options = parse_options({"device": "cuda", "transform": note, "progress": stats.append})
    got = run_blocking(pipeline.collect(lambda job: index_held(job, client._async, "m"), options))
    assert order[2] == "a.w" and all(tensor.is_cuda for tensor in got.values())
    assert stats[-1].path == "pinned" and stats[-1].bytes == stats[-1].total_bytes
    expected = parts["a"] | parts["b"] | parts["c"]
    assert_identical({name: tensor.cpu() for name, tensor in got.items()}, expected)
