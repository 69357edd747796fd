"""An origin shaped like S3: `python -m benchmarks.shaped FOLDER PORT`.

Each connection gets 85 MB/s after 30 ms. Under `/stalling/`, one response in a hundred goes
silent halfway.
"""

import itertools
import os
import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RATE = 85e6
FIRST_BYTE_SECONDS = 0.03
_BURST = 2 << 20


class Shaped(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    stalling_responses = itertools.count()

    def do_GET(self):
        path = Path(sys.argv[1], os.path.basename(self.path))
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and path.is_file()):
            self.send_error(404)
            return
        size = path.stat().st_size
        start, stop = int(asked[1]), min(int(asked[2]) + 1, size)
        stalls = self.path.startswith("/stalling/") and next(self.stalling_responses) % 100 == 50
        time.sleep(FIRST_BYTE_SECONDS)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self._send(path, start, (start + stop) // 2 if stalls else stop)
        if stalls:
            self.connection.recv(1)
            self.close_connection = True

    def _send(self, path, start, stop):
        began = time.monotonic()
        with path.open("rb") as file:
            for position in range(start, stop, _BURST):
                end = min(position + _BURST, stop)
                time.sleep(max(0, began + (end - start) / RATE - time.monotonic()))
                self.connection.sendfile(file, position, end - position)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        pass  # Clients hang up on stalled responses.


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[2])), Shaped).serve_forever()
