"""A package that is missing or too old is named."""

import sys

import pytest

import streamer
from streamer.errors import OptionError


@pytest.mark.parametrize(
    ("package", "file", "text"),
    [
        ("transformers", "config.json", "{}"),
        ("diffusers", "model_index.json", "{}"),
        ("diffusers", "config.json", '{"_class_name": "UNet2DModel"}'),
        ("accelerate", "model_index.json", "{}"),
        ("peft", "adapter_config.json", "{}"),
    ],
)
def test_a_missing_package(tmp_path, monkeypatch, package, file, text):
    (tmp_path / file).write_text(text)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(OptionError, match=f"needs {package} for this model; install .* extra"):
        streamer.from_pretrained(tmp_path)


def test_an_old_transformers_is_refused_without_being_imported(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "transformers.py").write_text("raise ImportError")
    (about := tmp_path / "transformers-4.57.6.dist-info").mkdir()
    (about / "METADATA").write_text("Name: transformers\nVersion: 4.57.6\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    with pytest.raises(OptionError, match=r"needs transformers 5\.16 or later, not 4\.57\.6"):
        streamer.from_pretrained(tmp_path)
