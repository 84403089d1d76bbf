"""Keeps out callers without the token, and web pages."""

import base64
import contextlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kernelbench_env.scorers.service.access import TOKEN_VARIABLE, is_loopback


class AccessGuard:
    """The checks that come before every route, including those that others add."""

    def __init__(self, app: ASGIApp, token: str | None, behind_proxy: bool) -> None:
        self._app, self._token, self._behind_proxy = app, token, behind_proxy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (refusal := self._refusal(Headers(scope=scope))):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if self._token:
            if not hmac.compare_digest(_offered_token(headers), self._token.encode()):
                detail = f"Send the service's {TOKEN_VARIABLE} as a bearer token."
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        elif not self._behind_proxy and not _from_this_machine(headers):
            detail = f"Without {TOKEN_VARIABLE}, the service answers only as localhost, and not to web pages."
            return JSONResponse({"detail": detail}, 403)
        return None


def _offered_token(headers: Headers) -> bytes:
    """A client that cannot set a header can still put a password in the URL, which is sent as Basic."""
    scheme, _, offered = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(offered).partition(b":")[2]
    return offered.strip().encode() if scheme.lower() == "bearer" else b""


def _from_this_machine(headers: Headers) -> bool:
    """Any page in a local browser can reach loopback, but it cannot choose these two headers."""
    try:
        urls = (f"//{headers.get('host', '')}", headers.get("origin", "//localhost"))
        return all(is_loopback(urlsplit(url).hostname or "") for url in urls)
    except ValueError:
        return False
