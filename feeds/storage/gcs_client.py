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
import threading
import time
import warnings
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import google.auth.exceptions
from gcsfs.core import GCSFileSystem  # the class that gcsfs exports also opens gRPC channels
from gcsfs.retry import HttpError, NonRetryableError

from feeds.core.errors import FeedWarning, RecipeError, StorageError, nearest_names
from feeds.storage.base import AccessError

PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 8.0
STALLED_BYTES_PER_SECOND = 16 << 10
STRAGGLER_FACTOR = 5  # times what the last reads took
SHORTEST_STALL = 0.4
TIMED_READS = 32
UPLOAD_BLOCK = 64 << 10
WARNING_SECONDS = 15
IN_FLIGHT = 48  # below the session's 100 connections, so that repeats of stalled requests get one
READ_BUFFER = 4 << 20
LOGIN = (
    "Log in with `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or "
    'pass storage_options={"token": ...}. Every node needs the credentials.'
)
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
    data: memoryview | None = None


class GcsReply(NamedTuple):
    status: int  # a success, 404, 412 or 416
    headers: Mapping[str, str]
    body: bytes


class _PassingFault(Exception):
    """Its text is safe to show."""


class _Progress:
    """The bytes that a request's tries have moved, which tell a slow link from a stall."""

    nbytes = 0

    async def sending(self, data: memoryview) -> AsyncIterator[memoryview]:
        for start in range(0, len(data), UPLOAD_BLOCK):
            yield data[start : start + UPLOAD_BLOCK]
            self.nbytes += UPLOAD_BLOCK

    async def receive(self, content: aiohttp.StreamReader) -> bytes:
        pieces = []
        async for piece, _ in content.iter_chunks():
            pieces.append(piece)
            self.nbytes += len(piece)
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
            raise AccessError(
                f"Cannot load credentials for GCS ({type(error).__name__}). {LOGIN}"
            ) from None
        self.loop: asyncio.AbstractEventLoop = self._fs.loop
        self.endpoint: str = self._fs.base.removesuffix("/storage/v1/").rstrip("/")
        self._secrets = set(_strings(token))
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._warned = threading.Event()
        self._read_seconds: deque[float] = deque(maxlen=TIMED_READS)

    async def send(self, request: GcsRequest, limits: TimeLimits) -> GcsReply:
        """Retries with back-off. A stalled try keeps running beside the next; the first wins."""
        async with self._slots:
            is_read = "Range" in request.headers
            stall = read_stall(self._read_seconds, limits.stall) if is_read else limits.stall
            began, pause = time.monotonic(), FIRST_PAUSE
            tries: set[asyncio.Task[GcsReply]] = set()
            progress = _Progress()
            try:
                while (left := began + limits.deadline - time.monotonic()) > 0:
                    tries.add(asyncio.create_task(self._try(request, progress)))
                    done = await _first_done(tries, progress, min(stall, left))
                    tries -= done
                    faults = [task.exception() for task in done]
                    for task in done:
                        if not isinstance(task.exception(), _PassingFault):
                            if is_read:
                                self._read_seconds.append(time.monotonic() - began)
                            return task.result()
                    reason = str(faults[0]) if faults else "no reply"
                    if time.monotonic() - began > WARNING_SECONDS:
                        self._warn(request, reason)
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

    async def _try(self, request: GcsRequest, progress: _Progress) -> GcsReply:
        params = {name: str(value) for name, value in request.params.items() if value is not None}
        if payer := self._fs.requester_pays:
            params["userProject"] = payer if isinstance(payer, str) else self._fs.project
        headers = {**request.headers, **await self._authorization()}
        session = await self._fs._set_session()
        try:
            async with session.request(
                request.method,
                self.endpoint + request.path,
                params=params,
                headers=headers,
                data=None if request.data is None else progress.sending(request.data),
                timeout=aiohttp.ClientTimeout(),
                read_bufsize=READ_BUFFER,
            ) as response:
                body = await progress.receive(response.content)
                reply = GcsReply(response.status, response.headers, body)
        except aiohttp.InvalidURL:
            raise AccessError("The GCS endpoint is not a URL such as http://host:port.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _PassingFault(f"the connection failed ({type(error).__name__})") from None
        if reply.status in PASSING_STATUSES:
            raise _PassingFault(f"GCS answered {reply.status}")
        if reply.status >= 300 and reply.status not in (404, 412, 416):
            raise self._refusal(request, reply, headers.get("authorization", ""))
        if reply.status == 206 and len(reply.body) < _promised_bytes(reply):
            raise _PassingFault("a reply was cut short")
        return reply

    async def _authorization(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        if self._fs.credentials.credentials is None:
            return headers
        try:
            await asyncio.to_thread(self._fs.credentials.apply, headers)  # it may fetch a token
        except google.auth.exceptions.TransportError:
            raise _PassingFault("the server that renews credentials cannot be reached") from None
        except (HttpError, NonRetryableError, google.auth.exceptions.GoogleAuthError) as error:
            if getattr(error.__cause__, "retryable", False):
                raise _PassingFault("the server that renews credentials failed") from None
            raise AccessError(f"The GCS credentials have expired or are invalid. {LOGIN}") from None
        return headers

    def _refusal(self, request: GcsRequest, reply: GcsReply, authorization: str) -> AccessError:
        message = ""
        with suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(reply.body)["error"]["message"])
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
        return AccessError(
            f"GCS answered {reply.status} for {request.subject}: {message[:300]!r}. {remedy}"
        )

    def _warn(self, request: GcsRequest, reason: str) -> None:
        if not self._warned.is_set():
            self._warned.set()
            with suppress(FeedWarning):  # even where warnings are errors, the request goes on
                text = f"Still trying {request.subject}: {reason}."
                warnings.warn(text, FeedWarning, stacklevel=1)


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
