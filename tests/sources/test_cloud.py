"""What `gs://` and `az://` add to the contract."""

import gzip
import json
import ssl
import sys
import traceback

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import streamer
from streamer import Config
from streamer.errors import DeadlineError, DeniedError, FormatError, OptionError, SourceError
from streamer.sources.obstore import azure
from streamer.urls import redact
from tests.conftest import require_program
from tests.rigs import processes
from tests.rigs.origin import Answer, start_origin
from tests.rigs.tensors import assert_identical, small_model, write
from tests.sources.stores import BucketHandler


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


class TokenHandler(BucketHandler):
    """Google's token exchange and impersonation, and Azure's managed identity, beside buckets."""

    def do_POST(self):
        self.payload = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.do_GET()

    def answer(self, path):
        if path == "/sts" and "subject_token=from-kubernetes" in self.payload:
            grant = {"access_token": "federated", "expires_in": self.server.token_life}
        elif path.endswith(":generateAccessToken") and self.headers["Authorization"]:
            grant = {"accessToken": "impersonated", "expireTime": "2099-01-01T00:00:00Z"}
        elif path == "/oauth":
            grant = {"access_token": "own", "expires_in": 3600}
        elif path == "/identity":
            grant = {"access_token": "managed", "expires_on": "4000000000", "token_type": "Bearer"}
        else:
            answer = super().answer(path)
            self.server.bearers.add(self.headers["Authorization"])
            return answer
        return Answer(path, self, 0, 200, {}, json.dumps(grant).encode())


@pytest.fixture
def cloud(tmp_path, tensors, monkeypatch):
    """Every address that a credential library may try leads to this server."""
    write(tensors, tmp_path / "bucket" / "model.safetensors")
    with start_origin(tmp_path, TokenHandler) as server:
        server.bearers, server.token_life = set(), 3600
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, server.url.removeprefix("http://"))
        for name in ("GOOGLE_BASE_URL", "https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
        monkeypatch.setenv("IDENTITY_ENDPOINT", f"{server.url}/identity")
        monkeypatch.setenv("IDENTITY_HEADER", "header")
        monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
        yield server


@pytest.fixture(scope="module")
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


@pytest.fixture
def iam(tmp_path, monkeypatch):
    """google-auth impersonates only over TLS."""
    require_program("openssl")
    processes.make_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with start_origin(tmp_path, TokenHandler, tls) as server:
        yield server


@pytest.fixture
def sign_in(cloud, iam, private_key, tmp_path, monkeypatch):
    """Writes one kind of Google's credential files, and names it in a variable."""
    (tmp_path / "subject").write_text("from-kubernetes")
    impersonation = {
        "service_account_impersonation_url": (
            f"{iam.url}/v1/projects/-/serviceAccounts/reader@p.test:generateAccessToken"
        )
    }
    key = {
        "type": "service_account",
        "client_email": "me@p.test",
        "private_key_id": "1",
        "private_key": private_key,
        "token_uri": f"{cloud.url}/oauth",
    }
    external = {
        "type": "external_account",
        "audience": "//iam.test/projects/1/locations/global/workloadIdentityPools/p/providers/k",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{cloud.url}/sts",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    impersonated = {"type": "impersonated_service_account", "source_credentials": key}
    kinds = {
        "key": key,
        "external": external,
        "external, impersonating": external | impersonation,
        "impersonated": impersonated | impersonation,
    }

    def sign_in(kind, variable="GOOGLE_APPLICATION_CREDENTIALS"):
        (tmp_path / "credentials").write_text(json.dumps(kinds[kind]))
        monkeypatch.setenv(variable, str(tmp_path / "credentials"))

    return sign_in


@pytest.mark.parametrize(
    ("kind", "token"),
    [
        ("external", "federated"),
        ("external, impersonating", "impersonated"),
        ("impersonated", "impersonated"),
    ],
)
def test_google_auth_finds_the_credentials(cloud, sign_in, tensors, kind, token):
    sign_in(kind)
    assert_identical(streamer.load("gs://bucket"), tensors)
    assert cloud.bearers == {f"Bearer {token}"}
    asked = [answer.path for answer in cloud.answers if not answer.path.startswith("/bucket")]
    assert len(asked) == len(set(asked))


def test_a_token_is_replaced_before_it_ends(cloud, sign_in, tensors):
    sign_in("external")
    cloud.token_life = 30
    assert_identical(streamer.load("gs://bucket"), tensors)
    assert [answer.path for answer in cloud.answers].count("/sts") > 1


def test_a_refused_token_is_asked_for_once(cloud, sign_in):
    sign_in("external")
    cloud.meddle = lambda answer: answer.refuse(400, b'{"error": "invalid_grant"}')
    with pytest.raises(DeniedError, match=r"invalid_grant.*GOOGLE_APPLICATION_CREDENTIALS"):
        streamer.load("gs://bucket")
    assert len(cloud.answers) == 1


def test_the_deadline_ends_a_wait_for_a_token(cloud, sign_in):
    sign_in("external")
    cloud.meddle = lambda answer: setattr(answer, "delay", 60)
    with pytest.raises(DeadlineError):
        streamer.load("gs://bucket", config=Config(deadline=0.3))


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize(
    ("variable", "unrelated"),
    [
        ("GOOGLE_APPLICATION_CREDENTIALS", "UNRELATED"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "SERVICE_ACCOUNT"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"),
        ("GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT"),
        ("GOOGLE_SERVICE_ACCOUNT", "SERVICE_ACCOUNT"),
        ("SERVICE_ACCOUNT", "UNRELATED"),
    ],
)
def test_a_key_signs_its_own_tokens_whatever_else_is_set(
    cloud, sign_in, tensors, monkeypatch, variable, unrelated, installed
):
    sign_in("key", variable)
    monkeypatch.setenv(unrelated, "builder@p.test")
    if not installed:
        monkeypatch.setitem(sys.modules, "google.auth", None)
    assert_identical(streamer.load("gs://bucket/model.safetensors"), tensors)
    assert all(bearer.startswith("Bearer ey") for bearer in cloud.bearers)


@pytest.mark.parametrize(
    ("variable", "sent"), [("GOOGLE_SKIP_SIGNATURE", None), ("GOOGLE_BEARER_TOKEN", "Bearer true")]
)
def test_credentials_that_are_not_needed_are_not_read(
    cloud, sign_in, tensors, monkeypatch, variable, sent
):
    sign_in("external")
    monkeypatch.setenv("SERVICE_ACCOUNT", "default")
    monkeypatch.setenv(variable, "true")
    assert_identical(streamer.load("gs://bucket"), tensors)
    assert cloud.bearers == {sent}


def test_credentials_that_need_google_auth_name_the_extra(sign_in, monkeypatch):
    sign_in("external")
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(SourceError, match=r"external_account.*tensor-streamer\[gcs\]"):
        streamer.load("gs://bucket")


def test_googles_proxy_variable_is_followed(buckets, tensors, tmp_path, monkeypatch):
    write(tensors, tmp_path / "bucket" / "model.safetensors")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://127.0.0.1:1")
    monkeypatch.setenv("GOOGLE_PROXY_URL", buckets.url)
    assert_identical(streamer.load("gs://bucket", config=Config(retries=0)), tensors)


def serve_compressed(server, name, stored, manner):
    """GCS decompresses for a client that does not accept gzip, unless told not to transform."""

    def meddle(answer):
        if not answer.path.endswith(name):
            return
        if "gzip" in answer.request.headers.get("Accept-Encoding", "") or manner == "no-transform":
            answer.headers["Content-Encoding"] = "gzip"
            return
        answer.status, answer.body = 200, gzip.decompress(stored)
        answer.headers.pop("Content-Range", None)
        if manner == "no length":
            answer.headers |= {"Content-Length": None, "Connection": "close"}

    (server.root / "bucket" / name).write_bytes(stored)
    server.meddle = meddle


@pytest.mark.parametrize("manner", ["no length", "no ranges", "no-transform"])
def test_a_compressed_config_is_read(buckets, tensors, tmp_path, manner):
    write(small_model(1), tmp_path / "bucket" / "model.safetensors")
    write(tensors, tmp_path / "bucket" / "new.safetensors")
    config = b'{"transformers_weights": "new.safetensors"}'
    serve_compressed(buckets, "config.json", gzip.compress(config), manner)
    assert_identical(streamer.load("gs://bucket"), tensors)
    folder = streamer.model_folder("gs://bucket", root=tmp_path / "folders")
    assert (folder / "config.json").read_bytes() == config


def test_compressed_weights_load_up_to_a_limit(buckets, checkpoint, tensors, tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    stored = gzip.compress(checkpoint.read_bytes(), 1)
    serve_compressed(buckets, "m.safetensors", stored, "no length")
    assert_identical(streamer.load("gs://bucket/m.safetensors"), tensors)
    serve_compressed(buckets, "m.safetensors", stored[:-9], "no-transform")
    with pytest.raises(FormatError, match="damaged gzip"):
        streamer.load("gs://bucket/m.safetensors")
    monkeypatch.setattr("streamer.sources.obstore.compressed._LARGEST", 10_000)
    serve_compressed(buckets, "m.safetensors", gzip.compress(bytes(10_001)), "no length")
    with pytest.raises(FormatError, match="upload it uncompressed"):
        streamer.load("gs://bucket/m.safetensors")


def test_a_connection_string_may_be_an_endpoint_and_a_signature(
    azurite, blob, cloud, tensors, monkeypatch
):
    for name in azurite.environment:
        monkeypatch.delenv(name)
    text = f"BlobEndpoint={azurite.url}/;SharedAccessSignature={azurite.signature()}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert_identical(streamer.load(blob), tensors)


def test_the_azure_clis_variables_come_last(azurite, blob, cloud, tensors, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "another")
    monkeypatch.setenv("AZURE_STORAGE_KEY", "d3Jvbmc=")
    assert_identical(streamer.load(blob), tensors)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", azurite.account)
    monkeypatch.setenv("AZURE_STORAGE_KEY", azurite.key)
    assert_identical(streamer.load(blob), tensors)


@pytest.mark.parametrize(
    "root",
    [
        "abfss://models@streamer.dfs.core.windows.net",
        "wasbs://models@streamer.blob.core.windows.net",
        "abfs://models",
    ],
)
def test_hadoops_urls(azurite, cloud, checkpoint, tensors, root):
    azurite.put("/hadoop/model.safetensors", checkpoint.read_bytes())
    assert_identical(streamer.load(f"{root}/hadoop"), tensors)
    assert streamer.inspect(f"{root}/hadoop").files == (f"{root}/hadoop/model.safetensors",)
    assert redact(f"{root}/hadoop?sig=secret") == f"{root}/hadoop"


def test_an_accounts_secret_and_endpoint_serve_no_other(azurite, job, monkeypatch):
    """Nothing is sent."""
    container, options, token = azure.set_up(job, "c@other.dfs.core.windows.net")
    endpoint = "https://other.blob.core.windows.net"
    assert (container, options) == ("c", {"account_name": "other", "endpoint": endpoint}) and token
    with pytest.raises(OptionError, match="not the host of a storage account"):
        azure.set_up(job, "c@streamer.dfs.core.windows.net.test")
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    with pytest.raises(SourceError, match="for another account"):
        azure.set_up(job, "c@other.dfs.core.windows.net")


def test_the_endpoint_of_azure_openai_is_not_taken_for_storage(job, monkeypatch):
    """Nothing is sent."""
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "ours")
    monkeypatch.setenv("AZURE_ENDPOINT", "https://chat.openai.azure.com/")
    assert azure.set_up(job, "c").options["endpoint"] == "https://ours.blob.core.windows.net"


def test_azure_identity_finds_the_credentials(cloud, tensors, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "ours")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", cloud.url)
    assert_identical(streamer.load("az://bucket/model.safetensors"), tensors)
    assert cloud.bearers == {"Bearer managed"}
    assert "azsdk-python-identity" in cloud.answers[0].request.headers["User-Agent"]
