"""Objects on Google Cloud Storage, through its JSON API."""

import asyncio
import base64
import hashlib
import json
import os
import secrets
import threading
import warnings
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import google_crc32c

from feeds.core.errors import FeedWarning, StorageError
from feeds.storage.ahead import read_ahead
from feeds.storage.base import GS, AccessError, File, Opened, Range, Store, changed_error
from feeds.storage.cache import DiskCache
from feeds.storage.gcs_client import GcsClient, GcsReply, GcsRequest, TimeLimits, check_options
from feeds.storage.ranges import coalesced
from feeds.storage.remote_file import REQUEST_BYTES, RemoteFile

T = TypeVar("T")

MAX_CLIENTS = 64
MAX_RIVALS = 10  # writers that may get in first while one object is being replaced
CHECKSUM_BLOCK = 1 << 20
_clients: dict[tuple[object, ...], GcsClient] = {}  # the one used last comes last
_connecting = threading.Lock()
_object_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class GcsStore(Store):
    def __init__(self, options: Mapping[str, Any], cache: DiskCache | None) -> None:
        check_options(options)
        self._options, self._cache = dict(options), cache
        emulator = os.environ.get("STORAGE_EMULATOR_HOST") or "default"
        if emulator != "default":  # workers may lack the variable
            url = emulator if "://" in emulator else f"http://{emulator}"
            self._options.setdefault("endpoint_url", url)
        self._limits = TimeLimits()
        self._options_digest = _digest(self._options)
        self._had_login = self._has_warned = False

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
        content = memoryview(data).cast("B")
        return self._start(partial(self._write, path, content, _crc32c(content), replace)).result()

    def delete(self, paths: Sequence[str]) -> None:
        for _ in read_ahead(paths, lambda path: self._start(partial(self._delete, path))):
            pass

    def _read_whole(self, file: File, most: int) -> bytes:
        """With no range, so that an object stored with gzip comes unpacked."""
        reply = self._start(partial(self._send, _media(file, most=most))).result()
        if reply.status != 200:
            raise changed_error(file)
        return reply.body

    def _start(self, job: Callable[[GcsClient], Coroutine[Any, Any, T]]) -> Future[T]:
        """Stores with equal options share a process's client: its connections and its token."""
        key = (os.getpid(), self._options_digest, os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"))
        with _connecting:
            client = _clients.pop(key, None)
            if client is None or client.is_refused:
                client = GcsClient(self._options)
            _clients[key] = client
            if len(_clients) > MAX_CLIENTS:
                del _clients[next(iter(_clients))]
        self._had_login |= client.has_login
        return asyncio.run_coroutine_threadsafe(job(client), client.loop)

    async def _send(self, request: GcsRequest, client: GcsClient) -> GcsReply:
        try:
            return await client.send(request, self._limits, self._warn)
        except AccessError as error:
            # gcsfs goes on without credentials if a node's token server is down when it starts.
            if client.is_refused and self._had_login and not client.has_login:
                raise StorageError(f"{error} They were found where the feed was opened.") from None
            raise

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            with suppress(FeedWarning):  # even where warnings are errors, the request goes on
                warnings.warn(message, FeedWarning, stacklevel=1)

    def _list(self, prefix: str, page_size: int = 1000) -> Iterator[File]:
        bucket, start = _bucket_and_name(prefix)
        fields = "nextPageToken,items(name,size,generation)"
        params = {"prefix": start, "maxResults": page_size, "fields": fields}
        while True:  # a page may be empty and still have a next one
            request = GcsRequest(subject=prefix, path=f"/storage/v1/b/{bucket}/o", params=params)
            if (reply := self._start(partial(self._send, request)).result()).status == 404:
                raise _no_bucket(bucket)
            page = _json(reply, prefix)
            yield from (_file(bucket, item) for item in page.get("items", ()))
            if not page.get("nextPageToken"):
                return
            params = params | {"pageToken": page["nextPageToken"]}

    async def _record(self, path: str, client: GcsClient) -> Any:
        """What GCS knows about an object, or None."""
        if not _bucket_and_name(path)[1]:
            return None
        reply = await self._send(GcsRequest(subject=path, path=_object_path(path)), client)
        return None if reply.status == 404 else _json(reply, path)

    async def _stat(self, path: str, client: GcsClient) -> File | None:
        record = await self._record(path, client)
        return None if record is None else _file(_bucket_and_name(path)[0], record)

    async def _write(
        self, path: str, data: memoryview, crc32c: str, replace: bool, client: GcsClient
    ) -> bool:
        """Each upload names the generation that it replaces, so a try that lands late is void."""
        generation = 0  # of an object that does not exist
        for _ in range(MAX_RIVALS):
            status = (await self._send(_upload(path, data, crc32c, generation), client)).status
            if status == 404:
                raise _no_bucket(_bucket_and_name(path)[0])
            if status != 412:
                return True
            found = await self._record(path, client)
            if found and (found.get("crc32c"), int(found["size"])) == (crc32c, len(data)):
                return True  # an earlier try made it, and its reply was lost
            if found and not replace:
                return False
            generation = int(found["generation"]) if found else 0
        raise StorageError(f"{path} keeps changing. Let one job at a time write it.")

    async def _delete(self, path: str, client: GcsClient) -> None:
        """Of one generation, so that a try that lands late spares a newer object of that name."""
        if record := await self._record(path, client):
            params = {"ifGenerationMatch": record["generation"]}
            await self._send(
                GcsRequest(subject=path, method="DELETE", path=_object_path(path), params=params),
                client,
            )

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
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        status, headers, body = await self._send(_media(file, headers=wanted), client)
        if (
            status == 206
            and headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{file.size}"
        ):
            return body
        if status == 200 and len(body) == file.size:
            return body[start:stop]
        raise changed_error(file)


def _media(file: File, **more: Any) -> GcsRequest:
    path, params = f"/download{_object_path(file.path)}", {"generation": file.version}
    return GcsRequest(subject=file.path, path=path, params={"alt": "media"} | params, **more)


def _upload(path: str, data: memoryview, crc32c: str, generation: int) -> GcsRequest:
    """GCS refuses it unless the bytes that arrive have this checksum."""
    (bucket, name), boundary = _bucket_and_name(path), secrets.token_hex(16)
    head = (
        f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
        f"{json.dumps({'name': name, 'crc32c': crc32c})}\r\n"
        f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
    )
    parts = [memoryview(head.encode()), data, memoryview(f"\r\n--{boundary}--".encode())]
    return GcsRequest(
        subject=path,
        method="POST",
        path=f"/upload/storage/v1/b/{bucket}/o",
        params={"uploadType": "multipart", "name": name, "ifGenerationMatch": generation},
        headers={
            "Content-Type": f"multipart/related; boundary={boundary}",
            "Content-Length": str(sum(map(len, parts))),
        },
        data=parts,
    )


def _crc32c(data: memoryview) -> str:
    checksum: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    for start in range(0, len(data), CHECKSUM_BLOCK):
        checksum.update(bytes(data[start : start + CHECKSUM_BLOCK]))  # it takes no view
    return base64.b64encode(checksum.digest()).decode()


def _digest(options: Mapping[str, Any]) -> str:
    """Equal for equal options. It travels with a store, as a pickled object loses its identity."""

    def name(thing: object) -> str:
        with suppress(TypeError):  # it cannot be hashed, or weakly held
            return _object_names.setdefault(thing, secrets.token_hex(8))
        return secrets.token_hex(8)

    return hashlib.sha256(json.dumps(options, sort_keys=True, default=name).encode()).hexdigest()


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
