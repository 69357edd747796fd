"""Credentials, regions and addresses. The numbers are those of the field cases."""

import json
import re
import sys
import traceback
from datetime import UTC, datetime, timedelta

import pytest

import streamer
from streamer import Config
from streamer.errors import DeadlineError, DeniedError, NotFoundError, SourceError
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.s3 import source as s3_source
from streamer.sources.s3.bucket import Bucket
from streamer.sources.s3.endpoint import S3Endpoint
from tests.rigs.tensors import assert_identical, write, write_sharded

KEYS = "aws_access_key_id=a\naws_secret_access_key=b\n"
RANGES = Config(chunk_bytes=128 << 10, readers=4)


def error_body(code, more=""):
    return f"<Error><Code>{code}</Code>{more}</Error>".encode()


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")


@pytest.fixture
def model(buckets, tensors, tmp_path):
    write_sharded(tensors, tmp_path / "bucket" / "m")
    return "s3://bucket/m"


@pytest.mark.parametrize("through", ["a rotated file", "a process"])
def test_12_a_session_that_expires_is_renewed(
    buckets, model, tensors, tmp_path, monkeypatch, through
):
    file, valid = tmp_path / "credentials", []
    if through == "a process":
        (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {file}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    else:
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))

    def issue(token):
        later = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
        fields = {"AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": token}
        file.write_text(
            json.dumps({"Version": 1, "Expiration": later, **fields})
            if through == "a process"
            else f"[default]\n{KEYS}aws_session_token={token}"
        )
        valid.append(token)

    def meddle(answer):
        if answer.start and valid == ["first"]:
            issue("second")
        if answer.request.headers["X-Amz-Security-Token"] != valid[-1]:
            answer.refuse(400, error_body("ExpiredToken"))

    issue("first")
    buckets.meddle = meddle
    assert_identical(streamer.load(model, config=Config(readers=1)), tensors)
    assert [answer.status for answer in buckets.answers].count(400) == 1


def test_12_one_that_nothing_renews_is_a_denial(buckets, model, keys, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stale")
    buckets.meddle = lambda answer: answer.refuse(400, error_body("ExpiredToken"))
    with pytest.raises(DeniedError, match=r"ExpiredToken.*renew"):
        streamer.load(f"{model}/model.safetensors.index.json", config=Config(retries=1))


def test_the_deadline_ends_a_search_for_credentials(model, tmp_path, monkeypatch):
    command = f'{sys.executable} -c "import time; time.sleep(1)"'
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(DeadlineError):
        streamer.load(model, config=Config(deadline=0.2))


def test_13_a_public_bucket_needs_no_credentials(minio, tensors, tmp_path, monkeypatch):
    write(tensors, tmp_path / "any name.safetensors")
    private = minio.upload(tmp_path / "any name.safetensors", "private.safetensors")
    minio.client.create_bucket(Bucket="public")
    minio.client.put_object(
        Bucket="public",
        Key="any.safetensors",
        Body=(tmp_path / "any name.safetensors").read_bytes(),
    )
    grant = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    policy = {"Version": "2012-10-17", "Statement": [grant | {"Resource": "arn:aws:s3:::public*"}]}
    minio.client.put_bucket_policy(Bucket="public", Policy=json.dumps(policy))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_identical(streamer.load("s3://public"), tensors)
    with pytest.raises(DeniedError, match="no AWS credentials were found"):
        streamer.load(private)


def test_a_prefix_loads_without_the_right_to_list(buckets, model, tensors):
    def meddle(answer):
        if answer.status == 404 or "list-type" in answer.request.path:
            answer.refuse(403, error_body("AccessDenied"))

    buckets.meddle = meddle
    assert_identical(streamer.load(model), tensors)


def test_a_prefix_loads_past_its_folder_markers(minio, tensors, tmp_path):
    minio.client.put_object(Bucket=minio.bucket, Key="marked/", Body=b"")
    write(tensors, tmp_path / "model.safetensors")
    assert_identical(streamer.load(minio.upload(tmp_path, "marked")), tensors)


def test_a_listing_is_followed_past_its_first_page(minio, job, monkeypatch):
    names = [f"{n} +é&" for n in range(5)]
    for name in names:
        minio.client.put_object(Bucket=minio.bucket, Key=f"paged/{name}", Body=b"")
    query = s3_source.query_for
    monkeypatch.setattr(s3_source, "query_for", lambda *given: query(*given) + "&max-keys=2")
    assert locate(job, "s3://models/paged").children() == names


def test_a_wrong_secret_or_bucket_is_named(minio, checkpoint, monkeypatch):
    source = minio.upload(checkpoint, "secret.safetensors")
    with pytest.raises(NotFoundError, match="NoSuchBucket"):
        streamer.load("s3://absent/model")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(DeniedError, match="SignatureDoesNotMatch"):
        streamer.load(source)


@pytest.mark.parametrize(
    "scheme, variable",
    [("s3", "AWS_CA_BUNDLE"), ("s3", "SSL_CERT_FILE"), ("https", "SSL_CERT_FILE")],
)
def test_14_a_private_ca(nginx, checkpoint, tensors, monkeypatch, scheme, variable):
    monkeypatch.setenv("AWS_ENDPOINT_URL", nginx.tls_url)
    path = checkpoint.relative_to(nginx.root)
    source = f"s3://{path}" if scheme == "s3" else f"{nginx.tls_url}/{path}"
    with pytest.raises(SourceError, match=rf"certificate of 127\.0\.0\.1.*self.signed.*{variable}"):
        streamer.load(source)
    monkeypatch.setenv(variable, str(nginx.certificate))
    assert_identical(streamer.load(source, config=RANGES), tensors)
    if scheme == "https":
        with pytest.raises(SourceError, match="mismatch"):
            streamer.load(source.replace("127.0.0.1", "localhost"))


@pytest.mark.parametrize("status", [301, 307, 400])
def test_15_the_region_is_learnt_once(buckets, model, keys, tensors, status):
    def meddle(answer):
        if "/eu-west-3/s3/" in answer.request.headers["Authorization"]:
            return
        if status == 400:
            region = "<Region>eu-west-3</Region>"
            answer.refuse(400, error_body("AuthorizationHeaderMalformed", region))
        else:
            answer.refuse(status, x_amz_bucket_region="eu-west-3", Location=buckets.url)

    buckets.meddle = meddle
    assert_identical(streamer.load(model, config=Config(retries=0)), tensors)
    assert [answer.status for answer in buckets.answers].count(status) == 1


def test_16_a_presigned_url_is_never_shown(minio, checkpoint, tensors):
    minio.upload(checkpoint, "signed")
    url = minio.client.generate_presigned_url("get_object", {"Bucket": "models", "Key": "signed"})
    signature = re.search(r"Signature=(\w+)", url)[1]
    assert_identical(streamer.load(url), tensors)
    assert signature not in repr(streamer.inspect(url))
    with pytest.raises(DeniedError, match="403") as raised:
        streamer.load(url.replace("Expires=3600", "Expires=3601"))
    assert signature not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "bucket, region, settings, address",
    [
        ("models", "eu-west-3", "", "https://models.s3.eu-west-3.amazonaws.com"),
        ("my.models", "eu-west-3", "", "https://s3.eu-west-3.amazonaws.com/my.models"),
        ("models", "us-east-1", "", "https://models.s3.us-east-1.amazonaws.com"),
        ("my.models", "us-east-1", "", "https://s3.amazonaws.com/my.models"),
        ("a--b", "us-east-1", "", "https://a--b.s3.amazonaws.com"),
        ("a--b", "us-east-1", "defaults_mode=standard", "https://a--b.s3.us-east-1.amazonaws.com"),
        ("models", "eu-west-3", "s3=\n  addressing_style=auto", "https://models.s3.amazonaws.com"),
        ("models", "cn-north-1", "", "https://models.s3.cn-north-1.amazonaws.com.cn"),
        ("models", "us-gov-west-1", "", "https://models.s3.us-gov-west-1.amazonaws.com"),
        (
            "models",
            "us-east-2",
            "use_fips_endpoint=true",
            "https://models.s3-fips.us-east-2.amazonaws.com",
        ),
        ("models", "auto", "endpoint_url=https://store.test/", "https://store.test/models"),
        ("My_Models", "auto", "endpoint_url=https://store.test", "https://store.test/My_Models"),
        (
            "models",
            "auto",
            "endpoint_url=https://store.test\ns3=\n  addressing_style=virtual",
            "https://models.store.test",
        ),
    ],
)
def test_addresses(keys, tmp_path, monkeypatch, bucket, region, settings, address):
    """Model ids and cache keys hold these. Nothing is sent."""
    (tmp_path / "config").write_text(f"[default]\n{settings}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_REGION", region)
    job = Job(Config())
    endpoint = S3Endpoint(job, "", Bucket(job, bucket), "a//../b c+")
    assert endpoint.identity == f"{address}/a//../b%20c%2B"
