"""A TCP relay in front of a daemon, which can damage, stall or cut its replies."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind = ("127.0.0.1", int(url.rpartition(":")[2]))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.meddle = lambda data: data
        """Called with each piece of a reply. It returns what to pass on."""


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.behind) as daemon:
            asking = threading.Thread(target=_pass_on, args=(self.request, daemon, bytes))
            asking.start()
            _pass_on(daemon, self.request, lambda data: self.server.meddle(data))
            asking.join()


def _pass_on(source, sink, meddle):
    with suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(meddle(data))
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def start_relay(url):
    with Relay(url) as relay:
        thread = threading.Thread(target=relay.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield relay
        finally:
            relay.shutdown()
            thread.join()
