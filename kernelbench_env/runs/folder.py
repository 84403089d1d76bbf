"""Writes the run folder. Files are appended to or replaced whole, so a killed run loses at most the write in hand."""

import hashlib
import json
import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import filelock
import yaml
from pydantic_core import to_json

from kernelbench_env import __version__
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problem import Problem
from kernelbench_env.rewards import RewardSettings
from kernelbench_env.runs.evaluation import of_whole_rollouts
from kernelbench_env.runs.problems import listed, require_unchanged
from kernelbench_env.runs.records import Evaluation, Outcome, Sample
from kernelbench_env.runs.state import RunState, load_state, read_records
from kernelbench_env.settings import Config, EnvSettings
from kernelbench_env.system.resources import replacing, writing
from kernelbench_env.verdict import DeviceInfo

logger = logging.getLogger(__name__)

# Records that were made under other values of these would not belong together.
_FIXED = (
    *("problems", "eval_fraction", "eval_problems", "replay", "regrade", "tokenizer_name", "group_size", "max_turns"),
    *("language", "protocol", "precision", "baseline", "shapes", "gradients", "weights"),
    *("turn_credit", "turn_discount", "tie_errors", "tools", "max_tool_calls"),
    *RewardSettings.model_fields,
)
_FIXED_IN_EVALUATE = (
    *("eval_samples", "eval_temperature", "temperature", "top_p", "top_k", "max_token_length"),
    *(
        "prompts",
        "upstream_prompt",
        "thinking_mode",
        "custom_thinking_prompt",
        "reasoning_effort",
        "max_reasoning_tokens",
    ),
)
_ELSEWHERE = "Choose another --env.run_dir."


class RunFolder:
    """A context manager, which holds the folder against other runs."""

    def __init__(self, config: Config, command: str) -> None:
        self._config = config
        self._command = command
        new_name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.path = config.env.run_dir or Path("runs", new_name)
        self.earlier: RunState | None = None
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0)
        self._failure: HostError | None = None

    def __enter__(self) -> Self:
        if self.path.is_dir():  # a new folder waits for `begin`, so that a failed start leaves none behind
            with ExitStack() as unless_claimed:
                unless_claimed.push(self)
                self._claim()
                unless_claimed.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    @property
    def how_to_go_on(self) -> str:
        return f"Once that is mended, the same command with --env.run_dir {self.path} goes on from what is recorded."

    def require_same_problems(self, problems: Sequence[Problem]) -> None:
        if self.earlier:
            require_unchanged(self.earlier.problems, problems, self.path)

    def begin(
        self,
        device: DeviceInfo,
        model: str,
        tokenizer: str,
        held_out: Sequence[Problem] = (),
        replayed: str | None = None,
    ) -> None:
        """`replayed` is the digest of a replay's answers."""
        if not self._lock.is_locked:
            self._claim()
        prompts = _digest(self._config.env.prompts)
        if self.earlier:
            self._require_same_conditions(self.earlier, device, model)
            if self.earlier.replay_digest not in (None, replayed):
                raise InputError(f"The answers in env.replay have changed since {self.path} began. {_ELSEWHERE}")
            if self._command == "evaluate":
                self._require_same_questions(self.earlier, held_out, prompts)
        for name, length in (self.earlier.unfinished if self.earlier else {}).items():
            with self._writing(self.path / name):
                os.truncate(self.path / name, length)
        run = {
            "format": 1,
            "time": self.earlier.started if self.earlier else time.time(),
            "version": __version__,
            "command": self._command,
            "default_reward": self.earlier.default_reward if self.earlier else "default",
            "model": model,
            "tokenizer": tokenizer,
            "prompts_digest": prompts,
            "replay_digest": replayed,
            "device": device.model_dump(mode="json"),
        }
        self._replace(self.path / "settings.yaml", yaml.safe_dump(self._config.without_secrets(), sort_keys=False))
        self._replace(self.path / "run.json", json.dumps(run, indent=2) + "\n")  # last: it marks the folder as a run

    def evaluated(self) -> list[Sample]:
        """The samples of the evaluation rollouts in which every episode came to its end."""
        samples = [sample for sample, _ in read_records(self.path / "samples.jsonl", Sample) if sample.phase == "eval"]
        return of_whole_rollouts(samples, self._config.env.eval_episodes)

    def add_sample(self, sample: Sample) -> None:
        self._append(self.path / "samples.jsonl", [sample.model_dump_json()])

    def replace_samples(self, samples: Sequence[Sample]) -> None:
        """Each takes the place of the record of the same name, so that no reader meets a sample twice."""
        if not samples:
            return
        path, new = self.path / "samples.jsonl", {(s.rollout, s.turn, s.episode): s for s in samples}
        with self._writing(path), replacing(path) as file:
            for old, _ in read_records(path, Sample):
                file.write(new.get((old.rollout, old.turn, old.episode), old).model_dump_json() + "\n")

    def add_groups(self, groups: Sequence[tuple[Outcome, Mapping[str, Any]]]) -> None:
        """One rollout's groups. `serve` sends the tokens to the trainer, and keeps them only if asked."""
        own = self.path / "groups.jsonl" if self._command == "process" else None
        extra = self._config.env.data_path_to_save_groups
        header = {"format", "rollout", "turn", "problem"}
        lines = [
            to_json({**outcome.model_dump(include=header | {"extra"} if outcome.extra else header), **data}).decode()
            for outcome, data in groups
            if data and (own or extra)
        ]
        if own:
            self._append(own, lines)
        self._append(self.path / "outcomes.jsonl", (outcome.model_dump_json() for outcome, _ in groups))
        if extra and not (own and own.resolve() == extra.resolve()):
            self._append(extra, lines)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        last = self.earlier.evaluations[-1:] if self.earlier else []
        if not any(known.model_copy(update={"time": evaluation.time}) == evaluation for known in last):
            self._append(self.path / "evaluations.jsonl", [evaluation.model_dump_json()])
        if folder := self._config.env.data_dir_to_save_evals:
            self._replace(folder / "metrics.json", evaluation.model_dump_json(indent=2) + "\n")

    def _claim(self) -> None:
        with self._writing(self.path / ".lock"):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise HostError(
                    f"Another run is using {self.path}. Stop it, or choose another --env.run_dir."
                ) from None
        if (self.path / "run.json").exists():
            state = load_state(self.path)
            if not (state.samples or state.outcomes or state.evaluations or state.unfinished):
                return  # a start that failed, perhaps for the very setting that has been changed
            self.earlier = state
            env = self._config.env
            if env.reward == "default" != self.earlier.default_reward == self.earlier.settings.get("reward"):
                env.reward = self.earlier.default_reward
                logger.info("This run began under an earlier default reward, and keeps it: reward: %s.", env.reward)
            self._require_same_run(self.earlier)
            if state.version == "0.1.0" and env.pays_own_work:
                logger.warning(
                    "This run began under release 0.1.0, and goes on under today's formula for reward: %s, which pays "
                    "small real gains more and very slow kernels less. Its stored rewards stay as they are.",
                    env.reward,
                )
        elif any((self.path / f"{name}.jsonl").is_file() for name in ("samples", "outcomes", "groups")):
            raise InputError(f"{self.path} holds records but no run.json. {_ELSEWHERE}")

    def _require_same_run(self, earlier: RunState) -> None:
        if earlier.command != self._command:
            raise InputError(f"{self.path} holds a run of `{earlier.command}`, not of `{self._command}`. {_ELSEWHERE}")
        now = self._config.without_secrets()["env"]
        keys = _FIXED + (_FIXED_IN_EVALUATE if self._command == "evaluate" else ())
        keys += tuple(key for key in now if key not in EnvSettings.model_fields)  # a subclass's may change the scores
        before = {key: earlier.settings.get(key, now[key]) for key in keys}
        if changes := [
            f"  env.{key} was {old}, and is now {now[key]}" for key, old in before.items() if old != now[key]
        ]:
            raise InputError(
                "\n".join([f"The run in {self.path} cannot go on under other settings:", *changes, _ELSEWHERE])
            )

    def _require_same_conditions(self, earlier: RunState, device: DeviceInfo, model: str) -> None:
        """Equal settings can settle differently on another host: `devices: auto` may now mean the CPU, and so C++."""
        facts: list[tuple[str, str | None, str]] = [("in", earlier.language, device.language)]
        if self._command != "serve":  # there, the model changes by design
            facts.append(("of", earlier.model, model))
        if self._command == "evaluate":  # elsewhere, speeds are compared only within a group
            facts.append(("timed on", earlier.device, device.name))
        for relation, before, now in facts:
            if before not in (None, now):
                raise InputError(f"{self.path} holds samples {relation} {before}, not {relation} {now}. {_ELSEWHERE}")

    def _require_same_questions(self, earlier: RunState, held_out: Sequence[Problem], prompts: str | None) -> None:
        """By content, since a dataset may move, and a folder may be edited where it is."""
        if earlier.prompts_digest not in (None, prompts):
            raise InputError(f"The templates in env.prompts have changed since {self.path} began. {_ELSEWHERE}")
        if gone := sorted({name for name, _ in earlier.problems} - {problem.id for problem in held_out}):
            raise InputError(f"{self.path} holds samples of {listed(gone)}, no longer selected. {_ELSEWHERE}")

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """After one failure nothing more is written, so that whatever it tore stays at the end of its file."""
        if self._failure:
            raise self._failure
        try:
            with writing(path, self.how_to_go_on):
                yield
        except HostError as error:
            self._failure = error
            raise

    def _append(self, path: Path, lines: Iterable[str]) -> None:
        if data := "".join(f"{line}\n" for line in lines).encode():
            with self._writing(path), path.open("a+b") as file:
                # Resuming trims the folder's own files, but not `data_path_to_save_groups`.
                torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
                file.write((b"\n" if torn else b"") + data)

    def _replace(self, path: Path, text: str) -> None:
        with self._writing(path), replacing(path) as file:
            file.write(text)


def _digest(prompts: Path | None) -> str | None:
    if prompts is None:
        return None
    files = sorted(path for pattern in ("**/*.jinja", "examples/*/*.py") for path in prompts.glob(pattern))
    return hashlib.sha256(repr([(str(f.relative_to(prompts)), f.read_bytes()) for f in files]).encode()).hexdigest()
