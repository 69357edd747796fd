"""An origin behind one slow link: `python -m benchmarks.link FOLDER PORT BYTES_PER_SECOND`.

All connections share the rate, and time that the link stands idle is lost.
"""

import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from .shaped import Server

_BURST = 1 << 20


class Link(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    turn, free_at = threading.Lock(), 0.0

    def do_GET(self):
        path = Path(sys.argv[1], os.path.normpath(self.path.partition("?")[0]).lstrip("/"))
        if not path.is_file():
            return self.send_error(404)
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, stop = (int(asked[1]), int(asked[2]) + 1) if asked else (0, status.st_size)
            stop = min(stop, status.st_size)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
            self.send_header("Content-Length", str(stop - start))
            self.send_header("ETag", f'"{status.st_ino}.{status.st_mtime_ns}"')
            self.end_headers()
            for position in range(start, stop, _BURST):
                nbytes = min(_BURST, stop - position)
                with self.turn:
                    end = max(Link.free_at, time.monotonic()) + nbytes / float(sys.argv[3])
                    Link.free_at = end
                time.sleep(max(0, end - time.monotonic()))
                self.connection.sendfile(file, position, nbytes)

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[2])), Link).serve_forever()
