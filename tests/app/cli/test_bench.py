import json

from typer.testing import CliRunner

from streamer_app.cli import cli


def test_figures_and_trace(checkpoint, tensors, tmp_path):
    trace = tmp_path / "trace.json"
    flags = ["--json", "--dtype", "float64", "--staging-bytes", "256Ki", "--trace", str(trace)]
    figures = json.loads(CliRunner().invoke(cli, ["bench", str(checkpoint), *flags]).stdout)
    assert figures["bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert min(figures[rate] for rate in ("gbps", "read_gbps", "copy_gbps")) > 0
    assert figures["host_memory"].keys() == {"before", "peak", "after"}
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {span["name"] for span in spans} >= {"read", "copy"}
    assert all(0 < s["ts"] <= s["ts"] + s["dur"] < figures["seconds"] * 1e6 for s in spans)


def test_figures_for_people(checkpoint):
    printed = CliRunner().invoke(cli, ["bench", str(checkpoint)]).stdout
    assert "1.5 MiB in" in printed
    assert all(label in printed for label in ("reading", "waiting for buffers", "at peak"))
