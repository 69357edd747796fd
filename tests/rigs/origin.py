"""An HTTP origin that counts what it serves and misbehaves on request."""

import re
import select
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Answer:
    """What the origin is about to send. A `meddle` function may change any of it."""

    path: str
    request: object
    start: int
    status: int
    headers: dict
    body: bytes
    cut: int | None = None
    """Send only this much of the body, and then..."""
    then: str = "close"
    """...`close`, `reset`, `stall`, or `resume` once the origin's `gate` is set."""
    delay: float = 0.0
    """Seconds before the headers."""
    rate: float | None = None
    """Bytes a second."""

    def refuse(self, status, body=b"", **headers):
        self.status, self.body = status, body
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


class Origin(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.meddle = lambda answer: None
        self.answers = []
        self.gate = threading.Event()
        self.closing = threading.Event()

    @property
    def served(self):
        return sum(len(answer.body[: answer.cut]) for answer in self.answers if answer.status < 300)

    def hold_tensors(self):
        """Serve headers, but keep tensors back until `gate` is set."""

        def meddle(answer):
            if answer.start:
                answer.cut, answer.then = 0, "resume"

        self.meddle = meddle

    def handle_error(self, request, client_address):
        pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        answer = self.answer(unquote(urlsplit(self.path).path))
        self.server.meddle(answer)
        length = len(answer.body)
        if self.command == "HEAD":
            answer.body, answer.cut = b"", None
        self.server.answers.append(answer)
        self.server.closing.wait(answer.delay)
        self.send_response(answer.status)
        for name, value in {"Content-Length": length, **answer.headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self._write(answer.body[: answer.cut], answer.rate)
        if answer.cut is not None:
            self._after_cut(answer)

    do_HEAD = do_GET

    def _write(self, body, rate):
        if rate is None:
            self.wfile.write(body)
            return
        step, started = max(1, int(rate / 200)), time.monotonic()
        for sent in range(0, len(body), step):
            if self.server.closing.wait(started + sent / rate - time.monotonic()):
                return
            self.wfile.write(body[sent : sent + step])

    def answer(self, path):
        """Subclasses speak other protocols by overriding this."""
        file = self.server.root / path.lstrip("/")
        if not file.is_file():
            return Answer(path, self, 0, 404, {}, b"")
        status = file.stat()
        headers = {"ETag": f'"{status.st_ino}-{status.st_mtime_ns}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked is None:
            return Answer(path, self, 0, 200, headers, file.read_bytes())
        start, stop = int(asked[1]), min(int(asked[2]) + 1, status.st_size)
        if start >= stop:
            return Answer(path, self, start, 416, {"Content-Range": f"bytes */{stop}"}, b"")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        with file.open("rb") as opened:
            opened.seek(start)
            return Answer(path, self, start, 206, headers, opened.read(stop - start))

    def _after_cut(self, answer):
        if answer.then == "resume":
            self.server.gate.wait(120)
            poll = select.poll()
            poll.register(self.connection, select.POLLIN)
            if poll.poll(0):  # The client has hung up.
                self.close_connection = True
                return
            rest, answer.cut = answer.body[answer.cut :], None
            self.wfile.write(rest)
            return
        self.close_connection = True
        if answer.then == "stall":
            self.server.closing.wait(120)
        elif answer.then == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with suppress(OSError):
                self.connection.close()

    def log_message(self, *arguments):
        pass


@contextmanager
def start_origin(root, handler=None, tls=None):
    with Origin(root, handler) as origin:
        if tls:
            origin.url = origin.url.replace("http", "https")
            origin.socket = tls.wrap_socket(
                origin.socket, server_side=True, do_handshake_on_connect=False
            )
        thread = threading.Thread(target=origin.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield origin
        finally:
            origin.gate.set()
            origin.closing.set()
            origin.shutdown()
            thread.join()
