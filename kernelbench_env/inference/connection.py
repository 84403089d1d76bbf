"""HTTP to one inference server. Sorts its failures, and keeps the API key out of their messages."""

import asyncio
import email.utils
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import openai

from kernelbench_env.errors import HostError
from kernelbench_env.inference.policy import SamplingError
from kernelbench_env.scorers.service.access import is_loopback
from kernelbench_env.settings.inference import DEFAULT_URL, ServerSettings
from kernelbench_env.settings.keys import masked
from kernelbench_env.settings.urls import without_credentials

_BUSY = (408, 499, 502, 503, 504, 529)
_RATE_LIMIT = re.compile(r"rate.?limit|too.?many.?requests|resource.?exhausted", re.IGNORECASE)
_CONNECT_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 3600.0


class OutageError(Exception):
    """The server is down or busy. The same request may work later."""


class RateLimitError(OutageError):
    """The server is up, and asks for fewer requests."""


class RequestTimeoutError(OutageError):
    """The server may have stalled, or this request may always take too long."""


class ServerFaultError(SamplingError):
    """A 500, or a timeout while it answers others: the server may be dying, or may fail on this request every time."""


class NotFoundError(SamplingError):
    """The server has no such route or model."""


class RefusedKeyError(HostError):
    """A 401."""


def base_and_key(settings: ServerSettings) -> tuple[str, str]:
    """As an OpenAI client takes them."""
    url = settings.base_url or DEFAULT_URL
    key = settings.api_key.get_secret_value() if settings.api_key else os.getenv("OPENAI_API_KEY", "").strip()
    return url if urlsplit(url).path else f"{url}/v1", key or "none"


class Connection:
    def __init__(self, settings: ServerSettings) -> None:
        self._base, self._key = base_and_key(settings)
        self.url = without_credentials(self._base)
        # A proxy from the environment would look for a loopback server on its own machine.
        http = openai.DefaultAsyncHttpxClient(trust_env=not is_loopback(urlsplit(self._base).hostname or ""))
        self._client = openai.AsyncOpenAI(base_url=self._base, api_key=self._key, max_retries=0, http_client=http)
        self._paused_until = 0.0

    async def close(self) -> None:
        await self._client.close()

    async def call(self, path: str, body: dict[str, Any] | None, seconds: float) -> Any:
        """POSTs the body, or GETs without one. A `Retry-After` holds back every request, not only the one it met."""
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        url = (self._base.removesuffix("/v1") if path == "/generate" else self._base) + path
        options: Any = {"timeout": openai.Timeout(seconds, connect=_CONNECT_SECONDS)}
        with_headers = openai.AsyncAPIResponse[object]
        try:
            if body is None:
                reply = await self._client.get(url, cast_to=with_headers, options=options)
            else:
                reply = await self._client.post(url, body=body, cast_to=with_headers, options=options)
            answer = await reply.parse()
        except openai.APITimeoutError:
            raise RequestTimeoutError("the request timed out") from None
        except openai.APIConnectionError as error:
            raise OutageError(self._safe(str(error.__cause__ or "") or "the connection failed")) from None
        except openai.APIStatusError as error:
            raise self._sort(error.status_code, error.response.text, self._pause(error.response.headers)) from None
        except ValueError:
            raise SamplingError("the answer is not JSON") from None
        if failure := _error_inside(answer):
            pause = self._pause(reply.headers)
            raise self._sort(_status_of(failure), json.dumps(failure), pause, label="an error inside HTTP 200:")
        return answer

    def _pause(self, headers: Mapping[str, str]) -> float:
        seconds = _seconds(headers.get("retry-after", ""))
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        return seconds

    def _sort(self, status: int, text: str, pause: float, label: str = "") -> Exception:
        message = f"{label or f'HTTP {status}'} {self._safe(text)}"
        if status == 401:
            # The body is left out: some servers quote part of the key in it.
            return RefusedKeyError(
                f"The inference server at {self.url} refused the API key (HTTP 401). "
                "Set $OPENAI_API_KEY or --openai.api_key."
            )
        if "insufficient_quota" in text or (status == 402 and not pause):
            return HostError(
                f"The account at {self.url} is out of credit: {message}\n"
                "Once it is topped up, the same command with the same --env.run_dir goes on."
            )
        if status in (402, 429):
            return RateLimitError(message + (f" (asked to wait {pause:.0f} s)" if pause else ""))
        if status in _BUSY:
            return OutageError(message)
        if status >= 500:
            return ServerFaultError(message)
        return NotFoundError(message) if status in (404, 405) else SamplingError(message)

    def _safe(self, text: str) -> str:
        return " ".join(masked(without_credentials(text[:2000]), [self._key]).split())[:300]


def _error_inside(answer: Any) -> Any:
    """Gateways send their status line before the model has answered, so they report its failure in the body."""
    if not isinstance(answer, dict):
        return None
    choices = answer.get("choices")
    for part in (answer, *(choices if isinstance(choices, list) else ())):
        if isinstance(part, dict) and (part.get("error") or part.get("finish_reason") == "error"):
            return part.get("error") or "the completion ended in an error"
    return None


def _status_of(failure: Any) -> int:
    """The status that an error inside a 200 stands for."""
    codes = (
        [str(failure.get(key)) for key in ("code", "type", "status")] if isinstance(failure, dict) else [str(failure)]
    )
    if number := next((code for code in codes if code in ("400", "401", "402", "403", "429")), None):
        return int(number)
    # The model had begun, so anything else may be the prompt's doing, and each try may be billed: it is no outage.
    return 429 if any(map(_RATE_LIMIT.search, codes)) else 500


def _seconds(retry_after: str) -> float:
    """The header is a number of seconds, or a date."""
    seconds = 0.0
    with suppress(ValueError):
        seconds = email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(retry_after)
    return min(max(0.0, seconds), _LONGEST_PAUSE_SECONDS)
