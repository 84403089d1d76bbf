"""The checks that come before every route, including those that others add."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelbench_env.scorers.service.access import TOKEN_VARIABLE, is_loopback

MAX_REQUEST_BYTES = 8 << 20

_TOO_LARGE = f"The request is over {MAX_REQUEST_BYTES >> 20} MiB."


class AccessGuard:
    def __init__(self, app: ASGIApp, token: str | None, behind_proxy: bool) -> None:
        self._app, self._token, self._behind_proxy = app, token, behind_proxy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:  # a chunked body states no length
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_REQUEST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        if scope["type"] == "lifespan" or not (refusal := self._refusal(Headers(scope=scope))):
            await self._app(scope, counted, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if self._token:
            scheme, _, offered = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(offered.strip().encode(), self._token.encode()):
                detail = f"Send the service's {TOKEN_VARIABLE} as a bearer token."
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        elif not self._behind_proxy and not _from_this_machine(headers):
            detail = f"Without {TOKEN_VARIABLE}, the service answers only as localhost, and not to web pages."
            return JSONResponse({"detail": detail}, 403)
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > MAX_REQUEST_BYTES:
            return JSONResponse({"detail": _TOO_LARGE}, 413)
        return None


def _from_this_machine(headers: Headers) -> bool:
    """Any page in a local browser can reach loopback, but it cannot choose these two headers."""
    try:
        urls = (f"//{headers.get('host', '')}", headers.get("origin", "//localhost"))
        return all(is_loopback(urlsplit(url).hostname or "") for url in urls)
    except ValueError:
        return False
