"""The servers that the rows read from, each started on first use."""

import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from tests.rigs import processes


class Rig(ExitStack):
    def __init__(self, data: Path) -> None:
        super().__init__()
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
        for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"):
            os.environ[name] = str(nginx.certificate)
        os.environ |= {
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "bench",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        }
        return nginx

    @cached_property
    def shaped(self) -> str:
        port = processes.free_port()
        command = [sys.executable, "-m", "benchmarks.shaped", self.data, port]
        self.enter_context(processes.running(command, self._scratch / "shaped", cwd=processes.ROOT))
        url = f"http://127.0.0.1:{port}"
        processes.wait_until(lambda: _listens(url))
        return url

    def daemon(self) -> str:
        return self.enter_context(processes.start_daemon(self._scratch)).url


def _listens(url: str) -> bool:
    try:
        return bool(processes.call(url))
    except OSError:
        return False
