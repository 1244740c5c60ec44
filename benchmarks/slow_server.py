"""A read-only S3 server on loopback that waits before each answer.

It sends files straight from the page cache. A real server on the same cores would take more of them
than any contender, and hide their differences.
"""

import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import unquote

DELAY_SECONDS = 0.03
_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_REQUEST = re.compile(r"(GET|HEAD) /bucket/?([^? ]*)")
_RANGE = re.compile(r"range: bytes=(\d*)-(\d*)", re.IGNORECASE)


class _Handler(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            while request := b"".join(iter(lambda: self.rfile.readline().lstrip(), b"")).decode():
                time.sleep(DELAY_SECONDS)
                self._answer(*_REQUEST.match(request).groups(), _RANGE.search(request))

    def _answer(self, method: str, key: str, wanted: re.Match | None) -> None:
        if ".." in (key := unquote(key)) or not os.path.isfile(path := f"./{key}"):  # noqa: PTH113
            self._send("404 Not Found", "Content-Length: 0")
            return
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            facts = os.fstat(file.fileno())
            start, stop, size, lines = 0, facts.st_size, facts.st_size, ["200 OK"]
            if wanted:
                first, last = wanted.groups()
                start = int(first) if first else max(0, size - int(last))
                stop = min(size, int(last) + 1) if first and last else size
                lines = ["206 Partial Content", f"Content-Range: bytes {start}-{stop - 1}/{size}"]
            self._send(*lines, f"Content-Length: {stop - start}", f'ETag: "{facts.st_mtime_ns}"')
            while method == "GET" and start < stop:
                start += os.sendfile(self.connection.fileno(), file.fileno(), start, stop - start)

    def _send(self, status: str, *headers: str) -> None:
        self.wfile.write("\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode())


def _serve(folder: Path, parent: Connection) -> None:
    os.chdir(folder)
    ThreadingTCPServer.request_queue_size = 1024
    with ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        parent.send(server.server_address[1])
        server.serve_forever()


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Yield the endpoint at which a folder is the bucket named "bucket"."""
    os.environ.update(_ENVIRONMENT)
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(folder, there))
    process.start()
    try:
        yield f"http://127.0.0.1:{here.recv()}"
    finally:
        process.kill()
