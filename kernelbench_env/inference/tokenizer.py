"""Messages to token ids and back, as the trainer's model sees them."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import jinja2

from kernelbench_env.errors import InputError
from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.runs.tool_calls import Message
from kernelbench_env.submission import opened_reasoning

BYTES = "bytes"

_BYTES_TEMPLATE = (
    "{% if tools %}<|tools|>\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
_BYTES_CALL = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
_BYTES_RESPONSE = {
    "start_anchor": "<|assistant|>\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": _BYTES_CALL | {"transform": {"function": "{content}"}},
        "content": {"close": "<|end|>"},
    },
}


def byte_tokenizer() -> Any:
    """One token per byte. It needs no download, which is what a replay without a model wants."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=_BYTES_TEMPLATE, response_template=_BYTES_RESPONSE
    )


def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False)
    except Exception as error:  # the Hub, the file system and each tokenizer class raise their own kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the tokenizer {name}: {reason}\nSet --env.tokenizer_name to the model's Hub name or folder, "
            f"or to `{BYTES}` if nothing will be trained on the tokens."
        ) from error


class ChatTokenizer:
    def __init__(
        self, name: str, thinking: bool = False, backend: Any = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self.name = name
        self.backend = backend if backend is not None else byte_tokenizer() if name == BYTES else _load(name)
        self._options = {"enable_thinking": thinking} if options is None else options
        self.special_ids = set(self.backend.all_special_ids)
        added = self.backend.added_tokens_decoder.values()
        # Tags such as <tool_response> are often not marked as special, and some vocabularies add plain words too.
        tags = (token.content for token in added if token.special or token.content.startswith(("<", "[")))
        self.control_tokens = [tag for tag in tags if len(tag.strip()) > 1]
        if not self.backend.chat_template:
            raise InputError(f"The tokenizer {name} has no chat template. Use an instruction-tuned model's.")

    @classmethod
    def of(cls, tokenizer: Any, **chat_template_kwargs: Any) -> Self:
        """From a trainer's own Hugging Face tokenizer."""
        return cls(tokenizer.name_or_path, backend=tokenizer, options=chat_template_kwargs)

    def prompt(self, problem_id: str, messages: list[Message], tools: Sequence[Any] = ()) -> Prompt:
        text = self.rendered(messages, tools)
        return Prompt(problem_id, messages, self.encode(text), opened_reasoning(text), tools=tools)

    def continued(self, last: Prompt, completion: Completion, messages: list[Message]) -> Prompt:
        """`last` and its completion, token for token, and then the last of `messages`.

        Rendering the whole conversation again would drop reasoning, and might split the sampled text otherwise.
        """
        mark = uuid.uuid4().hex
        sketch = [{"role": "user", "content": "."}, {"role": "assistant", "content": mark}, messages[-1]]
        if not (text := self.rendered(sketch).partition(mark)[2].lstrip(" ")):
            raise InputError(f"The chat template of {self.name} leaves out earlier answers, so it cannot take turns.")
        between = self.encode(text)
        if between[:1] == completion.tokens[-1:]:  # the model has ended its turn itself
            del between[0]
        tokens = last.tokens + completion.tokens + between
        return replace(last, messages=messages, tokens=tokens, opening=opened_reasoning(text))

    def rendered(self, messages: list[Message], tools: Sequence[Any] = (), opens_reply: bool = True) -> str:
        try:
            return self.backend.apply_chat_template(
                messages, tools=list(tools) or None, add_generation_prompt=opens_reply, tokenize=False, **self._options
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template of {self.name} refuses the prompt: {error}") from error

    def from_tokens(self, prompt: Prompt, tokens: list[int], logprobs: list[float] | None, cut_off: bool) -> Completion:
        """Decodes here, because servers leave out special tokens, and some models' reasoning tags are such."""
        said = tokens[:-1] if not cut_off and tokens[-1] in self.special_ids else tokens
        return Completion(prompt.opening + self.decode(said), tokens, logprobs, cut_off)

    def from_text(self, prompt: Prompt, text: str, cut_off: bool) -> Completion:
        text = text.encode(errors="replace").decode()  # JSON can carry a lone surrogate, which nothing else takes
        tokens = self.encode(text.removeprefix(prompt.opening))
        if not cut_off and self.backend.eos_token_id is not None:
            tokens.append(self.backend.eos_token_id)
        return Completion(text, tokens, None, cut_off)

    def decode(self, tokens: list[int], skip_special: bool = False) -> str:
        return self.backend.decode(tokens, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False, verbose=False)
