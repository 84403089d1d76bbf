"""Reads a run folder into the data that the page draws. The samples' text is never all in memory uncompressed."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, get_args

import yaml

from kernelbench_env.runs.comparison import compare
from kernelbench_env.runs.evaluation import estimates, fast_p
from kernelbench_env.runs.metrics import Tally
from kernelbench_env.runs.records import Phase, Sample
from kernelbench_env.runs.report.findings import failure_message, suspicion
from kernelbench_env.runs.report.texts import Texts
from kernelbench_env.runs.report.trends import trend
from kernelbench_env.runs.results import counted, read_run, results_of
from kernelbench_env.runs.state import RunState, read_records
from kernelbench_env.system.resources import read_text
from kernelbench_env.verdict import Status


def describe_runs(run_dirs: Sequence[Path], chunks: list[str]) -> dict[str, Any]:
    """The page's index, for one run or two. Their samples' text is appended to `chunks`."""
    runs = [read_run(run_dir) for run_dir in run_dirs]
    comparisons = {}
    for phase in get_args(Phase) if len(runs) == 2 else ():
        a, b = (results_of(*run, phase) for run in runs)
        comparisons[phase] = compare(a, b).model_dump() | {"of": [a.description, b.description]}
    described = [_describe(run_dir, *run, chunks) for run_dir, run in zip(run_dirs, runs, strict=True)]
    return {"runs": described, "comparisons": comparisons}


def _describe(run_dir: Path, state: RunState, samples: list[Sample], chunks: list[str]) -> dict[str, Any]:
    """`samples` lack their text, which is read once more."""
    texts = Texts(chunks, len(samples))
    rows = _Rows()
    notable = _notable(samples)
    problems: dict[str, dict[str, str]] = {}
    for number, (sample, _) in enumerate(islice(read_records(run_dir / "samples.jsonl", Sample), len(samples)), 1):
        with_text = texts.add(number, sample, always=(sample.rollout, sample.episode) in notable)
        rows.add(sample, suspicion(sample.verdict), with_text)
        if sample.problem not in problems:
            problems[sample.problem] = {
                "id": sample.problem,
                "name": sample.problem_name.replace("_", " ").strip(),
                "prompt": "\n\n".join(message.get("content", "") for message in sample.messages),
            }
    texts.close()

    left_out = state.evaluations[-1].left_out if state.evaluations else {}
    whole = counted(samples, state) if state.command == "evaluate" else samples
    return {
        "name": run_dir.resolve().name,
        "settings": _settings(run_dir, state),
        "notes": _notes(texts, left_out, len(samples) - len(whole)),
        "left_out": left_out,
        "groups": {fate: n for fate, n in [("kept", state.tally.kept), *state.tally.dropped.items()] if n},
        "evaluations": [
            evaluation.model_dump(include={"step", "correctness", "metrics"}) for evaluation in state.evaluations
        ],
        "latest": state.evaluations[-1].model_dump(mode="json") if state.evaluations else None,
        "summaries": _summaries(whole),
        "timeline": _timeline(samples),
        "problems": list(problems.values()),
        "failures": list(rows.failures),
        "columns": {**rows.columns, "chunk": [texts.chunk_of.get(n) for n in range(1, len(samples) + 1)]},
    }


class _Rows:
    """What the lists show of each sample, kept by column, which compresses best."""

    def __init__(self) -> None:
        self.columns: defaultdict[str, list[Any]] = defaultdict(list)
        self.failures: dict[tuple[Status, str], int] = {}
        self._episodes: dict[tuple[str, int], int] = {}

    def add(self, sample: Sample, suspicion: str | None, with_text: bool) -> None:
        verdict, failure = sample.verdict, None
        if verdict.status is not Status.CORRECT:
            failure = self.failures.setdefault((verdict.status, failure_message(verdict.feedback)), len(self.failures))
        row = {
            **{name: getattr(sample, name) for name in ("problem", "phase", "step", "turn", "reward")},
            **{name: getattr(verdict, name) for name in ("status", "speedup", "own_speedup")},
            "episode": self._episodes.setdefault((sample.rollout, sample.episode), len(self._episodes)),
            "tokens": sample.completion_tokens,
            "feedback": verdict.feedback if with_text else "",
            "failure": failure,
            "suspicion": suspicion,
        }
        for name, value in row.items():
            self.columns[name].append(value)


def _notable(samples: Sequence[Sample]) -> set[tuple[str, int]]:
    """The episodes that a reader will look for: the suspicious ones, and each problem's fastest in each phase."""
    fastest: dict[tuple[str, ...], tuple[float, Sample]] = {}
    for sample in samples:
        for name in ("speedup", "own_speedup"):
            key, speedup = (sample.problem, sample.phase, name), getattr(sample.verdict, name)
            if speedup and speedup > fastest.get(key, (0,))[0]:
                fastest[key] = speedup, sample
    found = [*(sample for _, sample in fastest.values()), *(each for each in samples if suspicion(each.verdict))]
    return {(sample.rollout, sample.episode) for sample in found}


def _settings(run_dir: Path, state: RunState) -> dict[str, str]:
    """The facts replace settings of the same name, which may have left the choice to the scorer."""
    values = dict(state.settings)
    servers = yaml.safe_load(read_text(run_dir / "settings.yaml")).get("openai")
    for number, server in enumerate(servers if isinstance(servers, list) else [servers]):
        if isinstance(server, dict):
            values |= {f"openai{f'[{number}]' if number else ''}.{key}": value for key, value in server.items()}
    facts = _facts(state)
    return {str(key): "" if value is None else str(value) for key, value in (facts | values | facts).items()}


def _facts(state: RunState) -> dict[str, str]:
    facts = {
        "command": state.command,
        "started": f"{datetime.fromtimestamp(state.started, UTC):%Y-%m-%d %H:%M} UTC",
        "model": state.model or None,
        "tokenizer": state.tokenizer,
        "version": state.version,
        "device": state.device,
        "language": state.language,
    }
    return {key: str(value) for key, value in facts.items() if value is not None}


def _notes(texts: Texts, left_out: Mapping[str, str], unfinished: int) -> list[str]:
    notes = []
    if unfinished:
        notes.append(f"The figures leave out the samples of unfinished rollouts: {unfinished}. Samples lists them.")
    if left_out:
        notes.append(f"The latest evaluation left out {len(left_out)} of its problems. See Problems for why.")
    if texts.share_kept < 1:
        notes.append(
            "Samples count with or without their text. This page has, and searches, the text of about "
            f"{texts.share_kept:.0%} of them, of each problem's fastest, and of all the suspicious ones."
        )
    return notes


def _summaries(samples: Sequence[Sample]) -> dict[str, Any]:
    everything = overview(samples)
    phases = {phase: [sample for sample in samples if sample.phase == phase] for phase in ("train", "eval")}
    return {"all": everything} | {
        phase: everything if len(own) == len(samples) else overview(own) for phase, own in phases.items()
    }


_TIMELINE_POINTS = 60
_LEAST_PER_POINT = 16
_CURVE = [step / 20 for step in range(41)] + [step / 5 for step in range(11, 21)]
_TALLIED = ("samples", "mean_reward", "correctness", "fast_1", "geomean_speedup", "geomean_own_speedup")
_TRENDS = ("mean_reward", "correctness", "geomean_speedup", "geomean_own_speedup")
_OCTAVES = 4
_BINS_PER_OCTAVE = 4


def overview(samples: Sequence[Sample]) -> dict[str, Any]:
    problems, turns = defaultdict(list), defaultdict(list)
    for sample in samples:
        problems[sample.problem].append(sample)
        turns[sample.turn].append(sample)
    figures, estimated = _figures(samples), estimates(samples)
    return {
        "figures": figures
        | {name: estimate.value for name, estimate in estimated.items()}
        | {"problems": len(problems)},
        "intervals": {name: (e.low, e.high) for name, e in estimated.items() if e.low is not None},
        "statuses": figures["statuses"],
        "fast_p": list(fast_p(samples, _CURVE).items()),
        "speedups": _histogram(samples),
        "stages": _stages(samples),
        "turns": [{"turn": turn, **_figures(turns[turn])} for turn in sorted(turns)],
        "problems": [{"id": problem, **_figures(own)} for problem, own in problems.items()],
    }


def _figures(samples: Sequence[Sample]) -> dict[str, Any]:
    tally = Tally()
    for sample in samples:
        tally.add_sample(sample)
    metrics = tally.sample_metrics()
    return {
        **{name: metrics.get(name) for name in _TALLIED},
        "unscored": tally.statuses[Status.UNSCORED],
        "best_speedup": max((sample.verdict.speedup for sample in samples if sample.verdict.speedup), default=None),
        "best_own_speedup": max(filter(None, (sample.verdict.own_speedup for sample in samples)), default=None),
        "statuses": dict(tally.statuses.most_common()),
    }


def _timeline(samples: Sequence[Sample]) -> dict[str, Any]:
    """Of training samples alone, since an evaluation's problems are other ones, and come in a fixed order.

    A point holds whole rollouts. Their samples are alike, so a rollout that was split would look like a trend.
    """
    by_rollout = defaultdict(list)
    for sample in samples:
        if sample.phase == "train":
            by_rollout[sample.rollout].append(sample)
    rollouts, end, points = list(by_rollout.values()), 0, []
    parts = min(len(rollouts), max(2, min(_TIMELINE_POINTS, sum(map(len, rollouts)) // _LEAST_PER_POINT)))
    for part in range(parts):
        own = list(chain(*rollouts[len(rollouts) * part // parts : len(rollouts) * (part + 1) // parts]))
        end += len(own)
        points.append({"end": end, "step": own[-1].step, **_figures(own)})
    known = {name: [point for point in points if point[name] is not None] for name in _TRENDS}
    trends = {name: trend([p["end"] for p in own], [p[name] for p in own]) for name, own in known.items()}
    return {"points": points, "trends": trends}


def _histogram(samples: Sequence[Sample]) -> list[tuple[float, int]]:
    """Each bin's lower edge as a power of two, and its count. The outer bins take all that lies beyond them."""
    reach = _OCTAVES * _BINS_PER_OCTAVE
    counts = Counter(
        max(-reach, min(reach - 1, math.floor(math.log2(sample.verdict.speedup) * _BINS_PER_OCTAVE)))
        for sample in samples
        if sample.verdict.speedup
    )
    return [(index / _BINS_PER_OCTAVE, counts[index]) for index in range(-reach, reach)]


def _stages(samples: Sequence[Sample]) -> dict[str, float]:
    means: defaultdict[str, float] = defaultdict(float)
    for sample in samples:
        for stage, seconds in sample.verdict.stage_seconds.items():
            means[stage] += seconds / len(samples)
    return means
