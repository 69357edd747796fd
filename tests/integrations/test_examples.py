"""Each short example runs, and its model knows what it should."""

import runpy
import sys

import pytest

from tests.rigs.processes import ROOT


def run_example(name, source, monkeypatch):
    script = str(ROOT / "examples" / name)
    monkeypatch.setattr(sys, "argv", [script, str(source)])
    return runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("name", ["load_into.py", "from_pretrained.py", "quantise.py"])
def test_example(name, smollm, monkeypatch, capsys):
    run_example(name, smollm, monkeypatch)
    printed = capsys.readouterr().out
    assert "The capital of France is Paris" in printed
    assert ("210 weights are int8" in printed) == (name == "quantise.py")


def test_through_daemon(smollm, daemon, client, monkeypatch, capsys):
    monkeypatch.setenv("STREAMER_URL", daemon.url)
    run_example("through_daemon.py", smollm, monkeypatch)
    assert "The capital of France is Paris" in capsys.readouterr().out
    assert len(client.models()) == 1
