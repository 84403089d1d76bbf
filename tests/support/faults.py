"""Runs `evaluate` through a real scoring service, and meanwhile kills, stops, truncates and deletes at random.

Every victim is a process that this module started, or a file in the folder that it was given. Each rollout meets one
fault: one that struck the same submission on every try would rightly be taken for that submission's doing.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kernelbench_env.engine import judge_process
from kernelbench_env.languages import BUNDLED
from kernelbench_env.problems import load_problems
from kernelbench_env.runs.evaluation import of_whole_rollouts
from kernelbench_env.runs.records import Sample
from kernelbench_env.runs.state import read_records
from tests.support.commands import ROOT, flags, records
from tests.support.kernels import SQUARE
from tests.support.processes import descendants, named

PROCESSES = ("runner", "compiler", "judge", "fork server", "service", "run")
FAULTS = (
    *((action, victim) for action in ("kill", "stop") for victim in PROCESSES),
    *(("truncate", victim) for victim in ("builds", "libraries", "samples")),
    *(("delete", victim) for victim in ("cache", "temporary folders")),
)
STOP_SECONDS = (0.5, 2.5, 6.0)  # the last is past a call's deadline
PATIENCE_SECONDS = 300
STATUSES = ("correct", "wrong", "compile_error")  # of a rollout's answers
FIGURES = ("compile_rate", "correctness", "fast_0", "cut_off", "pass@1")  # those that no clock decides


def cut(path: Path, size: int) -> None:
    path.chmod(0o644)
    os.truncate(path, size)


@dataclass
class Result:
    struck: Counter[str] = field(default_factory=Counter)
    answers: int = 0
    blamed: list[str] = field(default_factory=list)
    lost: int = 0
    reruns: int = 0
    """How often `evaluate` ended with gaps, and was run again as it asks."""
    figures: dict[str, float] = field(default_factory=dict)


class Site(contextlib.ExitStack):
    """A service, with a cache and a temporary folder of its own. It shares only the precompiled headers, unharmed."""

    def __init__(self, folder: Path, cache_dir: Path) -> None:
        super().__init__()
        self._folder, self._cache, self._temporary = folder, folder / "cache", folder / "tmp"
        self._temporary.mkdir()
        self._cache.mkdir()
        (cache_dir / "prebuilt").mkdir(parents=True, exist_ok=True)
        (self._cache / "prebuilt").symlink_to((cache_dir / "prebuilt").resolve())
        for name in ("toolchains", "libraries"):
            if (cache_dir / name).is_dir():
                shutil.copytree(cache_dir / name, self._cache / name, symlinks=True)
        (folder / "square.py").write_text(SQUARE.source)
        [self._problem] = load_problems(str(folder / "square.py"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._start_service()
        self._run = self._service  # until there is one

    def evaluate(self, faults: Sequence[tuple[str, str] | None], chance: random.Random) -> Result:
        """One rollout for each entry."""
        self._wait(lambda: "Listening" in self._log("scorer"))
        name, result = uuid.uuid4().hex, Result(answers=len(faults) * len(STATUSES))
        answers = [text for fault in faults for text in _answers(new_build=bool(fault and fault[1] == "compiler"))]
        replay, self._run_dir = self._folder / f"{name}.jsonl", self._folder / name
        replay.write_text("".join(json.dumps({"problem": self._problem.id, "text": text}) + "\n" for text in answers))
        self._settings = flags(problems=self._folder / "square.py", replay=replay, run_dir=self._run_dir)
        self._settings += flags(scorer=f"http://127.0.0.1:{self._port}", eval_samples=len(STATUSES))
        self._start_run()
        self._wait(lambda: (self._run_dir / "run.json").exists())
        for number, fault in enumerate(faults):
            # A generator for each, so that a miss does not change the faults that follow.
            if fault and self._strike_during(number, *fault, random.Random(chance.random())):
                result.struck[" ".join(fault)] += 1
            self._wait(lambda number=number: self._rollouts() > number)
        while self._run.wait(PATIENCE_SECONDS):
            assert result.reruns == 0 and "incomplete" in self._log("evaluate"), self._log("evaluate")
            result.reruns += 1
            self._start_run()

        expected = {text: STATUSES[n % len(STATUSES)] for n, text in enumerate(answers)}
        samples = self._samples()
        result.blamed = [
            f"{sample.verdict.status} for {expected[sample.text]}: {sample.verdict.feedback}"
            for sample in samples
            if sample.verdict.status not in (expected[sample.text], "unscored")
        ]
        counted = Counter(s.text for s in of_whole_rollouts(samples, len(STATUSES)) if s.reward is not None)
        result.lost = sum(counted[text] != 1 for text in answers)
        metrics = records(self._run_dir / "evaluations.jsonl")[-1]["metrics"]
        result.figures = {figure: round(metrics[figure]["value"], 9) for figure in FIGURES}
        return result

    def _strike_during(self, rollout: int, action: str, victim: str, chance: random.Random) -> bool:
        time.sleep(chance.uniform(0, 0.5))
        strike = {"kill": self._kill, "stop": self._stop, "truncate": self._truncate, "delete": self._delete}[action]
        while self._rollouts() <= rollout and self._run.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                if strike(victim, chance):
                    return True
            time.sleep(0.01)
        return False

    def _kill(self, victim: str, chance: random.Random) -> bool:
        if process := self._find(victim):
            process.send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
            if victim in ("service", "run"):
                (self._service if victim == "service" else self._run).wait(PATIENCE_SECONDS)
                (self._start_service if victim == "service" else self._start_run)()
        return bool(process)

    def _stop(self, victim: str, chance: random.Random) -> bool:
        if process := self._find(victim):
            rollouts, until = self._rollouts(), time.monotonic() + chance.choice(STOP_SECONDS)
            process.suspend()
            with contextlib.suppress(psutil.NoSuchProcess):
                try:
                    # A run that gets on without the victim would otherwise pass the next faults by.
                    while time.monotonic() < until and self._rollouts() == rollouts:
                        time.sleep(0.05)
                finally:
                    process.resume()
        return bool(process)

    def _truncate(self, victim: str, chance: random.Random) -> bool:
        if victim == "samples":  # as a power cut would
            samples = self._run_dir / "samples.jsonl"
            size = samples.stat().st_size
            self._run.kill()
            self._run.wait()
            cut(samples, max(0, size - chance.randint(1, 500)))
            self._start_run()
            return True
        libraries = sorted((self._cache / victim).glob("*.so"))
        for library in libraries:
            cut(library, chance.choice([0, library.stat().st_size // 2]))
        return bool(libraries)

    def _delete(self, victim: str, chance: random.Random) -> bool:
        parts = [self._cache / name for name in ("builds", "audits")]
        for folder in parts if victim == "cache" else list(self._temporary.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        return True

    def _find(self, victim: str) -> psutil.Process | None:
        service = psutil.Process(self._service.pid)

        def forked(process: psutil.Process) -> bool:
            return "kernelbench_env.engine.fork_server" in process.cmdline()

        def is_runner(process: psutil.Process) -> bool:
            at_work = forked(process) and process.status() == psutil.STATUS_RUNNING
            return at_work and len(process.cpu_affinity()) == 1 and "extension0.so" in _maps(process)

        found = {
            "runner": lambda: descendants(is_runner, service),
            "compiler": lambda: named("cc1plus", service),
            "judge": lambda: descendants(lambda process: judge_process.__name__ in process.cmdline(), service),
            "fork server": lambda: descendants(lambda p: forked(p) and p.ppid() == service.pid, service),
            "service": lambda: [service],
            "run": lambda: [psutil.Process(self._run.pid)],
        }[victim]()
        return found[0] if found else None

    def _start_service(self) -> None:
        self._service = self._start("scorer", "--port", str(self._port), *flags(devices="cpu", cache_dir=self._cache))

    def _start_run(self) -> None:
        self._run = self._start("evaluate", *self._settings)

    def _start(self, command: str, *arguments: str) -> subprocess.Popen[bytes]:
        variables = {name: value for name, value in os.environ.items() if name != "KERNELBENCH_ENV_TOKEN"}
        with (self._folder / f"{command}.log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "kernelbench_env", command, *arguments],
                cwd=ROOT,
                env=variables | {"TMPDIR": str(self._temporary)},
                stdout=log,
                stderr=log,
            )
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def _log(self, command: str) -> str:
        return (self._folder / f"{command}.log").read_text()

    def _samples(self) -> list[Sample]:
        return [sample for sample, _ in read_records(self._run_dir / "samples.jsonl", Sample)]

    def _rollouts(self) -> int:
        return len(of_whole_rollouts(self._samples(), len(STATUSES))) // len(STATUSES)

    def _wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            alive = self._service.poll() is None and self._run.poll() is None
            if condition():
                return
            assert alive and time.monotonic() < deadline, [log.read_text() for log in self._folder.glob("*.log")]
            time.sleep(0.1)


def _maps(process: psutil.Process) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/maps").read_text()
    return ""


def _answers(new_build: bool) -> list[str]:
    """New to the scorer, and in the order of STATUSES."""
    good = BUNDLED["cpp"].canary()[1]
    built = good.replace("auto y", f"/* {uuid.uuid4()} */ auto y") if new_build else good
    texts = built, built.replace(".to(x.dtype)", ".neg()"), good.replace("x.numel();", "x.numel() }")
    return [f"{text}# {uuid.uuid4()}\n" for text in texts]


def undisturbed_and_disturbed(folder: Path, cache_dir: Path, seed: int, rounds: int) -> tuple[Result, Result]:
    """Each round has every kind of fault once, in an order that the seed fixes."""
    chance = random.Random(seed)
    faults = [fault for _ in range(rounds) for fault in chance.sample(FAULTS, len(FAULTS))]
    with Site(folder, cache_dir) as site:
        # The last rollout shows what the last fault left behind.
        return site.evaluate([None], chance), site.evaluate([*faults, None], chance)
