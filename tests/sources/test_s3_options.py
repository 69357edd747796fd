"""Directory buckets, access points, versions, encryption, and who signs and pays."""

import base64
import hashlib
import hmac
import os
import re
import zlib
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, quote, urlsplit

import botocore.config
import botocore.session
import pytest

import streamer
from streamer import Config
from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError
from streamer.runtime.guard import Guard
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.s3.bucket import Bucket
from streamer.sources.s3.endpoint import S3Endpoint
from streamer.urls import redact, split_bucket
from tests.conftest import require_program
from tests.rigs import processes
from tests.rigs.origin import Answer, start_origin
from tests.rigs.tensors import assert_identical, small_model, write, write_sharded
from tests.sources.stores import BucketHandler

EXPRESS = "models--usw2-az1--x-s3"
ACCESS_POINT = "arn:aws:s3:us-west-2:123456789012:accesspoint/weights"
OUTPOST = "arn:aws:s3-outposts:us-west-2:123456789012:outpost/op-0123/accesspoint/weights"
CUSTOMER_KEY = base64.b64encode(bytes(range(32))).decode()


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")


def signer_of(request, secrets):
    """The key id, region and service of a request's SigV4 signature, or `None` if it is wrong."""
    pattern = r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    key_id, scope, names, signature = re.fullmatch(
        pattern, request.headers["Authorization"]
    ).groups()
    url, signed = urlsplit(request.path), names.split(";")
    pairs = sorted(parse_qsl(url.query, keep_blank_values=True))
    canonical = [
        request.command,
        url.path,
        "&".join(f"{name}={quote(value, safe='')}" for name, value in pairs),
        "".join(f"{name}:{request.headers[name]}\n" for name in signed),
        names,
        request.headers["X-Amz-Content-SHA256"],
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, digest])
    key = f"AWS4{secrets[key_id]}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    unsigned = {name.lower() for name in request.headers if name.lower().startswith("x-amz-")}
    right = key.hex() == signature and unsigned <= set(signed)
    return (key_id, *scope.split("/")[1:3]) if right else None


class AwsHandler(BucketHandler):
    """Checks signatures, grants sessions and takes uploads. As a proxy, it answers for any host."""

    def do_PUT(self):
        self.payload = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.do_GET()

    do_POST = do_DELETE = do_PUT

    def answer(self, path):
        server, url = self.server, urlsplit(self.path)
        if url.hostname:
            path = f"/{url.hostname.partition('.')[0]}{path}"
        signer = signer_of(self, {"id": "secret", "session": "session secret"})
        answer = Answer(path, self, 0, 200, {}, b"")
        if refusal := self._refusal(path, url.query, signer):
            answer.refuse(403, f"<Error><Code>{refusal}</Code></Error>".encode())
        elif url.query == "session":
            server.tokens.append(f"token-{len(server.tokens)}")
            ends = (datetime.now(UTC) + server.session_life).isoformat()
            answer.body = (
                "<CreateSessionResult><Credentials><AccessKeyId>session</AccessKeyId>"
                "<SecretAccessKey>session secret</SecretAccessKey>"
                f"<SessionToken>{server.tokens[-1]}</SessionToken><Expiration>{ends}</Expiration>"
                "</Credentials></CreateSessionResult>"
            ).encode()
        elif self.command == "PUT":
            (server.root / path.lstrip("/")).write_bytes(self.payload)
            answer.headers["ETag"] = '"part"'
        elif self.command == "POST":
            answer.body = b"<Result><UploadId>upload</UploadId></Result>"
        elif self.command == "GET":
            answer = super().answer(path)
        answer.signer, answer.headers_sent = signer, self.headers
        answer.verb, answer.payload = self.command, getattr(self, "payload", b"")
        return answer

    def _refusal(self, path, query, signer):
        if signer is None:
            return "SignatureDoesNotMatch"
        if EXPRESS not in path:
            return None
        if signer != ("id" if query == "session" else "session", "us-west-2", "s3express"):
            return "AccessDenied"
        if query != "session" and self.headers["x-amz-s3session-token"] not in self.server.tokens:
            return "ExpiredToken"
        return None


@pytest.fixture
def aws(keys, tmp_path, monkeypatch):
    with start_origin(tmp_path, AwsHandler) as server:
        server.tokens, server.session_life = [], timedelta(minutes=5)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_REGION", "us-west-2")
        yield server


def test_a_directory_bucket_is_read_with_one_session(aws, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the user's own")
    write_sharded(tensors, tmp_path / EXPRESS / "m")
    assert_identical(streamer.load(f"s3://{EXPRESS}/m"), tensors)
    first, *rest = [answer.headers_sent["X-Amz-Security-Token"] for answer in aws.answers]
    assert (len(aws.tokens), first, set(rest)) == (1, "the user's own", {None})


@pytest.mark.parametrize("how", ["announced", "refused"])
def test_a_session_that_ends_is_replaced(aws, tensors, tmp_path, how):
    def revoke(answer):
        if answer.status == 206:
            aws.tokens[0] = "revoked"

    if how == "announced":
        aws.session_life = timedelta(seconds=10)
    else:
        aws.meddle = revoke
    write_sharded(tensors, tmp_path / EXPRESS / "m")
    assert_identical(streamer.load(f"s3://{EXPRESS}/m"), tensors)
    assert len(aws.tokens) > 1
    assert any(answer.status == 403 for answer in aws.answers) == (how == "refused")


def test_sessions_and_listings_pass_the_guard_and_are_retried(aws, tmp_path):
    class Watching(Guard):
        def check_url(self, url, origin):
            checked.append(url)

    def fail_every_other(answer):
        if len(aws.answers) % 2 == 0:
            answer.refuse(500)

    checked, aws.meddle = [], fail_every_other
    (tmp_path / EXPRESS / "m").mkdir(parents=True)
    job = Job(Config(), Watching())
    assert locate(job, f"s3://{EXPRESS}").children() == ["m/"]
    job.close()
    assert len([url for url in checked if url.startswith(aws.url)]) == len(aws.answers) == 4


def test_a_directory_bucket_is_written_with_crcs(aws, tensors, tmp_path):
    (tmp_path / EXPRESS).mkdir()
    streamer.save(tensors, f"s3://{EXPRESS}/m.safetensors")
    _, create, part, complete = aws.answers
    crc = base64.b64encode(zlib.crc32(part.payload).to_bytes(4)).decode()
    assert create.headers_sent["x-amz-checksum-algorithm"] == "CRC32"
    assert part.headers_sent["x-amz-checksum-crc32"] == crc and crc.encode() in complete.payload
    assert "Content-MD5" not in part.headers_sent
    assert_identical(streamer.load(f"s3://{EXPRESS}/m.safetensors"), tensors)


def test_an_access_point_is_written_and_read(aws, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://store.test")
    monkeypatch.setenv("http_proxy", aws.url)
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    (tmp_path / "weights-123456789012" / "m").mkdir(parents=True)
    streamer.save(tensors, f"s3://{ACCESS_POINT}/m/")
    assert_identical(streamer.load(f"s3://{ACCESS_POINT}/m"), tensors)
    assert {answer.signer for answer in aws.answers} == {("id", "us-west-2", "s3")}


@pytest.mark.parametrize(
    "bucket",
    [
        "models",
        "my.models",
        EXPRESS,
        ACCESS_POINT,
        ACCESS_POINT.replace("/", ":"),
        ACCESS_POINT.replace(":s3:", ":s3-object-lambda:"),
        OUTPOST,
    ],
)
def test_addresses_and_scopes_are_those_of_a_client(keys, monkeypatch, client_of_aws, bucket):
    """Nothing is sent."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    with pytest.raises(Unsent) as caught:
        client_of_aws.get_object(Bucket=bucket, Key="a/b")
    [request] = caught.value.args
    assert split_bucket(f"s3://{bucket}/accesspoint/b") == (bucket, "accesspoint/b")
    address = Bucket(Job(Config()), bucket).address
    assert request.url in (f"{address.url}/a/b", f"{address.url}/?session")
    assert address.needs_session == request.url.endswith("?session")
    assert f"/{address.region}/{address.service}/" in request.headers["Authorization"].decode()


class Unsent(BaseException):
    pass


@pytest.fixture(scope="module")
def client_of_aws():
    def stop(request, **_):
        raise Unsent(request)

    config = botocore.config.Config(ignore_configured_endpoint_urls=True)
    client = botocore.session.get_session().create_client(
        "s3", "us-west-2", aws_access_key_id="id", aws_secret_access_key="secret", config=config
    )
    client.meta.events.register("before-send", stop)
    return client


def test_the_arn_of_a_bucket_is_refused():
    with pytest.raises(OptionError, match="write s3://bucket/key"):
        streamer.load("s3://arn:aws:s3:::models/m.safetensors")


def test_the_requester_pays_for_every_request(aws, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    (tmp_path / "bucket" / "m").mkdir(parents=True)
    streamer.save(tensors, "s3://bucket/m/")
    assert_identical(streamer.load("s3://bucket/m"), tensors)
    sent = {(answer.verb, answer.headers_sent["x-amz-request-payer"]) for answer in aws.answers}
    assert sent == {(verb, "requester") for verb in ("GET", "PUT", "POST")}


def test_requests_can_go_unsigned_while_credentials_exist(
    buckets, keys, tensors, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    write_sharded(tensors, tmp_path / "bucket")
    assert_identical(streamer.load("s3://bucket"), tensors)
    assert not any("Authorization" in answer.request.headers for answer in buckets.answers)
    buckets.meddle = lambda answer: answer.refuse(403)
    with pytest.raises(DeniedError, match="AWS_NO_SIGN_REQUEST is set"):
        streamer.load("s3://bucket/m.safetensors")


def test_a_signature_is_shared_for_a_second_only(keys, monkeypatch):
    job, now = Job(Config()), [5.0]
    monkeypatch.setattr("streamer.sources.s3.bucket.time.time", lambda: now[0])
    endpoint = S3Endpoint(job, "", Bucket(job, "models"), "m")
    first = endpoint.address()[1]
    assert endpoint.address()[1] is first
    now[0] += 1
    assert endpoint.address()[1] is not first


@pytest.mark.parametrize("verb", ["load", "save"])
def test_the_message_is_shown_short_and_without_secrets(aws, tensors, monkeypatch, verb):
    token = "Ab1+/" * 20
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    message = f"No policy allows kms:Decrypt\n\x7f for {token} {'and so on ' * 500}"
    body = f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>"
    aws.meddle = lambda answer: answer.refuse(403, body.encode())
    with pytest.raises(DeniedError, match=r"AccessDenied.*No policy allows kms:Decrypt") as raised:
        url = "s3://bucket/m.safetensors"
        streamer.load(url) if verb == "load" else streamer.save(tensors, url)
    text = str(raised.value)
    assert text.isprintable() and len(text) < 600 and "Ab1" not in text


@pytest.mark.parametrize(
    "body", [b"<html><p>a</p><p>b</p></html>", b"<Error><Code><a/></Code></Error>", b"\xff<"]
)
def test_a_page_that_is_not_s3s_is_a_typed_error(buckets, job, body):
    buckets.meddle = lambda answer: answer.refuse(400, body)
    with pytest.raises(SourceError, match="answered HTTP 400;"):
        streamer.load("s3://bucket/m.safetensors")
    buckets.meddle = lambda answer: answer.refuse(200, body)
    with pytest.raises(SourceError, match="is not S3's"):
        locate(job, "s3://bucket").children()


@pytest.fixture
def versions(minio, tmp_path):
    """The URLs of two versions of one key, the older first."""
    bucket, urls = f"versions-{os.urandom(4).hex()}", []
    minio.client.create_bucket(Bucket=bucket)
    minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for seed in (0, 1):
        body = write(small_model(seed), tmp_path / "m.safetensors").read_bytes()
        version = minio.client.put_object(Bucket=bucket, Key="m.safetensors", Body=body)
        urls.append(f"s3://{bucket}/m.safetensors?versionId={version['VersionId']}")
    return urls


def test_each_version_is_a_model_of_its_own(versions, tmp_path):
    config = Config(cache_dir=tmp_path / "cache")
    for seed in (0, 1, 0):
        assert_identical(streamer.load(versions[seed], config=config), small_model(seed))
    assert [streamer.inspect(url).files for url in versions] == [(url,) for url in versions]
    assert [redact(url) for url in versions] == versions
    with pytest.raises(NotFoundError, match="NoSuchVersion"):
        streamer.load(versions[0][:-12] + "0" * 12)


def test_a_key_that_looks_like_a_version_still_loads(minio, checkpoint, tensors):
    assert_identical(streamer.load(minio.upload(checkpoint, "m.safetensors?versionId=7")), tensors)


def test_a_store_that_ignores_the_version_is_refused(buckets, tensors, tmp_path):
    write(tensors, tmp_path / "bucket" / "m.safetensors")
    with pytest.raises(SourceError, match="did not answer with that version"):
        streamer.load("s3://bucket/m.safetensors?versionId=7")


def test_an_old_index_is_not_joined_with_new_shards(buckets, tensors, tmp_path):
    write_sharded(tensors, tmp_path / "bucket")
    buckets.meddle = lambda answer: answer.headers.update({"x-amz-version-id": "7"})
    with pytest.raises(OptionError, match="its own versionId"):
        streamer.load("s3://bucket/model.safetensors.index.json?versionId=7")


@pytest.fixture(scope="module")
def secure_server(tmp_path_factory):
    """MinIO with TLS, which SSE-C needs, and with a KMS key."""
    minio, folder = require_program("minio"), tmp_path_factory.mktemp("secure")
    require_program("openssl")
    processes.make_certificate(folder)
    (folder / "cert.pem").rename(folder / "public.crt")
    (folder / "key.pem").rename(folder / "private.key")
    (folder / "data" / "models").mkdir(parents=True)
    address = f"127.0.0.1:{processes.free_port()}"
    environment = os.environ | {
        "MINIO_ROOT_USER": "streamer",
        "MINIO_ROOT_PASSWORD": "streamer-secret",
        "MINIO_KMS_SECRET_KEY": f"our-key:{CUSTOMER_KEY}",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [minio, "server", "--address", address, "--certs-dir", folder, folder / "data"]
    with processes.running(command, folder / "log", env=environment):
        processes.wait_until(lambda: "API:" in (folder / "log").read_text())
        yield (
            botocore.session.get_session().create_client(
                "s3",
                "us-east-1",
                endpoint_url=f"https://{address}",
                verify=str(folder / "public.crt"),
                aws_access_key_id="streamer",
                aws_secret_access_key="streamer-secret",
            ),
            folder / "public.crt",
        )


@pytest.fixture
def secure(secure_server, monkeypatch):
    """Both reads and writes trust it through `REQUESTS_CA_BUNDLE` alone."""
    client, certificate = secure_server
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("AWS_ENDPOINT_URL", client.meta.endpoint_url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "streamer")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "streamer-secret")
    return client


def test_a_customers_key_is_used_for_the_objects_that_need_it(secure, tensors, monkeypatch):
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", CUSTOMER_KEY)
    streamer.save(tensors, "s3://models/c/")
    secure.put_object(Bucket="models", Key="c/config.json", Body=b"{}")
    assert_identical(streamer.load("s3://models/c", config=Config(retries=0)), tensors)
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", base64.b64encode(bytes(32)).decode())
    with pytest.raises(SourceError, match="HTTP 40"):
        streamer.load("s3://models/c")
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", "hunter2")
    with pytest.raises(OptionError, match="32 bytes in base64"):
        streamer.load("s3://models/c")
    monkeypatch.delenv("AWS_SSE_CUSTOMER_KEY_BASE64")
    with pytest.raises(DeniedError, match="set AWS_SSE_CUSTOMER_KEY_BASE64"):
        streamer.load("s3://models/c")


def test_a_customers_key_is_never_sent_in_the_clear(aws, tensors, monkeypatch):
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", CUSTOMER_KEY)
    with pytest.raises(OptionError, match="https://"):
        streamer.save(tensors, "s3://bucket/m.safetensors")
    assert not aws.answers


@pytest.mark.parametrize(
    ("variable", "value", "kind"),
    [
        ("AWS_SERVER_SIDE_ENCRYPTION", "AES256", "AES256"),
        ("AWS_SSE_KMS_KEY_ID", "our-key", "aws:kms"),
    ],
)
def test_a_save_asks_for_encryption(secure, tensors, monkeypatch, variable, value, kind):
    monkeypatch.setenv(variable, value)
    streamer.save(tensors, "s3://models/sse.safetensors")
    stored = secure.head_object(Bucket="models", Key="sse.safetensors")
    assert stored["ServerSideEncryption"] == kind
    assert_identical(streamer.load("s3://models/sse.safetensors"), tensors)
