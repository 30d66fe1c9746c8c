"""Objects on Google Cloud Storage, through its JSON API."""

import asyncio
import json
import os
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from feeds.storage.base import AccessError, File, Opened, Range, Store, changed_error
from feeds.storage.cache import DiskCache
from feeds.storage.gcs_client import GcsClient, GcsReply, GcsRequest, TimeLimits, check_options
from feeds.storage.places import GS
from feeds.storage.ranges import coalesced
from feeds.storage.remote_file import REQUEST_BYTES, RemoteFile

T = TypeVar("T")

MAX_CLIENTS = 16
_clients: dict[tuple[int, str], GcsClient] = {}  # by process and store, so tasks share connections
_connecting = threading.Lock()


class GcsStore(Store):
    def __init__(self, options: Mapping[str, Any], cache: DiskCache | None) -> None:
        check_options(options)
        self._options, self._cache = dict(options), cache
        emulator = os.environ.get("STORAGE_EMULATOR_HOST") or "default"
        if emulator != "default":  # workers may lack the variable
            url = emulator if "://" in emulator else f"http://{emulator}"
            self._options.setdefault("endpoint_url", url)
        self._limits = TimeLimits()
        self._name = secrets.token_hex(8)

    def stat(self, path: str) -> Future[File | None]:
        return self._start(partial(self._stat, path))

    def has_folder(self, path: str) -> bool:
        return next(self._list(f"{path}/", page_size=1), None) is not None

    def walk(
        self, folder: str, start: str = "", enter: Callable[[str], bool] = lambda name: True
    ) -> Iterator[File]:
        return (file for file in self._list(f"{folder}/{start}") if not file.path.endswith("/"))

    def fetch(self, file: File, start: int, stop: int, *, keep: bool = False) -> Future[Any]:
        async def one(client: GcsClient) -> Any:
            return (await self._ranges(file, [(start, stop)], keep, client))[0]

        return self._start(one)

    def open(self, file: File, parts: Sequence[Sequence[Range]], *, streamed: bool) -> Opened:
        def fetch(ranges: list[Range]) -> Future[list[Any]]:
            return self._start(partial(self._ranges, file, ranges, True))

        return RemoteFile(file.size, parts, fetch, streamed=streamed)

    def write(self, path: str, data: Any, *, replace: bool = True) -> bool:
        bucket, name = _bucket_and_name(path)
        request = GcsRequest(
            subject=path,
            method="POST",
            path=f"/upload/storage/v1/b/{bucket}/o",
            params={
                "uploadType": "media",
                "name": name,
                "ifGenerationMatch": None if replace else 0,
            },
            headers={"Content-Type": "application/octet-stream", "Content-Length": str(len(data))},
            data=memoryview(data).cast("B"),
        )
        status = self._send(request).result().status
        if status == 404:
            raise _no_bucket(bucket)
        # An earlier try may have made the object, and its reply been lost.
        return status != 412 or self._holds(path, data)

    def delete(self, paths: Sequence[str]) -> None:
        requests = (GcsRequest(subject=p, method="DELETE", path=_object_path(p)) for p in paths)
        for reply in [self._send(request) for request in requests]:
            reply.result()

    def _client(self) -> GcsClient:
        key = (os.getpid(), self._name)
        with _connecting:
            if key not in _clients:
                if len(_clients) >= MAX_CLIENTS:
                    del _clients[next(iter(_clients))]
                _clients[key] = GcsClient(self._options)
            return _clients[key]

    def _start(self, job: Callable[[GcsClient], Coroutine[Any, Any, T]]) -> Future[T]:
        client = self._client()
        return asyncio.run_coroutine_threadsafe(job(client), client.loop)

    def _send(self, request: GcsRequest) -> Future[GcsReply]:
        return self._start(lambda client: client.send(request, self._limits))

    def _holds(self, path: str, data: Any) -> bool:
        file = self.stat(path).result()
        if file is None or file.size != len(data):
            return False
        return bytes(self.fetch(file, 0, file.size).result()) == bytes(data)

    def _list(self, prefix: str, page_size: int = 1000) -> Iterator[File]:
        bucket, start = _bucket_and_name(prefix)
        fields = "nextPageToken,items(name,size,generation)"
        params = {"prefix": start, "maxResults": page_size, "fields": fields}
        while True:  # a page may be empty and still have a next one
            request = GcsRequest(subject=prefix, path=f"/storage/v1/b/{bucket}/o", params=params)
            if (reply := self._send(request).result()).status == 404:
                raise _no_bucket(bucket)
            page = _json(reply, prefix)
            yield from (_file(bucket, item) for item in page.get("items", ()))
            if not page.get("nextPageToken"):
                return
            params = params | {"pageToken": page["nextPageToken"]}

    async def _stat(self, path: str, client: GcsClient) -> File | None:
        bucket, name = _bucket_and_name(path)
        if not name:
            return None
        reply = await client.send(GcsRequest(subject=path, path=_object_path(path)), self._limits)
        return None if reply.status == 404 else _file(bucket, _json(reply, path))

    async def _ranges(
        self, file: File, ranges: list[Range], keep: bool, client: GcsClient
    ) -> list[Any]:
        """The bytes of each range. Neighbours that the cache lacks share a request."""
        cache = self._cache if keep else None
        keys = {r: f"{client.endpoint} {file.path} {file.version} {r[0]} {r[1]}" for r in ranges}
        found: dict[Range, Any] = {r: b"" for r in ranges if r[0] == r[1]}
        if cache:
            found |= await asyncio.to_thread(_cached, cache, keys)
        missing = [r for r in ranges if r not in found]
        if missing:
            # Callers group only near neighbours, so what lies between is not worth a request.
            for first, last in coalesced(missing, REQUEST_BYTES):
                body = memoryview(await self._download(file, first, last, client))
                found |= {
                    (a, b): body[a - first : b - first] for a, b in missing if first <= a < last
                }
        if cache and missing:
            await asyncio.to_thread(_keep, cache, {keys[r]: found[r] for r in missing})
        return [found[r] for r in ranges]

    async def _download(self, file: File, start: int, stop: int, client: GcsClient) -> bytes:
        request = GcsRequest(
            subject=file.path,
            path=f"/download{_object_path(file.path)}",
            params={"alt": "media", "generation": file.version},
            headers={"Range": f"bytes={start}-{stop - 1}"},
        )
        status, headers, body = await client.send(request, self._limits)
        if (
            status == 206
            and headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{file.size}"
        ):
            return body
        if status == 200 and len(body) == file.size:
            return body[start:stop]
        if status == 200:
            raise AccessError(
                f"GCS cannot send parts of {file.path}, probably because it was uploaded with "
                "Content-Encoding: gzip. Upload it again without that."
            )
        raise changed_error(file)


def _cached(cache: DiskCache, keys: dict[Range, str]) -> dict[Range, Any]:
    entries = {(start, stop): cache.get(key, stop - start) for (start, stop), key in keys.items()}
    return {where: data for where, data in entries.items() if data is not None}


def _keep(cache: DiskCache, entries: dict[str, Any]) -> None:
    for key, data in entries.items():
        cache.put(key, data)


def _bucket_and_name(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix(GS).partition("/")
    return bucket, name


def _object_path(path: str) -> str:
    bucket, name = _bucket_and_name(path)
    return f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}"


def _file(bucket: str, item: Mapping[str, Any]) -> File:
    return File(f"{GS}{bucket}/{item['name']}", int(item["size"]), int(item["generation"]))


def _json(reply: GcsReply, subject: str) -> Any:
    try:
        return json.loads(reply.body)
    except ValueError:
        raise AccessError(
            f"The reply for {subject} is not from GCS. Check endpoint_url and any proxy."
        ) from None


def _no_bucket(bucket: str) -> AccessError:
    return AccessError(f"There is no bucket {GS}{bucket}. Check its spelling.")
