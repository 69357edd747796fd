"""What `gs://` and `az://` add to the contract."""

import sys
import traceback

import pytest

import streamer
from streamer import Config
from streamer.errors import DeniedError, OptionError, SourceError
from tests.rigs.tensors import assert_identical, write


@pytest.fixture
def blob(azurite, checkpoint):
    azurite.put("/cloud.safetensors", checkpoint.read_bytes())
    return "az://models/cloud.safetensors"


def test_a_connection_string_is_enough(azurite, blob, tensors, monkeypatch):
    for name in azurite.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING",
        f"AccountName={azurite.account};AccountKey={azurite.key};BlobEndpoint={azurite.url};",
    )
    assert_identical(streamer.load(blob), tensors)


def test_a_refused_signature_is_never_shown(azurite, blob, tensors, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", azurite.signature())
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    assert_identical(streamer.load(blob), tensors)
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", azurite.signature().replace("sig=", "sig=SECRET"))
    with pytest.raises(DeniedError, match="403") as raised:
        streamer.load(blob)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_a_bearer_token_reaches_gcs(buckets, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", buckets.url)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "token")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    write(tensors, tmp_path / "bucket" / "weights.safetensors")
    assert_identical(streamer.load("gs://bucket"), tensors)
    assert {a.request.headers["Authorization"] for a in buckets.answers} == {"Bearer token"}


def test_an_untrusted_certificate_is_named(nginx, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", nginx.tls_url)
    with pytest.raises(SourceError, match="certificate"):
        streamer.load("gs://bucket/model.safetensors", config=Config(retries=0))


def test_a_key_that_obstore_cannot_read_is_refused(buckets):
    with pytest.raises(OptionError, match="empty"):
        streamer.load("gs://bucket/a//model.safetensors")


def test_the_missing_extra_is_named(buckets, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(SourceError, match=r"tensor-streamer\[gcs\]"):
        streamer.load("gs://bucket/model.safetensors")
