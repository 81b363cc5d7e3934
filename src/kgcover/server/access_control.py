"""Middleware for all routes: origin checks, authentication, body size limit, security headers."""

import hmac
import re
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kgcover.common.loopback import is_local_same_origin

MAX_BODY_BYTES = 2**20
SESSION_COOKIE_NAME = "kgcover_session"
# Paths that need no token: the static pages, which contain no data, and the health checks.
PUBLIC_PATH_PATTERN = re.compile(r"/|/static/\w+\.\w+|/api/health|/api/ready")
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
# Report pages use inline scripts, so they need a less strict policy.
REPORT_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
)


def derive_session_key(token: str) -> str:
    """Return the cookie value that a browser stores instead of `token`."""
    return hmac.new(token.encode(), b"session", "sha256").hexdigest()


def _matches_secret(provided: str, secret: str) -> bool:
    """Compare the header value `provided` with `secret` in constant time."""
    return hmac.compare_digest(provided.encode("latin-1", "replace"), secret.encode())


@dataclass(frozen=True)
class SecurityMiddleware:
    """Rejects cross-site, unauthenticated and oversized requests, and sets security headers.

    If `token` is None, the Host header must be a loopback name. Otherwise any host name is allowed,
    and all paths except those in PUBLIC_PATH_PATTERN require the token or the session cookie.
    """

    app: ASGIApp
    token: str | None

    def _is_allowed_origin(self, headers: Headers) -> bool:
        if (
            headers.get("sec-fetch-site") == "cross-site"
            and headers.get("sec-fetch-mode") != "navigate"
        ):
            return False
        if not self.token:
            return is_local_same_origin(headers)
        host = headers.get("host", "")
        return headers.get("origin") in (None, f"http://{host}", f"https://{host}")

    def _is_authenticated(self, headers: Headers) -> bool:
        if not self.token:
            return True
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        session_key = cookie_parser(headers.get("cookie", "")).get(SESSION_COOKIE_NAME, "")
        has_valid_bearer = scheme.lower() == "bearer" and _matches_secret(
            credentials.strip(), self.token
        )
        return has_valid_bearer or _matches_secret(session_key, derive_session_key(self.token))

    def _check_request(self, path: str, headers: Headers) -> JSONResponse | None:
        """Return a 403, 401 or 413 response if the request must be rejected, and None otherwise."""
        content_length = headers.get("content-length", "0")
        if not self._is_allowed_origin(headers):
            return JSONResponse({"error": "Cross-site request or disallowed Host header."}, 403)
        if not (PUBLIC_PATH_PATTERN.fullmatch(path) or self._is_authenticated(headers)):
            error = "Send the server's token, as `Authorization: Bearer TOKEN`."
            return JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})
        if content_length.isdecimal() and int(content_length) > MAX_BODY_BYTES:
            return _make_too_large_response()
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                is_report = scope["path"].startswith("/report/")
                headers["Content-Security-Policy"] = (
                    REPORT_CONTENT_SECURITY_POLICY if is_report else CONTENT_SECURITY_POLICY
                )
                headers["X-Content-Type-Options"] = "nosniff"
                headers["Cache-Control"] = "no-cache, private"
            await send(message)

        if error_response := self._check_request(scope["path"], Headers(scope=scope)):
            return await error_response(scope, receive, send_with_security_headers)
        # A chunked body has no Content-Length, so buffer it and enforce the limit while reading.
        body = bytearray()
        message: Message = {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if len(body) > MAX_BODY_BYTES:
                return await _make_too_large_response()(scope, receive, send_with_security_headers)
        is_body_delivered = False

        async def receive_buffered() -> Message:
            nonlocal is_body_delivered
            if is_body_delivered:
                return await receive()
            is_body_delivered = True
            return {"type": "http.request", "body": bytes(body)}

        return await self.app(scope, receive_buffered, send_with_security_headers)


def _make_too_large_response() -> JSONResponse:
    return JSONResponse(
        {"error": f"The request body must be at most {MAX_BODY_BYTES:,} bytes."}, 413
    )
