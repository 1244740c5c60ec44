"""Servers on loopback, behind a proxy that notes each request and can spoil it."""

import http.client
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

KEY, SECRET = "dummy-key-7391", "dummy-secret-5280"
# moto turns away requests that have no signature at all, as a web server would not.
S3_SIGNATURE = {"Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/0/us-east-1/s3/aws4_request"}


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    query: str
    headers: dict


class Reply(NamedTuple):
    status: int
    headers: dict
    content: bytes = b""


# `python -m moto.server` spends a third of its time on logging and on choosing among its services.
_S3_ALONE = """
import logging, os, sys
from moto.server import create_backend_app
from werkzeug.serving import run_simple

os.environ["MOTO_PORT"] = port = sys.argv[1]
logging.disable()
run_simple("127.0.0.1", int(port), create_backend_app("s3"), threaded=True)
"""


def s3_server():
    return running(sys.executable, "-c", _S3_ALONE)


@contextmanager
def running(*command, **environment):
    """Start a server whose last argument is its port, and yield that."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, str(port)], env=os.environ | environment, **quiet) as server:
        try:
            while not _answers(port):
                assert server.poll() is None
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class Proxy(ThreadingHTTPServer):
    """`fault` gets each request, and returns None, a status, a `Reply`, or a way to spoil it.

    It also serves as an `http_proxy`, and then too forwards to its own server alone.
    """

    request_queue_size = 256

    def __init__(self, port, added_headers=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = port, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.fault, self._added_headers = [], lambda _: None, added_headers or {}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on requests that they no longer need."""

    def forward(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.upstream)
        try:
            connection.request(method, path, body, dict(headers or {}) | self._added_headers)
            response = connection.getresponse()
            return Reply(response.status, dict(response.getheaders()), response.read())
        finally:
            connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.path = re.sub(r"^http://[^/]*", "", self.path)
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, path, self.headers["Range"], query, headers)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        del self.headers["Expect"]
        if fault == "no ranges":
            del self.headers["Range"]
        reply = Reply(fault, {}) if isinstance(fault, int) else fault
        if not (is_made_up := isinstance(reply, Reply)):
            reply = self.server.forward(self.command, self.path, body, self.headers)
        status, headers, content = reply.status, dict(reply.headers), reply.content
        if fault == "short" and status == 206:
            content = content[:-1]
        if fault == "flipped" and status == 206:
            content = bytes([content[0] ^ 1]) + content[1:]
        if self.command != "HEAD" or is_made_up:
            headers = {name: headers[name] for name in headers if name != "content-length"}
            headers["Content-Length"] = len(content)
        self.send_response_only(status)
        for name in headers.keys() - {"Connection", "Transfer-Encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection = fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815


class Bucket:
    """A test's own bucket, and what it takes to reach it."""

    def __init__(self, proxy, name):
        self.proxy, self.name = proxy, name
        self.url, self.http = f"s3://{name}", f"{proxy.url}/{name}"
        options = {"endpoint_url": proxy.url, "key": KEY, "secret": SECRET}
        self.access = {"storage_options": options}
        assert proxy.forward("PUT", f"/{name}")[0] == 200

    def put(self, key, content):
        assert self.proxy.forward("PUT", f"/{self.name}/{key}", content)[0] == 200

    def delete(self, key):
        assert self.proxy.forward("DELETE", f"/{self.name}/{key}")[0] == 204

    def upload(self, path):
        """Copy a file or folder here under its own name, and return its URL."""
        for file in filter(lambda each: each.is_file(), [path, *path.rglob("*")]):
            self.put(file.relative_to(path.parent).as_posix(), file.read_bytes())
        return f"{self.url}/{path.name}"

    def contents(self, prefix=""):
        listing = self.proxy.forward("GET", f"/{self.name}?prefix={prefix}")[2]
        keys = [key.text for key in ElementTree.fromstring(listing).iterfind(".//{*}Key")]
        return {
            key.removeprefix(prefix): self.proxy.forward("GET", f"/{self.name}/{quote(key)}")[2]
            for key in keys
        }

    def requests(self):
        """Return those made since the last call."""
        found, self.proxy.requests = self.proxy.requests, []
        return found
