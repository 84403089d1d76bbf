"""A run as it goes: its progress, metrics, sample rollouts and advice, for the log and, if switched on, wandb."""

import logging
import math
import textwrap
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelbench_env.errors import HostError
from kernelbench_env.rewards import RewardSettings
from kernelbench_env.runs.evaluation import evaluation_metrics
from kernelbench_env.runs.metrics import Tally, figure
from kernelbench_env.runs.records import Evaluation, Outcome, Sample
from kernelbench_env.runs.state import RunState
from kernelbench_env.settings import Config, EnvSettings
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status


@dataclass
class Progress:
    unit: str
    done: int = 0
    total: int | None = None
    _started: float = field(default_factory=time.monotonic, init=False)

    def __post_init__(self) -> None:
        self._resumed_at = self.done

    def seconds_left(self) -> float | None:
        """At the pace since this start, which what an earlier one did says nothing about."""
        if self.total is None or self.done <= self._resumed_at:
            return None
        return (time.monotonic() - self._started) * max(0, self.total - self.done) / (self.done - self._resumed_at)


logger = logging.getLogger(__name__)

_EXCERPT_LINES = 12
_EXCERPT_CHARS = 800
_PACE_SECONDS = 300


class Pace:
    """How fast something has been counted over the last few minutes."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._counts: deque[tuple[float, int]] = deque(maxlen=100_000)

    def add(self, count: int) -> None:
        self._counts.append((time.monotonic(), count))

    def per_second(self) -> float:
        now = time.monotonic()
        while self._counts and self._counts[0][0] < now - _PACE_SECONDS:
            self._counts.popleft()
        return sum(count for _, count in self._counts) / min(_PACE_SECONDS, max(1, now - self._started))


class Monitor:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.total = Tally()
        self._recent = Tally()
        self._shown: deque[Sample] = deque(maxlen=config.env.num_rollouts_to_keep)
        self._wandb: Any = None
        self._starvation = Starvation(config.env)
        self.verdicts = Pace()
        self.tokens = Pace()
        self.statuses: Counter[Status] = Counter()
        """Of all samples, where `total` leaves out those of evaluations."""

    def resume(self, earlier: RunState) -> None:
        self.total, self.statuses = earlier.tally, earlier.statuses

    def start_wandb(self, project: str | None = None, group: str | None = None) -> None:
        if not self._config.env.use_wandb:
            return
        import wandb

        try:
            self._wandb = wandb.init(
                project=project or "kernelbench-env",
                group=group or None,
                name=self._config.env.wandb_name,
                config=self._config.without_secrets(),
                # wandb would upload the command line, which may hold an API key, and the console's output.
                settings=wandb.Settings(x_disable_meta=True, x_disable_machine_info=True, console="off"),
            )
        except wandb.Error as error:
            raise HostError(f"wandb did not start: {error}\nLog in, or pass --env.use_wandb false.") from error
        self._wandb.define_metric("*", step_metric="step")

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()

    def add_sample(self, sample: Sample) -> None:
        self.statuses[sample.verdict.status] += 1
        self.verdicts.add(1)
        if sample.phase == "train":
            self.total.add_sample(sample)
            self._recent.add_sample(sample)

    def add_group(self, outcome: Outcome, samples: Sequence[Sample]) -> None:
        self.total.add_outcome(outcome)
        count = self._config.env.num_rollouts_per_group_for_logging
        self._shown.extend(sorted(samples, key=_rank, reverse=True)[: None if count == -1 else count])
        parts = [f"{n} {status}" for status, n in Counter(sample.verdict.status for sample in samples).most_common()]
        if best := max((sample.verdict.speedup or 0 for sample in samples), default=0):
            parts.append(f"best {figure(best)}x")
        if best_own := max((sample.verdict.own_speedup or 0 for sample in samples), default=0):
            parts.append(f"best own {figure(best_own)}x")
        if outcome.dropped:
            parts.append(f"dropped ({outcome.dropped})")
        turn = f", turn {outcome.turn}" if samples and self._config.env.max_turns > 1 else ""
        logger.info("%s%s: %s", outcome.problem, turn, ", ".join(parts))
        if warning := self._starvation.warning(outcome, samples):
            logger.warning("%s", warning)

    def report(self, step: int, extra: Mapping[str, float]) -> None:
        """Sample figures cover the time since the last report; group counts cover the whole run."""
        samples, groups = self._recent.sample_metrics(), self.total.group_metrics()
        shown = list(self._shown)
        self._recent = Tally()
        self._shown.clear()
        if samples["samples"]:
            logger.info("Step %d: %s", step, _line({k: v for k, v in samples.items() if v or "/" not in k}))
        logger.info("Groups so far: %s", _line({k: v for k, v in groups.items() if v or "/" not in k}))
        if shown:
            logger.info("%s", _excerpt(max(shown, key=_rank)))
        if self._wandb:
            table = {"train/rollouts": _table(shown)} if shown else {}
            self._wandb.log({"step": step, **_under("train", samples), **_under("groups", groups), **extra, **table})

    def report_training(self, step: int, figures: Mapping[str, float]) -> None:
        logger.info("Trained step %d: %s", step, _line(figures))
        if self._wandb:
            self._wandb.log({"step": step, **_under("trainer", figures)})

    def report_evaluation(self, evaluation: Evaluation) -> None:
        metrics = evaluation_metrics(evaluation)
        model = f" of {evaluation.model}" if evaluation.model else ""
        logger.info("Evaluation at step %d%s: %s", evaluation.step, model, _line(metrics))
        if self._wandb:
            for kind, parts in (("level", evaluation.by_level), ("turn", evaluation.by_turn)):
                for part, figures in parts.items():
                    metrics |= {f"{kind}_{part}/{name}": estimate.value for name, estimate in figures.items()}
            self._wandb.log({"step": evaluation.step, **_under("eval", metrics)})


def _rank(sample: Sample) -> float:
    return -math.inf if sample.reward is None else sample.reward


def _under(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _line(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {float(figure(value, 3)):.10g}" for name, value in metrics.items())


def _excerpt(sample: Sample) -> str:
    lines = (extract_code(sample.text) or sample.text).strip().splitlines()
    start = "\n".join(lines[:_EXCERPT_LINES])[:_EXCERPT_CHARS]
    more = f"\n... {len(lines) - _EXCERPT_LINES} more lines" if len(lines) > _EXCERPT_LINES else ""
    feedback = sample.verdict.feedback.partition("\n")[0]
    heading = f"Best recent sample, on {sample.problem}: {sample.verdict.status}. {feedback}"
    return f"{heading}\n{textwrap.indent(start + more, '    ')}"


def _table(samples: Sequence[Sample]) -> Any:
    import wandb

    shown = ("speedup", "own_speedup", "own_share", "feedback")
    return wandb.Table(
        columns=["problem", "status", "reward", *shown, "completion"],
        data=[
            [s.problem, s.verdict.status.value, s.reward, *(getattr(s.verdict, name) for name in shown), s.text]
            for s in samples
        ],
    )


_GROUPS = 20
_STARVED_SHARE = 0.8
_GROUPS_BETWEEN_WARNINGS = 200


class Starvation:
    """Notices when groups have stopped teaching anything, and says what would help."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._recent: deque[tuple[bool, list[str]]] = deque(maxlen=_GROUPS)
        self._quiet_for = 0

    def warning(self, outcome: Outcome, samples: Sequence[Sample]) -> str | None:
        """To be called with every group."""
        if outcome.signal is None or self._settings.group_size == 1:
            return None
        self._recent.append((outcome.signal, ["cut off" if s.cut_off else s.verdict.status for s in samples]))
        self._quiet_for -= 1
        flat = [endings for signal, endings in self._recent if not signal]
        if len(flat) < _STARVED_SHARE * _GROUPS or len(self._recent) < _GROUPS or self._quiet_for > 0:
            return None
        self._quiet_for = _GROUPS_BETWEEN_WARNINGS
        [(usual, _)] = Counter(ending for endings in flat for ending in endings).most_common(1)
        return (
            f"{len(flat)} of the last {_GROUPS} groups gave no signal, so a trainer learns nothing from them. "
            f"Their samples are mostly `{usual}`. Try {'; '.join(self._remedies(usual))}."
        )

    def _remedies(self, usual: str) -> list[str]:
        env = self._settings
        if usual == "cut off":
            return ["a higher max_token_length and sequence limit", *["thinking_mode false"] * env.thinking_mode]
        if usual == Status.CORRECT:
            remedies = ["harder problems", "a higher temperature", *["a graded reward"] * (env.reward == "fast_p")]
        else:
            graded = env.partial_credit and env.reward == RewardSettings().reward
            remedies = [
                "easier problems (--config starter)",
                *["the default reward with partial_credit"] * (not graded),
            ]
        return [*remedies, "a larger group_size", *["--env.curriculum true"] * (not env.curriculum)]
