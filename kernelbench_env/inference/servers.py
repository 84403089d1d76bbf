"""Completions from inference servers.

At start-up a server must answer, and any failure but a rate limit is the user's to hear about. After that an outage is
waited out for as long as it lasts, because trainers restart the server to load new weights. Where there are several
servers, the waiting goes round them, so that one which is gone for good holds nothing up.
"""

import asyncio
import contextlib
import functools
import logging
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import tenacity

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.inference.connection import (
    Connection,
    NotFoundError,
    OutageError,
    RateLimitError,
    RefusedKeyError,
    RequestTimeoutError,
    ServerFaultError,
)
from kernelbench_env.inference.dialects import APIS, Api, Choice, SamplingRequest
from kernelbench_env.inference.models import Card, Models
from kernelbench_env.inference.policy import Completion, Prompt, Sampling, SamplingError
from kernelbench_env.inference.tokenizer import BYTES, ChatTokenizer
from kernelbench_env.runs.tool_calls import SCHEMAS
from kernelbench_env.settings import EnvSettings, ServerSettings
from kernelbench_env.system.tasks import SharedCalls, run_all

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LISTING_SECONDS = 30.0
_PROBE_SECONDS = 120.0
_PROBE_TOKENS = 16
_FAULT_ATTEMPTS = 4
_OUTAGES_BEFORE_MOVING = 4
_BACK_OFF = tenacity.wait_exponential(multiplier=0.25, max=10)


class InferenceServer:
    def __init__(self, server: ServerSettings, settings: EnvSettings) -> None:
        self.connection = Connection(server)
        self.models = Models(server.model_name, [])
        self.in_flight = 0
        """Completions that are wanted, where `requests` counts what is on the wire."""
        self.requests = 0
        self.down = False
        self._server = server
        self._settings = settings
        self._following = False
        self._listings = SharedCalls[None]()
        self._per_request = 1 if server.n_kwarg_is_ignored else min(server.max_n_completions, settings.group_size)
        self._slots = asyncio.Semaphore(server.num_max_requests_at_once)

    async def identify(self) -> None:
        """Learns the model's name, where its weights came from and its context, if the server lists them."""
        # The example trainer's server lists nothing, and a hosted API's key may be for completions alone.
        try:
            self.models = Models(self._server.model_name, await self._at_start(self._list))
        except SamplingError as error:
            logger.info("Going on without a list of the server's models: %s", error)

    async def load_tokenizer(self, name: str | None) -> ChatTokenizer:
        """By default the model's own."""
        try:
            weights = name or self.models.base.weights
            return await asyncio.to_thread(ChatTokenizer, weights, self._settings.thinking_mode)
        except InputError:
            if not name and (complaint := self.models.complaint()):
                raise HostError(f"The inference server at {self.connection.url} {complaint}") from None
            raise

    async def choose_api(self, tokenizer: ChatTokenizer, sampling: Sampling) -> str:
        """Settles on the first API that answers a greeting under the run's settings, and returns its name."""
        self._tokenizer, self._sampling = tokenizer, sampling
        refusals: list[tuple[Api, SamplingError]] = []
        for api in APIS:
            if self._server.api in ("auto", api.name):
                try:
                    await self._at_start(functools.partial(self._probe, api))
                except SamplingError as error:
                    refusals.append((api, error))
                else:
                    self._api = api
                    return api.name
        raise self._no_api(refusals)

    @property
    def context_tokens(self) -> int | None:
        """None also where nothing here can count them: a chat API's tokens are not bytes."""
        uncounted = self._api.name == "chat" and self._tokenizer.name == BYTES
        return None if uncounted else self.models.base.context_tokens

    async def follow(self, under_way: bool) -> None:
        """From now on, samples the adapter that was loaded last. A trainer that is `under_way` has loaded some."""
        self._following = self._server.follow_adapters and self._api.name == "completions"
        if under_way:
            self.models.adopt()
        await self.refresh()

    async def refresh(self) -> None:
        if self._following:
            with contextlib.suppress(OutageError, SamplingError):  # the next request for completions meets it too
                await self._listings.call(None, self._update_models)

    async def sample(
        self, prompt: Prompt, count: int, sampling: Sampling, max_outages: float = math.inf
    ) -> list[Completion]:
        """Raises OutageError once a request has met `max_outages` of them."""
        size = 1 if sampling.temperature == 0 else self._per_request  # vLLM refuses n > 1 when greedy
        completions: list[Completion] = []
        self.in_flight += count
        try:
            while (missing := count - len(completions)) > 0:  # some servers ignore n
                sizes = [min(size, missing - start) for start in range(0, missing, size)]
                for batch in await run_all(self._ask_patiently(prompt, n, sampling, max_outages) for n in sizes):
                    completions += batch
        finally:
            self.in_flight -= count
        return completions[:count]

    async def open_question(self, temperature: float, top_k: int = 0) -> float | None:
        """The logprob of the first token in answer to a fixed prompt with many answers. None if it cannot be had."""
        prompt = self._tokenizer.prompt("", [{"role": "user", "content": "Say any one word."}])
        if self._api.name == "chat":
            return None
        await self.refresh()
        request = SamplingRequest(self.models.newest, prompt, 1, Sampling(1, temperature, top_k=top_k), self._settings)
        try:
            [choice, *_] = await self._ask(self._api, request, min(_PROBE_SECONDS, self._server.timeout))
        except (OutageError, SamplingError):
            return None
        return choice.exact[1][0] if choice.exact else None

    async def _list(self) -> list[Card]:
        try:
            listing = await self.connection.call("/models", None, min(_LISTING_SECONDS, self._server.timeout))
        except RefusedKeyError as error:  # if the key is wrong, the next request for completions says so
            raise SamplingError(str(error)) from None
        try:
            return [Card.read(card) for card in listing["data"]]
        except (KeyError, TypeError, AttributeError):
            raise SamplingError("the list of models is not in the expected form") from None

    async def _update_models(self) -> None:
        before = self.models.newest
        self.models.update(await self._list())
        if (now := self.models.newest) == before:
            return
        if self.models.serves(before):
            logger.info("Sampling %s from %s.", now, self.connection.url)
        else:
            logger.warning("%s no longer has the adapter %s. Sampling %s.", self.connection.url, before, now)

    async def _at_start(self, work: Callable[[], Awaitable[T]]) -> T:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(RateLimitError),
            wait=_BACK_OFF,
            stop=tenacity.stop_after_delay(self._server.timeout),
            before_sleep=self._note_outage,
            reraise=True,
        )
        try:
            async for attempt in retrying:
                with attempt:
                    result = await work()
        except OutageError as error:
            raise HostError(
                f"The inference server at {self.connection.url} does not answer: {error}\n"
                "Start it and let it load, or set --openai.base_url. `process --config quickstart` needs no server."
            ) from None
        self.down = False
        return result

    def _no_api(self, refusals: list[tuple[Api, SamplingError]]) -> HostError:
        """A route that is missing, or a field that only vLLM knows, would hide the refusal that matters."""
        telling = [(api, error) for api, error in refusals if not isinstance(error, NotFoundError)]
        shown = [(api, error) for api, error in telling if api.hosted or api.name != "chat"]
        reasons = dict.fromkeys(f"  {api.path}: {error}" for api, error in shown or telling or refusals)
        complaint = self.models.complaint()
        heading = complaint or f"gave no completion for the model {self.models.chosen}."
        lines = [f"The inference server at {self.connection.url} {heading}"]
        return HostError("\n".join(lines if complaint and not telling else [*lines, *reasons]))

    def _completion(self, prompt: Prompt, choice: Choice) -> Completion:
        cut_off = choice.finish_reason == "length"
        if choice.exact:
            completion = self._tokenizer.from_tokens(prompt, *choice.exact, cut_off)
            # llama.cpp reports only the last id of a character that takes several tokens.
            if any(not c.isascii() and c.isprintable() for c in set(choice.text) - set(completion.text) - {"\ufffd"}):
                raise SamplingError("its token ids leave out part of the text")
            return completion
        opening = "" if "<think>" in choice.text or not (cut_off or "</think>" in choice.text) else prompt.opening
        completion = self._tokenizer.from_text(prompt, opening + choice.text, cut_off).as_sent(choice.message or {})
        if completion.calls and not prompt.tools:
            raise SamplingError("the completion calls a tool, though none was offered")
        return completion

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
            try:
                self._per_request = len(await self._greet(api, self._per_request))
            except SamplingError:  # a server may refuse n > 1
                self._per_request = 1

    async def _greet(self, api: Api, count: int = 1) -> list[Choice]:
        """A request that any working server answers at once."""
        tools = SCHEMAS if self._settings.tools else ()  # a chat API that cannot read their calls refuses them
        prompt = self._tokenizer.prompt("", [{"role": "user", "content": "Say hello."}], tools)
        # A hosted model may refuse a limit below its budget for reasoning.
        sampling = self._sampling if api.hosted else replace(self._sampling, max_tokens=_PROBE_TOKENS)
        request = SamplingRequest(self.models.newest, prompt, count, sampling, self._settings)
        return (await self._ask(api, request, min(_PROBE_SECONDS, self._server.timeout)))[:count]

    def _spells(self, tokens: list[int], text: str) -> bool:
        """Compares letters and digits only, since servers differ on spaces, special tokens and split characters."""
        readings = (text, self._tokenizer.decode(tokens), self._tokenizer.decode(tokens, skip_special=True))
        said, *ours = (re.sub(r"[^A-Za-z0-9]", "", reading) for reading in readings)
        return any(said in reading for reading in ours)

    async def _ask(self, api: Api, request: SamplingRequest, seconds: float) -> list[Choice]:
        async with self._slots:
            self.requests += 1
            try:
                answer = await self.connection.call(api.path, api.body(request), seconds)
            finally:
                self.requests -= 1
        try:
            choices = api.choices(answer)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise SamplingError(f"the answer is not in the expected form ({error!r})") from None
        if not choices:
            raise SamplingError("the answer holds no completion")
        if any(choice.finish_reason == "abort" for choice in choices):
            raise OutageError("the server aborted the request")
        return choices

    async def _ask_once(self, prompt: Prompt, count: int, sampling: Sampling) -> list[Completion]:
        await self.refresh()
        model = sampling.model if sampling.model and self.models.serves(sampling.model) else self.models.newest
        request = SamplingRequest(model, prompt, count, sampling, self._settings)
        try:
            choices = await self._ask(self._api, request, self._server.timeout)
        except NotFoundError as error:
            if model == self.models.chosen:
                raise
            raise ServerFaultError(str(error)) from None  # the adapter has just been unloaded
        except RequestTimeoutError as timeout:
            try:  # it is an outage only if the server does not answer a short request either
                await self._greet(self._api)
            except (OutageError, SamplingError):
                raise timeout from None
            raise ServerFaultError(
                f"the request took over {self._server.timeout:g} s, though the server answers. Raise --openai.timeout."
            ) from None
        return [replace(self._completion(prompt, choice), model=model) for choice in choices]

    async def _ask_patiently(
        self, prompt: Prompt, count: int, sampling: Sampling, max_outages: float
    ) -> list[Completion]:
        faults = outages = 0

        def worth_retrying(error: BaseException) -> bool:
            nonlocal faults, outages
            faults += isinstance(error, ServerFaultError)
            outages += isinstance(error, OutageError)
            hopeful = faults < _FAULT_ATTEMPTS and outages < max_outages
            return hopeful and isinstance(error, OutageError | ServerFaultError)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(worth_retrying), wait=_BACK_OFF, before_sleep=self._note_outage
        )
        completions: list[Completion] = await retrying(self._ask_once, prompt, count, sampling)
        if self.down:
            self.down = False
            logger.info("The inference server at %s is back.", self.connection.url)
        return completions

    def _note_outage(self, state: tenacity.RetryCallState) -> None:
        if not self.down:
            reason = state.outcome and state.outcome.exception()
            logger.warning("Waiting for the inference server at %s: %s", self.connection.url, reason)
        self.down = True


class ServerPool:
    """Sends each group to the least busy server that is up, and on to the next if that one stays down."""

    def __init__(self, servers: Sequence[InferenceServer]) -> None:
        self.servers = servers
        self.context_tokens = min(filter(None, (server.context_tokens for server in servers)), default=None)

    @property
    def model(self) -> str:
        return self.servers[0].models.newest

    @property
    def requests(self) -> int:
        return sum(server.requests for server in self.servers)

    async def sample(self, prompt: Prompt, count: int, sampling: Sampling) -> list[Completion]:
        servers = self.servers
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
