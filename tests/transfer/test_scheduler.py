import threading

import streamer
from streamer.transfer.scheduler import ConcurrencyController
from tests.rigs.tensors import write_sparse


def settle(rate_per_reader):
    growth = ConcurrencyController(readers=32, most=128)
    for _ in range(1000):
        growth.after_read(1 << 24, (1 << 24) / rate_per_reader(growth.readers))
    return growth.readers


def test_readers_multiply_while_each_connection_is_capped():
    assert settle(lambda readers: 85e6) == 128


def test_readers_stop_multiplying_on_a_shared_link():
    assert settle(lambda readers: 1e9 / readers) < 48


def test_a_load_does_open_more_connections_unless_told_how_many(tmp_path, origin):
    def slow(answer):
        connections.add(answer.request.client_address)
        threading.Event().wait(0.05)

    origin.meddle = slow
    url = f"{origin.url}/{write_sparse(tmp_path / 'm.safetensors', [1 << 20]).name}"
    for readers, expected in ((None, range(33, 130)), (40, range(1, 42))):
        connections = set()
        streamer.load(url, config=streamer.Config(chunk_bytes=4096, readers=readers))
        assert len(connections) in expected
