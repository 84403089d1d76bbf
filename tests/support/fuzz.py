"""Feeds the parsers that we wrote with hostile text: `python -m tests.support.fuzz TARGET SEED COUNT`.

The system enforces the caps, since a regular expression that backtracks never returns to Python. The last line that
is printed names the input that broke one.
"""

import contextlib
import json
import random
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import ValidationError

from kernelbench_env.compiler import blame, diagnostics, fast
from kernelbench_env.compiler.cpp_text import NotUnderstood, includes
from kernelbench_env.compiler.outline import Unbalanced
from kernelbench_env.compiler.prebuilt import Vocabulary
from kernelbench_env.compiler.request import inline_request
from kernelbench_env.compiler.split import Halves, split
from kernelbench_env.examples import example_answers
from kernelbench_env.harness import messages
from kernelbench_env.submission import extract_code, why_no_code

CPU_SECONDS = 10  # for one input, where linear work takes two at worst
MEMORY_BYTES = 1 << 30
LONG_CHARS = 190_000
LONG_EVERY = 25

ANSWER_TOKENS = [
    *("```", "```python\n", "~~~", "`", '"""', "'''", '"', "'", "\\", "#", "<think>", "</think>", "<code>", "</code>"),
    *("class ModelNew(", "ModelNew = ", "class A(", "def forward(", "return ", "import ", "from a import ", "for "),
    *("lambda ", " as ", "a", "a.", "a,", " = ", ":", "(", ")", "[", " ", "\t", "\n", "\r", "\0", "\ud800", "é"),
]
CPP_TOKENS = [
    *("__global__ void k", "__device__ ", "__host__ ", "template<", "template ", "namespace ", "struct a", "k", "k<"),
    *(
        "<<<",
        ">>>",
        "<",
        ">",
        "(",
        ")",
        "()",
        "{",
        "}",
        "{}",
        ";",
        "::",
        "a::",
        "a",
        " ",
        "\n",
        "\\\n",
        "\\",
        "/*",
        "*/",
    ),
    *("//", '"', "'", 'R"(', "1'", "#", "#define a ", "#include <", "#include <a>\n", "#if ", "alignas(1)", "operator"),
    *("PYBIND11_MODULE(a, m) {", 'm.def("f", &f);', "public:", "torch::", "void ", "=", ",", "/a", ":1", ": error: "),
]
REPLY_TOKENS = ['"', "{", "}", "[", "]", ":", ",", '{"a":', "-", "9", "1e999", "NaN", "null", "\\ud800", "\0", "é"]
VOCABULARY = Vocabulary(words=frozenset(), beyond_light=frozenset(), beyond_device=frozenset())


def answer(text: str) -> None:
    code = extract_code(text)
    assert why_no_code(text) if code is None else "ModelNew" in code


def cpp(text: str) -> None:
    with contextlib.suppress(NotUnderstood, Unbalanced):
        halves = split(text)
        assert halves.host.count("\n") >= text.count("\n") == halves.device.count("\n")


def cpp_in_our_process(text: str) -> None:
    """All that reads a submission's C++, or its compiler's output, without a deadline."""
    halves = Halves(text, text, frozenset(), False, frozenset(), frozenset())
    error = diagnostics.Diagnostic(text="expected ';'", file="a", line=1 + text.count("\n") // 2)
    includes(text)
    with contextlib.suppress(NotUnderstood):
        fast.with_light_binding(text, "a")
    with contextlib.suppress(NotUnderstood):
        fast._device_prelude(text, VOCABULARY)
    fast._unbalanced("", 0, text)
    blame.holds_under_nvcc(error, halves, ())
    blame.holds_with_host_half(error, halves, text)
    diagnostics.names_an_error(text)
    assert diagnostics.render([error, *diagnostics.parse(text, {"a": text})], {"a": text}, text)


def reply(text: str) -> None:
    """Once as a frame's payload, and once as the raw bytes on the channel."""
    data = text.encode(errors="surrogatepass")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data[:50_000])
        theirs.shutdown(socket.SHUT_WR)
        payloads = [data]
        with contextlib.suppress(EOFError, messages.OversizedFrame):
            payloads.append(messages.Channel(ours, messages.MAX_REPLY_BYTES).receive())
    for payload in payloads:
        with contextlib.suppress(ValidationError):
            read = messages.REPLY.validate_json(payload)
            assert messages.REPLY.validate_json(read.model_dump_json()) == read
            assert not isinstance(read, messages.NeedsBuild) or read.request.key


def _replies() -> list[str]:
    spec = messages.TensorSpec(shape=(2, 3), strides=(3, 1), dtype="torch.float32")
    work = messages.Work(arithmetic=1, contractions=0, moved=2, new_values=True)
    profile = messages.Profile(steps=(messages.Step(name="mm", called_as="linear"),))
    replies = [
        messages.Called(ms=1.5, outputs=(spec,), work=work, profile=profile),
        messages.NeedsBuild(request=inline_request("a", "int f();", functions="f", extra_cflags=["-O3"]), position=0),
        messages.Failed(status="wrong", message="no"),
        messages.Note(event="launched"),
    ]
    texts = [each.model_dump_json() for each in replies]
    return texts + [messages.frame(text.encode()).decode("latin-1") for text in texts]


ANSWERS = [text for language in ("cuda", "triton") for texts in example_answers(language).values() for text in texts]
SOURCES = [(Path(__file__).parents[1] / "compiler/many_features.cu").read_text()]
SOURCES.append("__global__ void k(int a) {}\nvoid f() { k<<<1, 1>>>(2); }\n")
TARGETS = {
    "answer": (answer, ANSWERS, ANSWER_TOKENS),
    "cpp": (cpp, SOURCES, CPP_TOKENS),
    "cpp_in_our_process": (cpp_in_our_process, SOURCES, CPP_TOKENS),
    "reply": (reply, _replies(), REPLY_TOKENS),
}


def inputs(chance: random.Random, seeds: list[str], tokens: list[str]) -> Iterator[tuple[object, str]]:
    """Real text with a few edits, and now and then with a long run of one pattern, which finds superlinear work."""
    while True:
        for _ in range(LONG_EVERY - 1):
            text = chance.choice(seeds)
            for _ in range(chance.randint(1, 4)):
                start, other = chance.randint(0, len(text)), chance.randint(0, len(text))
                piece = chance.choice(["", chance.choice(tokens), text[other : other + 40]])
                text = text[:start] + piece + text[start + chance.choice([0, 1, 20]) :]
            yield text, text
        text = chance.choice(seeds)
        place = chance.choice([0, len(text), chance.randint(0, len(text))])
        before, first, second, after = ("".join(chance.choices(tokens, k=chance.randint(0, 3))) for _ in range(4))
        first, second = first or chance.choice(tokens), chance.choice(["", second])
        times = LONG_CHARS // len(first + second)
        run = before + first * times + second * times + after
        yield [place, before, first, second, after], text[:place] + run + text[place:]


def capped(parse: Callable[[str], None], text: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    parse(text)


def main(target: str, seed: int, count: int) -> None:
    parse, seeds, tokens = TARGETS[target]
    for _, (recipe, text) in zip(range(count), inputs(random.Random(seed), seeds, tokens), strict=False):
        print(json.dumps(recipe), flush=True)
        capped(parse, text)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
