"""The servers that the rows read from, each started on first use."""

import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from tests.rigs import processes


class Rig(ExitStack):
    def __init__(self, data: Path) -> None:
        super().__init__()
        self.root = processes.ROOT
        """The folder whose code the next daemon runs."""
        self.data = data.absolute()
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))

    @cached_property
    def nginx(self) -> processes.Nginx:
        """Serves the data as `/models/`, which also answers S3's GETs for that bucket."""
        if not processes.find_program("nginx"):
            raise FileNotFoundError("nginx is not installed")
        (self._scratch / "www").mkdir()
        (self._scratch / "www/models").symlink_to(self.data)
        nginx = self.enter_context(processes.start_nginx(self._scratch, self._scratch / "www"))
        _set_up_clients(nginx.certificate)
        return nginx

    def file_server(self, tls: bool) -> str:
        """Serves the data as nginx does, on every core and with no program but Python."""
        port, folder = processes.free_port(), Path(tempfile.mkdtemp(dir=self._scratch))
        command = [sys.executable, "-m", "benchmarks.file_server", self.data, port]
        _set_up_clients(_make_certificate(folder) if tls else None)
        command += [folder / "cert.pem", folder / "key.pem"] if tls else []
        log = folder / "log"
        server = self.enter_context(processes.running(command, log, cwd=processes.ROOT))
        processes.wait_until(lambda: "listening" in log.read_text() or server.poll() is not None)
        if server.poll() is not None:
            raise RuntimeError(f"the file server did not start: {log.read_text()[-400:]}")
        return f"{'https' if tls else 'http'}://127.0.0.1:{port}"

    @cached_property
    def shaped(self) -> str:
        port = processes.free_port()
        command = [sys.executable, "-m", "benchmarks.shaped", self.data, port]
        self.enter_context(processes.running(command, self._scratch / "shaped", cwd=processes.ROOT))
        url = f"http://127.0.0.1:{port}"
        processes.wait_until(lambda: _listens(url))
        return url

    def daemon(self, *flags: str) -> str:
        return self.enter_context(processes.start_daemon(self._scratch, *flags, cwd=self.root)).url


def _make_certificate(folder: Path) -> Path:
    """Writes `cert.pem` and `key.pem`, and returns the certificate that clients must trust."""
    if processes.find_program("openssl"):
        processes.make_certificate(folder)
        return folder / "cert.pem"
    if not find_spec("trustme"):
        raise FileNotFoundError("a certificate needs the openssl program or the trustme package")
    import trustme

    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return folder / "ca.pem"


def _set_up_clients(certificate: Path | None) -> None:
    for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE") if certificate else ():
        os.environ[name] = str(certificate)
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "bench",
        "AWS_SECRET_ACCESS_KEY": "bench",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }


def _listens(url: str) -> bool:
    try:
        return bool(processes.call(url))
    except OSError:
        return False
