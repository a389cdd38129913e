"""What every request passes before it reaches the API: who may ask, and how much."""

import asyncio
import ipaddress
import traceback

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flax_transformer.errors import note

MOST_BYTES = 2_000_000  # in a request's body
MOST_REQUESTS = 64  # that are being translated or wait for their turn
READ_SECONDS = 60  # for the next part of a body
TOO_LARGE = f"Invalid request: it exceeds the limit of {MOST_BYTES:,} bytes"


def refusal(error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 400)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """A server that is `local` answers only to this machine's names, and to its own page."""

    def __init__(self, app: ASGIApp, local: bool) -> None:
        self.app, self.local, self.in_hand = app, local, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        uses_model = scope["method"] == "POST" or scope["path"] == "/explain"
        if self.local and _is_foreign(headers):
            problem = HTTPException(403, "This server answers only to localhost and its own page")
        elif int(headers.get("content-length", 0)) > MOST_BYTES:
            problem = HTTPException(413, TOO_LARGE)
        elif uses_model and self.in_hand >= MOST_REQUESTS:
            waiting = f"Slowdown: {MOST_REQUESTS} requests are waiting"
            problem = HTTPException(429, waiting, {"Retry-After": "1"})
        else:
            self.in_hand += 1
            try:
                return await self.app(scope, _limited(receive), send)
            except Exception as error:
                # The error's message could quote the user's text, so it stays out of the log.
                note("".join(traceback.format_tb(error.__traceback__)) + type(error).__name__)
                problem = HTTPException(500, "Cannot translate text")
            finally:
                self.in_hand -= 1
        await refusal(problem)(scope, receive, send)


def _is_foreign(headers: Headers) -> bool:
    """Any web page can make a browser call localhost, or point a name of its own at it."""
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return not is_loopback(name) or headers.get("origin") not in (None, f"http://{host}")


def _limited(receive: Receive) -> Receive:
    """A body that comes in chunks declares no length, so count it as it arrives."""
    size = 0

    async def limited() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout(READ_SECONDS):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, "Invalid request: its body did not arrive") from None
        size += len(message.get("body", b""))
        if size > MOST_BYTES:
            raise HTTPException(413, TOO_LARGE)
        return message

    return limited
