"""Completions from inference servers.

At start-up a server must answer, and any failure is the user's to hear about. After that an outage is waited out for
as long as it lasts, because trainers restart the server to load new weights. Where there are several servers, the
waiting goes round them, so that one which is gone for good holds nothing up.
"""

import asyncio
import contextlib
import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import tenacity

from kernelbench_env.errors import HostError
from kernelbench_env.rollout.apis import APIS, Api, Choice, SamplingRequest
from kernelbench_env.rollout.connection import Connection, OutageError, RequestTimeoutError, ServerFaultError
from kernelbench_env.rollout.policy import Completion, Prompt, Sampling, SamplingError
from kernelbench_env.rollout.tokenizer import BYTES, ChatTokenizer
from kernelbench_env.settings import EnvSettings, ServerSettings
from kernelbench_env.settings.server import DEFAULT_MODEL
from kernelbench_env.tasks import run_all

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 30.0
_PROBE_SECONDS = 120.0
_PROBE_TOKENS = 16
_FAULT_ATTEMPTS = 4
_OUTAGES_BEFORE_MOVING = 4


class InferenceServer:
    def __init__(self, server: ServerSettings, settings: EnvSettings) -> None:
        self.connection = Connection(server)
        self.model = server.model_name or DEFAULT_MODEL
        self.weights = self.model
        self.context_tokens: int | None = None
        self.in_flight = 0
        self.down = False
        self._server = server
        self._settings = settings
        self._listed: list[str] = []
        self._per_request = 1 if server.n_kwarg_is_ignored else min(server.max_n_completions, settings.group_size)
        self._slots = asyncio.Semaphore(server.num_max_requests_at_once)

    async def identify(self) -> None:
        """Learns the model's name, where its weights came from and its context, if the server lists them."""
        try:
            listing = await self.connection.call("/models", None, min(_LISTING_SECONDS, self._server.timeout))
            cards: dict[str, Any] = {card["id"]: card for card in listing["data"]}
        except OutageError as error:
            raise self._unreachable(error) from None
        except (SamplingError, KeyError, TypeError):
            return  # the example trainer's server lists nothing
        self._listed = list(cards)
        if self._server.model_name is None and len(cards) == 1:
            self.model = self._listed[0]
        card = cards.get(self.model, {})
        self.weights = cards.get(card.get("parent"), card).get("root") or self.model
        self.context_tokens = card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx")

    async def choose_api(self, tokenizer: ChatTokenizer) -> str:
        """Settles on the first API that answers a short request, and returns its name."""
        self._tokenizer = tokenizer
        refusals: dict[str, str] = {}
        for api in APIS:
            if self._server.api not in ("auto", api.name):
                continue
            try:
                await self._probe(api)
            except OutageError as error:
                raise self._unreachable(error) from None
            except SamplingError as error:
                refusals.setdefault(api.path, str(error))
            else:
                self._api = api
                return api.name
        lines = [f"The inference server at {self.connection.url} gave no completion for the model {self.model}."]
        lines += [f"  {path}: {reason}" for path, reason in refusals.items()]
        if self._listed and self.model not in self._listed:
            lines.append(f"Set --openai.model_name to one that it serves: {', '.join(self._listed[:10])}")
        raise HostError("\n".join(lines))

    async def sample(
        self, prompt: Prompt, count: int, sampling: Sampling, max_outages: float = math.inf
    ) -> list[Completion]:
        """Raises OutageError once a request has met `max_outages` of them."""
        size = 1 if sampling.temperature == 0 else self._per_request  # vLLM refuses n > 1 when greedy
        choices: list[Choice] = []
        self.in_flight += count
        try:
            while (missing := count - len(choices)) > 0:  # some servers ignore n
                sizes = [min(size, missing - start) for start in range(0, missing, size)]
                requests = [SamplingRequest(self.model, prompt, n, sampling, self._settings) for n in sizes]
                for batch in await run_all(self._ask_patiently(request, max_outages) for request in requests):
                    choices += batch
        finally:
            self.in_flight -= count
        return [self._completion(prompt, choice) for choice in choices[:count]]

    def _completion(self, prompt: Prompt, choice: Choice) -> Completion:
        cut_off = choice.finish_reason == "length"
        if choice.exact:
            completion = self._tokenizer.from_tokens(prompt, *choice.exact, cut_off)
            # llama.cpp reports only the last id of a character that takes several tokens.
            if any(not c.isascii() and c.isprintable() for c in set(choice.text) - set(completion.text) - {"\ufffd"}):
                raise SamplingError("its token ids leave out part of the text")
            return completion
        opening = "" if "<think>" in choice.text or not (cut_off or "</think>" in choice.text) else prompt.opening
        return self._tokenizer.from_text(prompt, opening + choice.text, cut_off)

    async def _probe(self, api: Api) -> None:
        choices = await self._greet(api)
        if choices[0].exact and not self._spells(choices[0].exact[0], choices[0].text):
            if self._tokenizer.name == BYTES:
                raise SamplingError(f"its token ids are not those of the `{BYTES}` tokenizer")
            raise HostError(
                f"The token ids from {self.connection.url} do not spell its text under the tokenizer "
                f"{self._tokenizer.name}. Set --env.tokenizer_name to that of the model being served."
            )
        if self._per_request > 1:
            batch, self._per_request = self._per_request, 1
            with contextlib.suppress(SamplingError):  # a server may refuse n > 1
                self._per_request = min(batch, len(await self._greet(api, batch)))

    async def _greet(self, api: Api, count: int = 1) -> list[Choice]:
        """A request that any working server answers at once."""
        prompt = self._tokenizer.prompt("", [{"role": "user", "content": "Say hello."}])
        sampling = Sampling(_PROBE_TOKENS, self._settings.temperature, self._settings.top_p)
        request = SamplingRequest(self.model, prompt, count, sampling, self._settings)
        return await self._ask(api, request, min(_PROBE_SECONDS, self._server.timeout))

    def _spells(self, tokens: list[int], text: str) -> bool:
        """Compares letters and digits only, since servers differ on spaces, special tokens and split characters."""
        readings = (text, self._tokenizer.decode(tokens), self._tokenizer.decode(tokens, skip_special=True))
        said, *ours = (re.sub(r"[^A-Za-z0-9]", "", reading) for reading in readings)
        return any(said in reading for reading in ours)

    async def _ask(self, api: Api, request: SamplingRequest, seconds: float) -> list[Choice]:
        async with self._slots:
            answer = await self.connection.call(api.path, api.body(request), seconds)
        try:
            choices = api.choices(answer)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise SamplingError(f"the answer is not in the expected form ({error!r})") from None
        if not choices:
            raise SamplingError("the answer holds no completion")
        if any(choice.finish_reason == "abort" for choice in choices):
            raise OutageError("the server aborted the request")
        return choices

    async def _ask_once(self, request: SamplingRequest) -> list[Choice]:
        """A timeout is an outage only if the server does not answer a short request either."""
        try:
            return await self._ask(self._api, request, self._server.timeout)
        except RequestTimeoutError as timeout:
            try:
                await self._greet(self._api)
            except (OutageError, SamplingError):
                raise timeout from None
        raise ServerFaultError(
            f"the request took over {self._server.timeout:g} s, though the server answers. Raise --openai.timeout."
        )

    async def _ask_patiently(self, request: SamplingRequest, max_outages: float) -> list[Choice]:
        faults = outages = 0

        def worth_retrying(error: BaseException) -> bool:
            nonlocal faults, outages
            faults += isinstance(error, ServerFaultError)
            outages += isinstance(error, OutageError)
            hopeful = faults < _FAULT_ATTEMPTS and outages < max_outages
            return hopeful and isinstance(error, OutageError | ServerFaultError)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(worth_retrying),
            wait=tenacity.wait_exponential(multiplier=0.25, max=10),
            before_sleep=self._note_outage,
        )
        choices: list[Choice] = await retrying(self._ask_once, request)
        if self.down:
            self.down = False
            logger.info("The inference server at %s is back.", self.connection.url)
        return choices

    def _note_outage(self, state: tenacity.RetryCallState) -> None:
        if not self.down:
            reason = state.outcome and state.outcome.exception()
            logger.warning("Waiting for the inference server at %s: %s", self.connection.url, reason)
        self.down = True

    def _unreachable(self, error: OutageError) -> HostError:
        return HostError(
            f"The inference server at {self.connection.url} does not answer: {error}\n"
            "Start it and let it load, or set --openai.base_url. `process --config quickstart` needs no server."
        )


class ServerPool:
    """Sends each group to the least busy server that is up, and on to the next if that one stays down."""

    def __init__(self, servers: Sequence[InferenceServer]) -> None:
        self._servers = servers
        self.context_tokens = min((s.context_tokens for s in servers if s.context_tokens), default=None)

    async def sample(self, prompt: Prompt, count: int, sampling: Sampling) -> list[Completion]:
        servers = self._servers
        max_outages = _OUTAGES_BEFORE_MOVING if len(servers) > 1 else math.inf
        # A server that is down still gets one request at a time, which is what notices its return.
        server = min(servers, key=lambda s: (s.down and s.in_flight > 0, s.in_flight))
        while True:
            with contextlib.suppress(OutageError):
                return await server.sample(prompt, count, sampling, max_outages)
            place = servers.index(server)
            # Those that are down are tried in turn, since any of them may be back.
            others = [*servers[place + 1 :], *servers[:place]]
            server = min(others, key=lambda s: math.inf if s.down else s.in_flight)
