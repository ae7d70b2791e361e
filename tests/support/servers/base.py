"""What the mock servers share: a loopback HTTP server that can drop connections and refuse requests."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Any
    body: bytes


@dataclass
class Reply:
    status: int = 200
    body: Any = b""  # bytes, or a value to send as JSON
    headers: dict = field(default_factory=dict)


def ranged(request, data, headers):
    """`data`, or the part of it that the request asks for."""
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
    if not match:
        return Reply(200, data, headers)
    first, last = match.groups()
    start = int(first) if first else max(0, len(data) - int(last))
    stop = min(len(data), int(last) + 1) if first and last else len(data)
    if start >= stop:
        return Reply(416)
    return Reply(206, data[start:stop], {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})


class MockServer:
    """Subclasses define `answer`.

    `requests` lists what was asked, and `sent` counts the bytes of ranged replies. With `drop_every` at N, every Nth
    ranged reply is cut in half. `refusals` holds the statuses with which the next ranged requests are answered.
    """

    def __init__(self):
        self.lock = threading.Lock()
        self.reset()
        self.server = _Server(("127.0.0.1", 0), _Handler)
        self.server.stand_in = self
        self.address = f"127.0.0.1:{self.server.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.requests, self.refusals = [], []
        self.sent = self.ranges = self.drop_every = self.dropped = 0

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def respond(self, request):
        """The reply, and whether to cut it short."""
        with self.lock:
            self.requests.append(request)
            reply = self.answer(request)
            if reply.status != 206:
                return reply, False
            if self.refusals:
                return Reply(self.refusals.pop(0), headers={"Retry-After": "0"}), False
            self.ranges += 1
            drop = bool(self.drop_every) and self.ranges % self.drop_every == 0
            self.dropped += drop
            self.sent += len(reply.body) // (1 + drop)
            return reply, drop


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        sent = self.rfile.read(length)
        if len(sent) < length:  # the client died, and half an upload is no upload
            raise ConnectionError
        reply, drop = self.server.stand_in.respond(
            Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, sent)
        )
        body, headers = reply.body, reply.headers
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if drop else body)
        self.close_connection |= drop

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass
