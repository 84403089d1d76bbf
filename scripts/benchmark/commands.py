"""Each command and the Python API from a cold start, on a small input and on one ten times the usual size.

Commands that grade use the real scorer on the CPU, with its headers already cached, and answers that share one build.
`process` and `evaluate` replay answers through a stand-in scorer, so their times are the environment's own.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kernelbench_env.config import ScoringSettings
from kernelbench_env.examples import example_answers
from kernelbench_env.submission import extract_code
from scripts.benchmark.solutions import emit

PROBLEM, GROUP = "starter/relu", 8
REASONING = "The loop is bound by memory, so one pass over the data should do. " * 60
API = """import pathlib, sys
from kernelbench_env import BlockingGrader
with BlockingGrader(devices="cpu", cache_dir=sys.argv[1]) as grader:
    grader.grade_group("starter/relu", [pathlib.Path(name).read_text() for name in sys.argv[2:]])
"""


class Size(NamedTuple):
    answers: int  # that are graded
    audited: int
    problems: int  # of a run, each with a group
    offered: int  # problems to train on


SIZES = {"small": Size(1, 1, 1, 20), "large": Size(80, 210, 2500, 72_000)}


class Commands:
    def __init__(self, folder: Path, size: Size, cache_dir: Path) -> None:
        self._folder, self._size, self._cache_dir = folder, size, cache_dir
        self._code = extract_code(example_answers("cpp")[PROBLEM][0]) or ""
        self._scoring = ["--env.devices", "cpu", "--env.cache_dir", str(cache_dir)]
        with (folder / "answers.jsonl").open("w") as file:
            for n in range(size.problems * GROUP):
                text = f"{'wrong' if n % 3 else 'correct'} {n} {REASONING}\n```python\n{self._code}# {n}\n```"
                print(json.dumps({"problem": f"generated/cpu/{n // GROUP}", "text": text}), file=file)

    def each(self) -> dict[str, Callable[[], object]]:
        run, ours, first = self._folder / "evaluate", partial(_python, "-m", "kernelbench_env"), time.time_ns() % 10**8
        audited = f"generated/cpu/{first}-{first + self._size.audited - 1}"  # new ones, since audits are cached
        return {
            "doctor": lambda: ours("doctor", *self._scoring),
            "prompt": lambda: ours("prompt", PROBLEM),
            "score": lambda: ours("score", PROBLEM, *self._answers(), *self._scoring),
            "api": lambda: _python("-c", API, self._cache_dir, *self._answers()),
            "scorer": self._through_service,
            "mcp": self._through_mcp,
            "audit": lambda: ours("audit", "--env.problems", audited, *self._scoring),
            "serve": self._until_first_request,
            "process": partial(self._replay, "process"),
            "evaluate": partial(self._replay, "evaluate"),
            "report": lambda: ours("report", run),
            "compare": lambda: ours("compare", run, run),
            "export": lambda: ours("export", run, "--format", "sft", "--held-out"),
            "inspect": lambda: ours("inspect", self._folder / "process"),
        }

    def _answers(self) -> list[Path]:
        paths = [self._folder / f"{uuid.uuid4()}.py" for _ in range(self._size.answers)]
        for path in paths:
            path.write_text(f"{self._code}# {path.name}\n")
        return paths

    def _replay(self, command: str) -> None:
        flags = ["--env.replay", self._folder / "answers.jsonl", "--env.run_dir", self._folder / command]
        _python("-m", "tests.support.fake_scorer", command, *flags, "--env.tokenizer_name", "bytes")

    def _through_service(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        with _started("scorer", "--port", str(port), *self._scoring) as service:
            assert service.stderr is not None
            next(line for line in service.stderr if re.search(rf":{port}\b", line))
            threading.Thread(target=service.stderr.read, daemon=True).start()
            url = f"http://127.0.0.1:{port}"
            _python("-m", "kernelbench_env", "score", PROBLEM, *self._answers(), "--env.scorer", url)

    def _through_mcp(self) -> None:
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "timer", "version": "1"}}
        calls = [
            {"name": "test", "arguments": {"problem": PROBLEM, "code": each.read_text()}} for each in self._answers()
        ]
        with _started("mcp", "--env.problems", PROBLEM, *self._scoring) as server:
            assert server.stdin is not None and server.stdout is not None
            for n, (method, params) in enumerate([("initialize", hello), *(("tools/call", each) for each in calls)]):
                print(json.dumps({"jsonrpc": "2.0", "id": n, "method": method, "params": params}), file=server.stdin)
                if not n:
                    print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin)
                server.stdin.flush()
                if "result" not in (reply := json.loads(server.stdout.readline())):
                    sys.exit(f"mcp: {reply}")

    def _until_first_request(self) -> None:
        # Here, since a scoring host need not have what these import.
        from kernelbench_env.inference.tokenizer import byte_tokenizer
        from tests.support.atropos import AtroposApi
        from tests.support.inference import fake_vllm

        asked = threading.Event()

        def answers(prompt: str) -> list[str]:
            if "ModelNew" in prompt:
                asked.set()
            return []

        with AtroposApi() as api, fake_vllm(byte_tokenizer(), answers) as server:
            api.register(batch_size=GROUP)
            flags = ["--env.problems", f"generated/cpu/0-{self._size.offered - 1}", "--env.eval_problems", "starter"]
            flags += ["--env.rollout_server_url", api.url, "--openai.base_url", server.url, *self._scoring]
            flags += ["--env.tokenizer_name", "bytes", "--env.run_dir", str(self._folder / "serve")]
            with _started("serve", *flags) as serving:
                while not asked.wait(0.1):
                    if serving.poll() is not None:
                        sys.exit(serving.communicate()[1])


def _python(*arguments: object) -> None:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])


@contextmanager
def _started(*arguments: str) -> Iterator["subprocess.Popen[str]"]:
    command, pipe = [sys.executable, "-m", "kernelbench_env", *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="by default all. Those that read a run need the one that makes it.")
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    os.environ["WANDB_MODE"] = "disabled"
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            for name, command in Commands(Path(folder), SIZES[size], settings.cache_dir).each().items():
                if name in (arguments.names or [name]):
                    started = time.monotonic()
                    command()
                    emit(command=name, size=size, seconds=round(time.monotonic() - started, 1))
