"""Requests to GCS that outlast faults.

gcsfs finds the credentials and the endpoint, and owns the session. Its own retries are not used:
they wait a second or more, give up after six tries, and wait a minute for a stalled reply.
"""

import asyncio
import inspect
import json
import math
import os
import random
import re
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
from gcsfs.core import GCSFileSystem  # the class that gcsfs exports also opens gRPC channels

from feeds.core.errors import RecipeError, StorageError, nearest_names
from feeds.storage.base import AccessError
from feeds.storage.gcs_login import LOGIN, PASSING_STATUSES, Login, PassingFault, is_unreachable

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 8.0
STALLED_BYTES_PER_SECOND = 16 << 10
STRAGGLER_FACTOR = 5  # times what the last reads took
SHORTEST_STALL = 0.4
TIMED_READS = 32
UPLOAD_BLOCK = 64 << 10
WARNING_SECONDS = 15
IN_FLIGHT = 48  # below the session's 100 connections, so that repeats of stalled requests get one
READ_BUFFER = 4 << 20
RENEW_AFTER, GIVE_UP_AFTER = 2, 7  # answers of 401 to one request; the pauses come to about 1 s
_FSSPEC_OPTIONS = {"use_listings_cache", "listings_expiry_time", "skip_instance_cache"}


@dataclass(frozen=True)
class TimeLimits:
    """In seconds. It is fixed where a feed is opened, and travels with it to the workers."""

    stall: float = field(default_factory=lambda: _seconds("FEEDS_GCS_STALL", 3))
    deadline: float = field(default_factory=lambda: _seconds("FEEDS_GCS_DEADLINE", 180))


@dataclass(frozen=True, kw_only=True)
class GcsRequest:
    subject: str  # the gs:// URL, for errors
    path: str  # after the endpoint
    method: str = "GET"
    params: Mapping[str, object] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    data: Sequence[memoryview] = ()
    most: float = math.inf  # bytes in the reply


class GcsReply(NamedTuple):
    status: int  # a success, 404, 412 or 416
    headers: Mapping[str, str]
    body: bytes


class _Rejected(PassingFault):
    """A 401, which GCS now and then gives to a good token. Its text is the error if it lasts."""


class _Progress:
    """The bytes that a request's tries have moved, which tell a slow link from a stall."""

    nbytes = 0

    async def sending(self, data: Sequence[memoryview]) -> AsyncIterator[memoryview]:
        for part in data:
            for start in range(0, len(part), UPLOAD_BLOCK):
                yield (block := part[start : start + UPLOAD_BLOCK])
                self.nbytes += len(block)

    async def receive(self, content: aiohttp.StreamReader, request: GcsRequest) -> bytes:
        pieces, size = [], 0
        async for piece, _ in content.iter_chunks():
            pieces.append(piece)
            self.nbytes += len(piece)
            if (size := size + len(piece)) > request.most:
                raise AccessError(
                    f"{request.subject} unpacks to more than the {request.most:,} bytes that feeds "
                    "reads of it."
                )
        return b"".join(pieces)


def check_options(options: Mapping[str, Any]) -> None:
    known = {*inspect.signature(GCSFileSystem.__init__).parameters, *_FSSPEC_OPTIONS}
    known -= {"self", "kwargs", "asynchronous", "loop"}
    for name in options.keys() - known:
        hint = nearest_names(str(name), sorted(known))
        raise RecipeError(f"storage_options: gcsfs has no option {name!r}. {hint}")


class GcsClient:
    """One process's connection. Its coroutines run on `loop`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        token = options.get("token")
        if isinstance(token, str) and token.endswith(".json") and not os.path.exists(token):
            raise AccessError(f"The key file in storage_options is not on this node. {LOGIN}")
        try:
            self._fs = GCSFileSystem(**{**options, "skip_instance_cache": True})
        except Exception as error:  # its text may quote the credentials
            kind = StorageError if is_unreachable(error) else AccessError
            raise kind(
                f"Cannot load credentials for GCS ({type(error).__name__}). {LOGIN}"
            ) from None
        self.loop: asyncio.AbstractEventLoop = self._fs.loop
        self.endpoint: str = self._fs.base.removesuffix("/storage/v1/").rstrip("/")
        self.has_login = self._fs.credentials.credentials is not None
        self.is_refused = False  # then the next client looks for credentials afresh
        self._login = Login(self._fs.credentials.credentials)
        self._secrets = set(_strings(token))
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._read_seconds: deque[float] = deque(maxlen=TIMED_READS)

    async def send(
        self, request: GcsRequest, limits: TimeLimits, warn: Callable[[str], None]
    ) -> GcsReply:
        """Retries with back-off. A stalled try keeps running beside the next; the first wins."""
        async with self._slots:
            is_read = "Range" in request.headers
            stall = read_stall(self._read_seconds, limits.stall) if is_read else limits.stall
            began, pause = time.monotonic(), FIRST_PAUSE
            tries: set[asyncio.Task[GcsReply]] = set()
            progress, rejections = _Progress(), 0
            try:
                while (left := began + limits.deadline - time.monotonic()) > 0:
                    renews = self.has_login and rejections == RENEW_AFTER
                    tries.add(asyncio.create_task(self._try(request, progress, renews)))
                    done = await _first_done(tries, progress, min(stall, left))
                    tries -= done
                    faults = [task.exception() for task in done]
                    for task in done:
                        if not isinstance(task.exception(), PassingFault):
                            if is_read:
                                self._read_seconds.append(time.monotonic() - began)
                            return task.result()
                    reason = str(faults[0]) if faults else "no reply"
                    if faults and isinstance(faults[0], _Rejected):
                        if (rejections := rejections + 1) == GIVE_UP_AFTER:
                            self.is_refused = True
                            raise AccessError(reason)
                        reason = "GCS answered 401"
                    if time.monotonic() - began > WARNING_SECONDS:
                        warn(
                            f"Still trying {request.subject}: {reason}. It gives up after "
                            f"{limits.deadline:g} s, which FEEDS_GCS_DEADLINE sets."
                        )
                    if faults:
                        await asyncio.sleep(min(pause * random.uniform(0.5, 1.5), left))
                        pause = min(2 * pause, LONGEST_PAUSE)
                    else:
                        stall *= 2
            finally:
                for task in tries:
                    task.cancel()
                    task.add_done_callback(lambda task: task.cancelled() or task.exception())
        raise StorageError(
            f"Gave up on {request.subject} after {limits.deadline:g} s: {reason}. Check the "
            "network and the bucket's quota, or set FEEDS_GCS_DEADLINE to wait longer."
        )

    async def _try(self, request: GcsRequest, progress: _Progress, renews: bool) -> GcsReply:
        params = {name: str(value) for name, value in request.params.items() if value is not None}
        if payer := self._fs.requester_pays:
            params["userProject"] = payer if isinstance(payer, str) else self._fs.project
        not_renewed = await self._login.renew() if renews else None
        try:
            headers = {**request.headers, **await self._login.headers()}
        except AccessError:
            self.is_refused = True
            raise
        session = await self._fs._set_session()
        try:
            async with session.request(
                request.method,
                self.endpoint + request.path,
                params=params,
                headers=headers,
                data=progress.sending(request.data) if request.data else None,
                timeout=aiohttp.ClientTimeout(),
                auto_decompress="Range" not in headers,
                read_bufsize=READ_BUFFER,
            ) as response:
                if "Range" in headers and response.ok:
                    _require_plain(request.subject, response.headers)
                body = await progress.receive(response.content, request)
                reply = GcsReply(response.status, response.headers, body)
        except aiohttp.InvalidURL:
            raise AccessError("The GCS endpoint is not a URL such as http://host:port.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise PassingFault(f"the connection failed ({type(error).__name__})") from None
        if reply.status in PASSING_STATUSES:
            raise PassingFault(f"GCS answered {reply.status}")
        if reply.status == 401 and isinstance(not_renewed, PassingFault):
            raise PassingFault(str(not_renewed))
        if reply.status >= 300 and reply.status not in (404, 412, 416):
            raise self._refusal(request, reply, headers.get("authorization", ""))
        if reply.status == 206 and len(reply.body) < _promised_bytes(reply):
            raise PassingFault("a reply was cut short")
        return reply

    def _refusal(self, request: GcsRequest, reply: GcsReply, authorization: str) -> Exception:
        message = ""
        with suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(reply.body)["error"]["message"])
        if reply.status == 400 and request.data and "crc32c" in message.lower():
            return PassingFault("the upload was damaged on its way")
        for secret in filter(None, {*self._secrets, authorization.rpartition(" ")[2]}):
            message = message.replace(secret, "...")
        if "requester pays" in message.lower():
            remedy = 'Pass storage_options={"requester_pays": "PROJECT"}; that project is billed.'
        elif reply.status not in (401, 403):
            remedy = "Check the URL and storage_options."
        elif not authorization:
            remedy = f"The request had no credentials. {LOGIN}"
        elif reply.status == 401:
            remedy = f"The credentials were not accepted. {LOGIN}"
        else:
            role = "objectViewer" if request.method == "GET" else "objectUser"
            remedy = f"The account lacks permission: grant it roles/storage.{role}. {LOGIN}"
        text = f"GCS answered {reply.status} for {request.subject}: {message[:300]!r}. {remedy}"
        if reply.status == 401 and (authorization or "invalid credentials" in message.lower()):
            return _Rejected(text)
        self.is_refused |= reply.status in (401, 403)
        return AccessError(text)


def _require_plain(subject: str, headers: Mapping[str, str]) -> None:
    """GCS answers a range of an encoded object with part of the packed bytes, or all unpacked."""
    for name in ("x-goog-stored-content-encoding", "Content-Encoding"):
        if (encoding := headers.get(name, "identity")) != "identity":
            raise AccessError(
                f"{subject} is stored with Content-Encoding {encoding!r}, so GCS cannot send parts "
                "of it. Upload it again without that, as `gcloud storage cp` does by default."
            )


def read_stall(recent_seconds: Sequence[float], longest: float) -> float:
    """How long a read may be silent. Pools come in order, so a straggler holds up every rank."""
    if len(recent_seconds) < TIMED_READS // 4:
        return longest
    return min(max(STRAGGLER_FACTOR * statistics.median(recent_seconds), SHORTEST_STALL), longest)


async def _first_done(
    tries: set[asyncio.Task[GcsReply]], progress: _Progress, stall: float
) -> set[asyncio.Task[GcsReply]]:
    """The tries that ended; none if they have all stalled."""
    while True:
        before = progress.nbytes
        done, _ = await asyncio.wait(tries, timeout=stall, return_when=asyncio.FIRST_COMPLETED)
        if done or progress.nbytes - before < STALLED_BYTES_PER_SECOND * stall:
            return done


def _promised_bytes(reply: GcsReply) -> int:
    span = re.match(r"bytes (\d+)-(\d+)/", reply.headers.get("Content-Range", ""))
    return int(span[2]) + 1 - int(span[1]) if span else 0


def _strings(token: object) -> Iterator[str]:
    for value in token.values() if isinstance(token, Mapping) else [token]:
        if isinstance(value, str) and len(value) > len("google_default"):
            yield value


def _seconds(variable: str, default: float) -> float:
    with suppress(ValueError):
        if 0.001 <= (seconds := float(os.environ.get(variable) or default)) < math.inf:
            return seconds
    raise RecipeError(f"{variable} must be a number of seconds, not {os.environ[variable]!r}.")
