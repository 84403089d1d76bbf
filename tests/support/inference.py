"""Inference servers on loopback, speaking the wire formats of the real ones."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


@dataclass
class Generated:
    tokens: list[int]
    logprobs: list[float]
    finish_reason: str


class LoopbackServer:
    """Serves `generate(prompt ids, n, max_tokens)` as one of these kinds:

    vllm      `vllm serve`: /v1/models and /v1/completions
    llama     llama.cpp: the same paths, with ids only inside `logprobs.content`
    generate  the server of Atropos's example trainer: /generate and no /v1
    chat      a hosted API: /v1/chat/completions, which refuses vLLM's extra fields and ignores `n`
    """

    def __init__(
        self,
        tokenizer: Any,
        generate: Callable[[list[int], int, int], list[Generated]],
        kind: str = "vllm",
        model: str = "test-model",
        context: int = 1_000_000,
        api_key: str | None = None,
        port: int = 0,
    ) -> None:
        self.tokenizer, self.generate, self.kind = tokenizer, generate, kind
        self.model, self.context, self.api_key = model, context, api_key
        self.requests: list[dict[str, Any]] = []
        self.fail_with: int | None = None
        self.adapters: dict[str, str] = {}
        self.answering = model
        self.processed_logprobs = False
        self._port = port
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}/v1"

    def __enter__(self) -> Self:
        """Entering again after an exit restarts the server on the same port."""
        self._http = _Listener(("127.0.0.1", self._port), _Handler)
        self._http.owner = self
        self._port = self._http.server_address[1]
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._http.shutdown()
        self._http.server_close()

    def respond(self, path: str, body: dict[str, Any], authorization: str | None) -> tuple[Any, ...]:
        """The status, the answer, and perhaps headers."""
        if self.api_key and authorization != f"Bearer {self.api_key}":
            return 401, {"error": f"bad key: {authorization}"}
        if path == "/v1/models" and self.kind != "generate":
            adapters = [{"id": name, "root": root, "parent": self.model} for name, root in self.adapters.copy().items()]
            return 200, {"data": [{"id": self.model, "root": self.model, "max_model_len": self.context}, *adapters]}
        if path == "/health":
            return 200, {}
        if path == "/v1/load_lora_adapter":
            self.adapters[body["lora_name"]] = body["lora_path"]
            return 200, "Success"
        paths = {"generate": "/generate", "chat": "/v1/chat/completions"}
        if path != paths.get(self.kind, "/v1/completions"):
            return 404, {"detail": "Not Found"}
        with self._lock:
            self.requests.append(body)
            if self.fail_with:
                return self.fail_with, {"error": f"failing on purpose for {authorization}"}
            if self.kind == "generate":
                return 200, self._generate(body)
            if body["model"] not in (self.model, *self.adapters):
                return 404, {"error": f"no model {body['model']}"}
            self.answering = body["model"]
            return self._chat(body) if self.kind == "chat" else self._completions(body)

    def _text(self, output: Generated) -> str:
        return self.tokenizer.decode(output.tokens, skip_special_tokens=True)

    def _completions(self, body: dict[str, Any]) -> tuple[int, Any]:
        if len(body["prompt"]) + body["max_tokens"] > self.context:
            return 400, {"error": "max_tokens is beyond the context"}
        if body["n"] > 1 and body["temperature"] == 0:
            return 400, {"error": "n must be 1 when greedy"}
        choices = []
        for output in self.generate(body["prompt"], body["n"], body["max_tokens"]):
            choice = {"text": self._text(output), "finish_reason": output.finish_reason, "logprobs": None}
            if self.kind == "vllm":
                certain = self.processed_logprobs and body["top_k"] == 1
                logprobs = [0.0] * len(output.tokens) if certain else output.logprobs
                choice |= {"token_ids": output.tokens, "logprobs": {"token_logprobs": logprobs}}
            elif body["logprobs"]:
                steps = zip(output.tokens, output.logprobs, strict=True)
                choice["logprobs"] = {"content": [{"id": token, "logprob": logprob} for token, logprob in steps]}
            choices.append(choice)
        return 200, {"choices": choices}

    def _generate(self, body: dict[str, Any]) -> Any:
        outputs = self.generate(body["prompt"]["prompt_token_ids"], body["n"], body["max_tokens"])
        return {
            "text": [self._text(output) for output in outputs],
            "finish_reasons": [output.finish_reason for output in outputs],
            "token_ids": [output.tokens for output in outputs],
            "logprobs": [[[{t: p}] for t, p in zip(o.tokens, o.logprobs, strict=True)] for o in outputs],
        }

    def _chat(self, body: dict[str, Any]) -> tuple[int, Any]:
        if "top_k" in body or "max_tokens" in body:
            return 400, {"error": "unknown field"}
        prompt = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False)
        [output] = self.generate(prompt, 1, body["max_completion_tokens"])
        return 200, {"choices": [{"message": {"content": self._text(output)}, "finish_reason": output.finish_reason}]}


def fake_vllm(tokenizer: Any, answers: Callable[[str], Sequence[str]], **options: Any) -> LoopbackServer:
    """A `vllm serve` that gives, in turn, the answers prepared for a prompt's text. Use it in a `with` block.

    `tokenizer` is a transformers tokenizer; `byte_tokenizer()` goes with `--env.tokenizer_name bytes` and needs no
    download. For a prompt that is no problem, such as the start-up probe, `answers` should return nothing.
    """
    served: Counter[str] = Counter()

    def generate(prompt: list[int], count: int, max_tokens: int) -> list[Generated]:
        text = tokenizer.decode(prompt)
        prepared = answers(text) or ["Hello."]
        outputs = []
        for _ in range(count):
            answer = prepared[served[text] % len(prepared)]
            served[text] += 1
            whole = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
            tokens = whole[:max_tokens]
            outputs.append(Generated(tokens, list(map(fake_logprob, tokens)), "stop" if tokens == whole else "length"))
        return outputs

    return LoopbackServer(tokenizer, generate, **options)


def fake_logprob(token: int) -> float:
    """Differs between tokens, so that a test can see a shift by one."""
    return -(token % 97 + 1) / 128


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256
    owner: LoopbackServer


class _Handler(BaseHTTPRequestHandler):
    server: _Listener

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, answer, *headers = self.server.owner.respond(self.path, body, self.headers.get("Authorization"))
        payload = json.dumps(answer).encode()
        try:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(payload)))
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(payload)
        except ConnectionError:
            pass  # the client cancelled its request

    do_GET = do_POST

    def log_message(self, *args: Any) -> None:
        pass
