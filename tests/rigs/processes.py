"""Real servers and daemons on loopback."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
MINIO_USER, MINIO_PASSWORD = "streamer", "streamer-test-secret"
_RECENT_PORTS = deque(maxlen=256)


def find_program(name):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(ROOT / ".cache/tools/bin")])
    return shutil.which(name, path=path)


def free_port():
    """Never one of the last few, whose servers may not be listening yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _RECENT_PORTS:
            _RECENT_PORTS.append(port)
            return port


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return result


def call(url, method="GET", path="/", body=None, headers=None):
    """One request, as `(status, JSON or bytes)`."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    if isinstance(body, dict):
        body, headers = json.dumps(body), {"Content-Type": "application/json", **(headers or {})}
    try:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        data = reply.read()
        is_json = "json" in reply.headers.get("Content-Type", "")
        return reply.status, json.loads(data) if is_json else data
    finally:
        connection.close()


def answers(url, path):
    try:
        return call(url, path=path)[0] == 200
    except OSError:
        return False


def run_python(script, *arguments, python=sys.executable, **options):
    """Run a script in a fresh process, and return what it prints."""
    command = [python, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def running(command, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            **options,
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


@dataclass
class Nginx:
    root: Path
    url: str
    tls_url: str
    certificate: Path


def make_certificate(folder):
    """Writes `cert.pem` and `key.pem`, for 127.0.0.1."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem"
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = f"openssl req -x509 {key} {subject} -days 2 -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


@contextmanager
def start_nginx(folder, root, directives=""):
    """`directives` go in the `http` block."""
    port, tls_port = free_port(), free_port()
    make_certificate(folder)
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        f"""
        daemon off; worker_processes 2; pid nginx.pid; error_log stderr;
        {"user root;" if os.geteuid() == 0 else ""}
        events {{}}
        http {{
            access_log off; sendfile on; keepalive_requests 100000; {directives}
            {"".join(f"{kind}_temp_path {kind};" for kind in temporary)}
            server {{
                listen 127.0.0.1:{port}; listen 127.0.0.1:{tls_port} ssl;
                ssl_certificate cert.pem; ssl_certificate_key key.pem;
                root "{root}"; location = /up {{ return 200; }}
            }}
        }}"""
    )
    command = [find_program("nginx"), "-p", folder, "-c", folder / "nginx.conf"]
    with running(command, folder / "log"):
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: answers(url, "/up"))
        yield Nginx(root, url, f"https://127.0.0.1:{tls_port}", folder / "cert.pem")


class Minio:
    bucket = "models"

    def __init__(self, url):
        import botocore.config
        import botocore.session

        self.url = url
        self.environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": MINIO_USER,
            "AWS_SECRET_ACCESS_KEY": MINIO_PASSWORD,
        }
        self.client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=url,
            aws_access_key_id=MINIO_USER,
            aws_secret_access_key=MINIO_PASSWORD,
            config=botocore.config.Config(signature_version="s3v4"),
        )

    def upload(self, path, key):
        """Copy a file or a folder, and return its `s3://` URL."""
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        for file in files:
            name = key if file == path else f"{key}/{file.relative_to(path)}"
            with file.open("rb") as body:
                self.client.put_object(Bucket=self.bucket, Key=name, Body=body)
        return f"s3://{self.bucket}/{key}"


@contextmanager
def start_minio(folder):
    address = f"127.0.0.1:{free_port()}"
    environment = os.environ | {
        "MINIO_ROOT_USER": MINIO_USER,
        "MINIO_ROOT_PASSWORD": MINIO_PASSWORD,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [find_program("minio"), "server", "--quiet", "--address", address, folder / "data"]
    with running(command, folder / "log", env=environment):
        minio = Minio(f"http://{address}")
        wait_until(lambda: answers(minio.url, "/minio/health/cluster"))
        minio.client.create_bucket(Bucket=minio.bucket)
        yield minio
        minio.client.close()


@dataclass
class Daemon:
    process: subprocess.Popen
    url: str
    log: Path

    def call(self, method, path, body=None, headers=None):
        return call(self.url, method, path, body, headers)


@contextmanager
def start_daemon(
    folder, *flags, env=None, program=(sys.executable, "-m", "streamer_app"), cwd=None
):
    log = folder / f"daemon-{time.monotonic_ns()}.log"
    command = [*program, "serve", "--port", "0", *flags]
    with running(command, log, env=os.environ | (env or {}), cwd=cwd) as process:

        def listening():
            assert process.poll() is None, log.read_text()
            return re.search(r"listening on (https?)://\S+:(\d+)", log.read_text())

        url = "{}://127.0.0.1:{}".format(*wait_until(listening).groups())
        wait_until(lambda: url.startswith("https") or answers(url, "/healthz"))
        yield Daemon(process, url, log)
