"""HTTP to one inference server. Sorts its failures, and keeps the API key out of their messages."""

import os
from typing import Any
from urllib.parse import urlsplit

import openai

from kernelbench_env.errors import HostError
from kernelbench_env.rollout.policy import SamplingError
from kernelbench_env.settings.server import DEFAULT_URL, ServerSettings
from kernelbench_env.settings.urls import without_credentials

_BUSY = (408, 429, 499, 502, 503, 504)
_CONNECT_SECONDS = 10.0


class OutageError(Exception):
    """The server is down or busy. The same request may work later."""


class RequestTimeoutError(OutageError):
    """The server may have stalled, or this request may always take too long."""


class ServerFaultError(SamplingError):
    """A 500, or a timeout while it answers others: the server may be dying, or may fail on this request every time."""


class Connection:
    def __init__(self, settings: ServerSettings) -> None:
        url = settings.base_url or DEFAULT_URL
        self._base = url if urlsplit(url).path else f"{url}/v1"
        self.url = without_credentials(self._base)
        self._key = settings.api_key.get_secret_value() if settings.api_key else os.getenv("OPENAI_API_KEY", "").strip()
        self._client = openai.AsyncOpenAI(base_url=self._base, api_key=self._key or "none", max_retries=0)

    async def close(self) -> None:
        await self._client.close()

    async def call(self, path: str, body: dict[str, Any] | None, seconds: float) -> Any:
        """POSTs the body, or GETs without one."""
        url = (self._base.removesuffix("/v1") if path == "/generate" else self._base) + path
        options: Any = {"timeout": openai.Timeout(seconds, connect=_CONNECT_SECONDS)}
        try:
            if body is None:
                return await self._client.get(url, cast_to=object, options=options)
            return await self._client.post(url, body=body, cast_to=object, options=options)
        except openai.APITimeoutError:
            raise RequestTimeoutError("the request timed out") from None
        except openai.APIConnectionError as error:
            raise OutageError(self._safe(str(error.__cause__ or "") or "the connection failed")) from None
        except openai.APIStatusError as error:
            raise self._sort(error.status_code, error.response.text) from None
        except ValueError:
            raise SamplingError("the answer is not JSON") from None

    def _sort(self, status: int, text: str) -> Exception:
        message = f"HTTP {status} {self._safe(text)}"
        if status in (401, 403):
            # The body is left out: some servers quote part of the key in it.
            return HostError(
                f"The inference server at {self.url} refused the API key (HTTP {status}). "
                "Set $OPENAI_API_KEY or --openai.api_key."
            )
        if status in _BUSY:
            return OutageError(message)
        return ServerFaultError(message) if status >= 500 else SamplingError(message)

    def _safe(self, text: str) -> str:
        if len(self._key) > 5:  # placeholders such as `x` and `dummy` would blank out ordinary words
            text = text.replace(self._key, "***")
        return " ".join(without_credentials(text).split())[:300]
