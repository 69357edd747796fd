"""An FTP and an SFTP server on loopback, for the stores that fsspec reads."""

import asyncio
import socket
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.rigs import processes

USER, PASSWORD = "reader", "file-secret"


@dataclass
class FileServer:
    scheme: str
    host: str
    root: Path

    def url(self, path, login=f"{USER}:{PASSWORD}@"):
        return f"{self.scheme}://{login}{self.host}/{path.relative_to(self.root)}"


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_ftp(folder, root):
    port = processes.free_port()
    command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", port, "-d", root]
    with processes.running([*command, "-u", USER, "-P", PASSWORD], folder / "log"):
        processes.wait_until(lambda: _listens(port))
        yield FileServer("ftp", f"127.0.0.1:{port}", root)


@contextmanager
def start_sftp(root):
    import asyncssh

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == (USER, PASSWORD)

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(root)),
            gss_host=None,
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield FileServer("sftp", f"127.0.0.1:{server.get_port()}", root)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()
