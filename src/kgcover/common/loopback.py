"""Restrict a loopback server to local programs and same-origin browser requests."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")


def is_local_same_origin(headers: Headers) -> bool:
    """Return whether Host is a loopback name, and Origin is either absent or the same as Host.

    The Origin check rejects cross-site requests, and the Host check rejects DNS rebinding.

    >>> is_local_same_origin(Headers({"host": "localhost:4200", "origin": "http://localhost:4200"}))
    True
    >>> is_local_same_origin(Headers({"host": "localhost:4200", "origin": "http://localhost:8000"}))
    False
    """
    host = headers.get("host", "")
    is_loopback_host = re.sub(r":\d+$", "", host) in LOOPBACK_HOSTS
    is_same_origin = headers.get("origin") in (None, f"http://{host}")
    return is_loopback_host and is_same_origin


@dataclass(frozen=True)
class SameOriginMiddleware:
    """ASGI middleware that rejects HTTP and WebSocket requests that fail `is_local_same_origin`."""

    app: Callable[..., Awaitable[None]]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or is_local_same_origin(Headers(scope=scope)):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            response = PlainTextResponse("Only local, same-origin requests are accepted.", 403)
            await response(scope, receive, send)
