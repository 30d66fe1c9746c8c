"""Access tokens for GCS, renewed before they are needed."""

import asyncio
import time
from datetime import UTC, datetime
from typing import Any

import google.auth.exceptions
import google.auth.transport.requests

from feeds.storage.base import AccessError

PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
EARLY_SECONDS = 300  # before a token ends, it is renewed while requests go on using it
LAST_SECONDS = 10  # before it ends, requests wait for the next
SECONDS_BETWEEN_RENEWALS = 5
LOGIN = (
    "Log in with `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or "
    'pass storage_options={"token": ...}. Every node needs the credentials.'
)


class PassingFault(Exception):
    """A try failed, and the next may not. Its text is safe to show."""


class Login:
    """google-auth's credentials, or None for anonymous requests. It lives on one event loop."""

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials
        self._renewal: asyncio.Future[Exception | None] | None = None
        self._next_renewal = 0.0

    async def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        if (credentials := self._credentials) is None:
            return headers
        left = _seconds_left(credentials)
        if left < LAST_SECONDS:
            if failure := await self.renew():
                raise type(failure)(str(failure))  # each waiter gets a traceback of its own
        elif left < EARLY_SECONDS and time.monotonic() > self._next_renewal:
            self.renew()
        credentials.apply(headers)
        return headers

    def renew(self) -> asyncio.Future[Exception | None]:
        """Starts a renewal, or joins the one under way. Its result is what went wrong."""
        if self._renewal is None or self._renewal.done():
            self._next_renewal = time.monotonic() + SECONDS_BETWEEN_RENEWALS
            self._renewal = asyncio.ensure_future(asyncio.to_thread(_refresh, self._credentials))
        return asyncio.shield(self._renewal)


def is_unreachable(error: BaseException | None) -> bool:
    """On GCE and GKE, google-auth wraps a failed connection in the error for bad credentials."""
    while error and not isinstance(error, google.auth.exceptions.TransportError):
        error = error.__cause__
    return error is not None


def _seconds_left(credentials: Any) -> float:
    if credentials.token is None or credentials.expiry is None:
        return float("inf") if credentials.valid else 0
    return float((credentials.expiry.replace(tzinfo=UTC) - datetime.now(UTC)).total_seconds())


def _refresh(credentials: Any) -> Exception | None:
    request, statuses = google.auth.transport.requests.Request(), [0]
    request.session.hooks["response"].append(lambda reply, **_: statuses.append(reply.status_code))
    try:
        credentials.refresh(request)
    except Exception as error:  # its text may quote the credentials
        if statuses[-1] in PASSING_STATUSES or getattr(error, "retryable", False):
            return PassingFault("the server that renews credentials failed")
        if statuses[-1] < 400 and is_unreachable(error):
            return PassingFault("the server that renews credentials cannot be reached")
        return AccessError(
            f"The GCS credentials have expired or are invalid ({type(error).__name__}). {LOGIN}"
        )
    return None
