import logging

import streamer


def test_debug_tells_what_was_resolved_and_planned(origin, checkpoint, tensors, caplog):
    url = f"{origin.url}/{checkpoint.name}"
    streamer.load(f"{url}?token=secret")
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "streamer"):
        streamer.load(f"{url}?token=secret")
    assert f"resolved {url!r}: {checkpoint.stat().st_size} bytes, pinned to" in caplog.text
    assert f"indexed {len(tensors)} tensors as safetensors" in caplog.text
    assert "planned" in caplog.text
    assert "readers=32" in caplog.text
    assert "secret" not in caplog.text
