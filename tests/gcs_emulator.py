"""gcp-storage-emulator on threads, behind a proxy that adds faults. It needs no pytest.

    with emulator() as gcs:
        url = gcs.upload(folder)  # "gs://bucket-1/data"; gcs.bucket() gives an empty bucket
        feed = feeds.read_parquet(url, storage_options=gcs.options)
        with gcs.faults(delay=0.5, delay_share=0.05):
            ...
        print(gcs.traffic().data_bytes)

`gcs.options` is for gcsfs and `gcs.tiledb_config` for TileDB. Both are plain dicts that hold the
address, so they work in Ray workers too. Add `gcs.env` to the environment of a subprocess that
takes no options. The proxy also supplies what the emulator lacks: paged listings, reads of one
generation, preconditions, objects stored with gzip, and a server of access tokens at /token.
"""

import copy
import gzip
import io
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.server import ThreadingHTTPServer
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.server import RequestHandler, Router
from gcp_storage_emulator.storage import Storage

ALL_FAILURES = ("429", "500", "503", "reset", "cut")


@dataclass(frozen=True, kw_only=True)
class Faults:
    latency: float = 0  # seconds before every reply
    delay: float = 0  # further seconds, for a share of the requests
    delay_share: float = 0
    fail_every: int = 0  # every nth request fails, in each of these ways in turn
    fail_at: int = 0  # only the nth request fails
    lasting: bool = False  # or that one and all after it; the last of these ways repeats
    # A status, "reset", "cut" (half a body), "silence", "lost" (done, but not answered), "late"
    # (answered 503, and done at `land_late`), or "garbled" (a bit of what is sent flips).
    failures: tuple[str, ...] = ALL_FAILURES
    message: str = "Injected fault."
    only: str = ""  # faults hit only requests whose "METHOD /path?query" holds this
    bytes_per_second: int = 0  # of each reply; 0 for no limit
    page_size: int = 1000
    revoked: str = ""  # an access token that is answered 401


@dataclass
class Traffic:
    requests: list[str] = field(default_factory=list)  # "METHOD /path?query range", unquoted
    downloads: Counter[str] = field(default_factory=Counter)  # bytes by "bucket/name"
    failures: Counter[str] = field(default_factory=Counter)

    @property
    def data_bytes(self) -> int:
        return sum(self.downloads.values())


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self) -> None:
        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self.storage = Storage(use_memory_fs=True)
        self.storage._write_config_to_file = lambda: None  # it rewrites every record on each change
        self.lock = threading.RLock()  # the emulator's storage has none
        self.traffic = Traffic()
        self.late: list[Callable[[], object]] = []
        self.finished: dict[str, list[bytes]] = {}  # the last reply of each resumable upload
        self.tokens, self._buckets = itertools.count(1), itertools.count(1)
        self.set_faults(Faults())
        super().__init__(("127.0.0.1", 0), partial(_Proxy, self.storage))
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up on the requests that they have given up on."""

    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def new_bucket(self) -> str:
        name = f"bucket-{next(self._buckets)}"
        with self.lock:
            buckets.create_bucket(name, self.storage)
        return name

    def put(self, bucket: str, name: str, data: bytes, about: dict[str, str]) -> None:
        record = objects._make_object_resource(
            self.endpoint(), bucket, name, "application/octet-stream", str(len(data)), about
        )
        with self.lock:
            self.storage.create_file(bucket, name, data, objects._checksums(data, record))

    def get(self, bucket: str, name: str) -> bytes:
        with self.lock:
            return bytes(self.storage.get_file(bucket, name))

    def delete(self, bucket: str, name: str) -> None:
        with self.lock:
            self.storage.delete_file(bucket, name)

    def names(self, bucket: str, prefix: str) -> list[str]:
        with self.lock:
            return sorted(item["name"] for item in self.storage.get_file_list(bucket, prefix)[0])

    def set_faults(self, faults: Faults) -> None:
        self.faults, self._seen, self._random = faults, itertools.count(1), random.Random(0)

    def land_late(self) -> int:
        with self.lock:
            late, self.late = self.late, []
            return len([request() for request in late])

    def take_traffic(self) -> Traffic:
        with self.lock:
            traffic, self.traffic = self.traffic, Traffic()
        return traffic

    def fate(self, request: str) -> tuple[float, str | None]:
        """How long a request waits, and how it fails."""
        with self.lock:
            faults = self.faults
            self.traffic.requests.append(request)
            if faults.only not in request:
                return 0, None
            wait = faults.latency + faults.delay * (self._random.random() < faults.delay_share)
            seen = next(self._seen)
            turn, rest = divmod(seen, faults.fail_every or 2**62)
            if seen == faults.fail_at or (faults.lasting and seen > faults.fail_at):
                turn = min(seen - faults.fail_at + 1, len(faults.failures))
            elif rest:
                return wait, None
            failure = faults.failures[(turn - 1) % len(faults.failures)]
            self.traffic.failures[failure] += 1
            return wait, failure


class _Proxy(RequestHandler):  # type: ignore[misc]
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server
    rfile: Any
    wfile: Any

    def _serve(self) -> None:
        wait, failure = self.server.fate(
            f"{self.command} {unquote(self.path)} {self.headers.get('Range', '')}".strip()
        )
        body = self._body()
        time.sleep(wait)
        if failure == "silence":
            self.rfile.read(1)  # until the client hangs up
        if failure == "garbled":
            middle = len(body) // 2
            body, failure = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :], None
        if failure == "late":
            self.server.late.append(partial(copy.copy(self)._answer, body))
            failure = "503"
        if self.headers.get("Authorization") == f"Bearer {self.server.faults.revoked}":
            reply = _error(401, "Invalid Credentials")
        elif failure and failure.isdigit():
            reply = _error(int(failure), self.server.faults.message)
        else:
            reply = [] if failure in ("reset", "silence") else self._answer(body)
        if failure == "cut":
            reply[-1] = reply[-1][: len(reply[-1]) // 2]
        rate = self.server.faults.bytes_per_second
        for part in [] if failure == "lost" else reply:
            step = max(int(rate / 50), 1) if rate else max(len(part), 1)
            for start in range(0, len(part), step):
                self.wfile.write(memoryview(part)[start : start + step])
                time.sleep(0.02 if rate else 0)
        if failure == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if failure and not failure.isdigit():
            self.close_connection = True

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return bytes(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        self.headers["Content-Length"] = str(sum(map(len, parts)))
        return b"".join(parts)

    def _answer(self, body: bytes) -> list[bytes]:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path == "/token":
            token = f"token-{next(self.server.tokens)}"
            return _reply(200, {"access_token": token, "expires_in": 3600})
        bucket, name = _subject(url.path, query)
        if url.path.endswith("/compose"):  # GCS needs no "destination", and TileDB sends none
            body = json.dumps({"destination": {}} | json.loads(body)).encode()
            self.headers.replace_header("Content-Length", str(len(body)))
        with self.server.lock:
            if finished := self.server.finished.get(query.get("upload_id", "")):
                return list(finished)
            try:
                record = self.storage.get_file_obj(bucket, name)
            except NotFound:
                record = {"generation": "0"}
            generation = record["generation"]
            if name and query.get("generation", generation) != generation:
                return _error(404, f"No such object: {bucket}/{name}")
            if name and query.get("ifGenerationMatch", generation) != generation:
                return _error(412, "A precondition did not hold.")
            head, content = self._emulated(body)
            if "upload_id" in query and head.startswith(b"HTTP/1.1 200"):
                self.server.finished[query["upload_id"]] = [head, content]
            if self.command == "GET" and query.get("alt") == "media":
                if record.get("contentEncoding") == "gzip":
                    head, content = self._encoded(head, content, bucket, name)
                self.server.traffic.downloads[f"{bucket}/{name}"] += len(content)
        if self.command == "GET" and url.path.endswith(f"/b/{bucket}/o") and content:
            return _reply(200, _page(json.loads(content), query, self.server.faults.page_size))
        return [head, content]

    def _encoded(self, head: bytes, content: bytes, bucket: str, name: str) -> list[bytes]:
        """GCS sends the stored bytes to a client that takes gzip, and to others all, unpacked."""
        stored = b"x-goog-stored-content-encoding: gzip\r\n\r\n"
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            return [head[:-2] + b"Content-Encoding: gzip\r\n" + stored, content]
        whole = gzip.decompress(self.server.get(bucket, name))
        return [b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n" % len(whole) + stored, whole]

    def _emulated(self, body: bytes) -> list[bytes]:
        """The emulator's own reply: its head and its content."""
        streams, written = (self.rfile, self.wfile), _Written()
        self.rfile, self.wfile = io.BytesIO(body), written
        try:
            Router(self).handle(self.command)
        finally:
            self.rfile, self.wfile = streams
        return written


class _Written(list[bytes]):
    write = list.append


def _subject(path: str, query: dict[str, str]) -> tuple[str, str]:
    """The bucket and the object that a request reads or makes. A slash in a name comes quoted."""
    bucket, name = [("", ""), *re.findall(r"/b/([^/]+)/o(?:/([^/]+))?", path)][-1]
    return bucket, unquote(name) or query.get("name", "")


def _page(listing: dict[str, Any], query: dict[str, str], page_size: int) -> dict[str, Any]:
    after = query.get("pageToken", "")
    items = sorted((i for i in listing["items"] if i["name"] > after), key=lambda i: i["name"])
    size = min(page_size, int(query.get("maxResults", 1000)))
    page = {**listing, "items": items[:size], "prefixes": [] if after else listing["prefixes"]}
    if items[size:]:
        page["nextPageToken"] = items[size - 1]["name"]
    return {key: value for key, value in page.items() if value}  # GCS leaves out empty lists


def _error(status: int, message: str) -> list[bytes]:
    return _reply(status, {"error": {"code": status, "message": message}})


def _reply(status: int, content: object) -> list[bytes]:
    body = json.dumps(content).encode()
    head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return [f"{head}\r\n\r\n".encode(), body]


class Gcs:
    """A running emulator. Its methods change objects directly: no fault hits them."""

    def __init__(self, server: _Server) -> None:
        self._server = server
        self.endpoint = server.endpoint()
        self.options = {"token": "anon", "endpoint_url": self.endpoint}
        self.tiledb_config = {
            "vfs.gcs.endpoint": self.endpoint,
            "vfs.gcs.use_multi_part_upload": "false",  # the default works too, with more requests
        }
        self.env = {"STORAGE_EMULATOR_HOST": self.endpoint, "NO_GCE_CHECK": "true"}

    def bucket(self) -> str:
        """The URL of a new, empty bucket."""
        return f"gs://{self._server.new_bucket()}"

    def upload(self, folder: str | os.PathLike[str], url: str | None = None) -> str:
        """Copies a folder's files to `url`, by default in a new bucket, and returns the URL."""
        url = url or f"{self.bucket()}/data"
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.put(f"{url}/{file.relative_to(folder).as_posix()}", file.read_bytes())
        return url

    def put(self, url: str, data: bytes, *, gzipped: bool = False) -> None:
        """With `gzipped`, it is stored as by `gcloud storage cp --gzip-local-all`."""
        about = {"contentEncoding": "gzip"} if gzipped else {}
        self._server.put(*_split(url), gzip.compress(data) if gzipped else data, about)

    def get(self, url: str) -> bytes:
        return self._server.get(*_split(url))

    def delete(self, url: str) -> None:
        self._server.delete(*_split(url))

    def urls(self, prefix: str) -> list[str]:
        bucket, start = _split(prefix)
        return [f"gs://{bucket}/{name}" for name in self._server.names(bucket, start)]

    @contextmanager
    def faults(self, **faults: Any) -> Iterator[None]:
        """Injects `Faults(**faults)` into the requests made inside the block."""
        self._server.set_faults(Faults(**faults))
        try:
            yield
        finally:
            self._server.set_faults(Faults())

    def land_late(self) -> int:
        """Carries out the requests that failed as "late", and returns how many there were."""
        return self._server.land_late()

    def traffic(self) -> Traffic:
        """What was asked for since the last call."""
        return self._server.take_traffic()


def _split(url: str) -> tuple[str, str]:
    bucket, _, name = url.partition("://")[2].partition("/")
    return bucket, name


class _Manager(BaseManager):
    pass


_Manager.register("Server", _Server)


def _end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def emulator() -> Iterator[Gcs]:
    """Serves an empty, in-memory GCS on a free loopback port.

    It has a process of its own, because TileDB holds the GIL while it waits for some replies. A
    script that starts it needs an `if __name__ == "__main__"` guard.
    """
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or clients look for a metadata server
    manager: Any = _Manager(ctx=multiprocessing.get_context("spawn"))
    manager.start(_end_with_parent)
    with manager:
        yield Gcs(manager.Server())
