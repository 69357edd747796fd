import json
import subprocess

import pytest

from tests.cluster.rig import start_cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(scope="session")
def secrets(tmp_path_factory):
    """What users put in Secrets, in the folders where the daemon's container has them."""
    root = tmp_path_factory.mktemp("secrets")
    scope = {"label": "team", "token_file": "team", "scope": "load", "names": ["team-*"]}
    scopes = {"version": 1, "tokens": [scope | {"sources": ["http://127.0.0.1:8080/"]}]}
    files = {"token/token": "all-rights-" * 4, "scoped/team": "one-team-" * 4, "tls/ca.crt": ""}
    for name, text in (files | {"scoped/tokens.json": json.dumps(scopes)}).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout tls.key"
    subject = "-subj /CN=test -addext subjectAltName=DNS:streamer-peers.nodes.svc"
    command = f"openssl req -x509 {key} {subject} -days 2 -out tls.crt"
    subprocess.run(command.split(), cwd=root / "tls", check=True, capture_output=True)
    (root / "tls/ca.crt").write_text((root / "tls/tls.crt").read_text())
    return root
