"""The benchmark's own checks can fail, and one failure costs no other figure."""

import time

import pytest

from benchmarks import measure, rows
from benchmarks.report import chart, row_table
from benchmarks.suite import failures
from tests.rigs.tensors import small_model, write


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    monkeypatch.setattr(measure, "touch_free_memory", lambda: None)


def test_wrong_bytes_and_fallbacks_are_not_published(checkpoint, tmp_path):
    other = write(small_model(seed=1), tmp_path / "other.safetensors")
    contenders = [
        rows.ours(checkpoint, "wrong", source=other),
        rows.ours(checkpoint, "fell back", config={"gds": True}),
        rows.ours(checkpoint),
    ]
    row = measure.measure(measure.Row("<row>", contenders), rounds=1)
    assert list(row["results"]) == ["streamer"]
    assert "wrong bytes" in row["left_out"]["wrong"]
    assert "StreamerWarning" in row["left_out"]["fell back"]
    assert "wrong (key), fell back (key)" in failures({"rows": {"key": row}})
    assert "Left out: wrong" in row_table(row) and "&lt;row&gt;" in chart([row])


def test_nothing_starts_after_the_deadline(checkpoint):
    row = measure.measure(measure.Row("row", [rows.ours(checkpoint)]), 1, time.monotonic())
    assert (row["left_out"], row["failed"]) == ({"streamer": "no time was left"}, ["streamer"])
