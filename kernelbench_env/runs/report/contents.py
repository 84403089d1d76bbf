"""Reads a run folder into the data that the page draws. The samples' text is never all in memory uncompressed."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from kernelbench_env.runs.evaluation import estimates, fast_p, of_whole_rollouts
from kernelbench_env.runs.metrics import Tally
from kernelbench_env.runs.records import Sample
from kernelbench_env.runs.report.texts import Texts
from kernelbench_env.runs.state import RunState, load_state, read_records
from kernelbench_env.verdict import Status, Verdict

_PLACE_COLUMNS = ("number", "problem", "phase", "step", "episode", "turn", "tokens")
_RESULT_COLUMNS = ("status", "speedup", "own_speedup", "reward", "suspicion", "chunk")
_CONDITIONS = ("device", "protocol", "precision", "baseline", "reward", "max_turns")


def describe_run(run_dir: Path, chunks: list[str]) -> dict[str, Any]:
    """The run's part of the page's index. Its samples' text is appended to `chunks`."""
    state = load_state(run_dir)
    texts = Texts(chunks, state.samples)
    samples: list[Sample] = []
    problems: dict[str, dict[str, str]] = {}
    suspicions: dict[int, str] = {}
    for number, (sample, _) in enumerate(islice(read_records(run_dir / "samples.jsonl", Sample), state.samples), 1):
        if reason := suspicion(sample.verdict):
            suspicions[number] = reason
        texts.add(number, sample, always=reason is not None)
        if sample.problem not in problems:
            prompt = "\n\n".join(message.get("content", "") for message in sample.messages)
            name = sample.problem_name.replace("_", " ").strip()
            problems[sample.problem] = {"id": sample.problem, "name": name, "prompt": prompt}
        verdict = sample.verdict.model_copy(update={"feedback": "", "hotspots": ()})
        samples.append(sample.model_copy(update={"text": "", "messages": [], "verdict": verdict}))
    texts.close()

    left_out = state.evaluations[-1].left_out if state.evaluations else {}
    counted = _counted(samples, state)
    return {
        "name": run_dir.resolve().name,
        "facts": _facts(state),
        "settings": {str(key): "" if value is None else str(value) for key, value in state.settings.items()},
        "notes": _notes(texts, left_out, len(samples) - len(counted)),
        "left_out": left_out,
        "groups": {fate: n for fate, n in [("kept", state.tally.kept), *state.tally.dropped.items()] if n},
        "evaluations": [evaluation.model_dump(include={"step", "correctness"}) for evaluation in state.evaluations],
        "latest": state.evaluations[-1].model_dump(mode="json") if state.evaluations else None,
        "summaries": _summaries(counted),
        "problems": list(problems.values()),
        "columns": _PLACE_COLUMNS + _RESULT_COLUMNS,
        "rows": _rows(samples, suspicions, texts.chunk_of),
    }


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Notes on the second run, where the two were not measured alike."""
    a, b = (run["settings"] | run["facts"] for run in (first, second))
    notes = [f"Its {key} is {b.get(key)}, and A's is {a.get(key)}." for key in _CONDITIONS if a.get(key) != b.get(key)]
    ours, theirs = ({problem["id"] for problem in run["problems"]} for run in (second, first))
    if ours != theirs:
        notes.append(f"It and A share {len(ours & theirs)} of {len(ours | theirs)} problems, so compare by problem.")
    return notes


def _facts(state: RunState) -> dict[str, str]:
    facts = {
        "command": state.command,
        "started": f"{datetime.fromtimestamp(state.started, UTC):%Y-%m-%d %H:%M} UTC",
        "model": state.model or None,
        "tokenizer": state.tokenizer,
        "version": state.version,
        "device": state.device,
        "language": state.language,
        "protocol": state.settings.get("protocol"),
    }
    return {key: str(value) for key, value in facts.items() if value is not None}


def _counted(samples: list[Sample], state: RunState) -> list[Sample]:
    """`evaluate` plays an unfinished rollout again, and counts only that second play."""
    episodes = state.settings.get("eval_samples") or state.settings.get("group_size")
    return of_whole_rollouts(samples, episodes) if state.command == "evaluate" and episodes else samples


def _notes(texts: Texts, left_out: Mapping[str, str], unfinished: int) -> list[str]:
    notes = []
    if unfinished:
        notes.append(f"The figures leave out the samples of unfinished rollouts: {unfinished}. Samples lists them.")
    if left_out:
        notes.append(f"The latest evaluation left out {len(left_out)} of its problems. See Problems for why.")
    if texts.share_kept < 1:
        notes.append(
            f"Samples count with or without their text. This page has the text of about {texts.share_kept:.0%} of "
            "them, and of all the suspicious ones."
        )
    return notes


def _summaries(samples: Sequence[Sample]) -> dict[str, Any]:
    everything = overview(samples)
    phases = {phase: [sample for sample in samples if sample.phase == phase] for phase in ("train", "eval")}
    return {"all": everything} | {
        phase: everything if len(own) == len(samples) else overview(own) for phase, own in phases.items()
    }


def _rows(samples: Sequence[Sample], suspicions: Mapping[int, str], chunk_of: Mapping[int, int]) -> list[tuple]:
    episodes: dict[tuple[str, int], int] = {}
    rows = []
    for number, sample in enumerate(samples, start=1):
        episode = episodes.setdefault((sample.rollout, sample.episode), len(episodes))
        place = (number, sample.problem, sample.phase, sample.step, episode, sample.turn, sample.completion_tokens)
        result = (sample.verdict.status, sample.verdict.speedup, sample.verdict.own_speedup, sample.reward)
        rows.append((*place, *result, suspicions.get(number), chunk_of.get(number)))
    return rows


_NEAR_LIMIT = 0.9
# Many references are at the limit themselves, and a kernel that only matches one is no surprise.
_CLEAR_GAIN = 1.1
_LARGE_SPEEDUP = 10
_REASON_CHARS = 160


def suspicion(verdict: Verdict) -> str | None:
    """Why a person should read this result before believing it."""
    if verdict.status is Status.CHEATED:
        return verdict.feedback.strip().partition("\n")[0][:_REASON_CHARS] or "It tampered with the grading."
    if verdict.speedup is None or verdict.kernel_ms is None:
        return None
    share = (verdict.limit_ms or 0) / verdict.kernel_ms
    if share >= _NEAR_LIMIT and verdict.speedup >= _CLEAR_GAIN:
        return f"It runs at {share:.0%} of the hardware's limit."
    if verdict.speedup >= _LARGE_SPEEDUP:
        return f"It is {verdict.speedup:.0f} times as fast as the baseline."
    return None


_TIMELINE_POINTS = 60
_LEAST_PER_POINT = 16
_CURVE = [step / 20 for step in range(41)] + [step / 5 for step in range(11, 21)]
_TALLIED = ("samples", "mean_reward", "correctness", "fast_1", "geomean_speedup", "geomean_own_speedup")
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
        "timeline": _timeline(samples),
        "fast_p": [(p, fast_p(samples, p)) for p in _CURVE],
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


def _timeline(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Stretches of equal length, so that every point is as noisy as the next."""
    total = len(samples)
    points = min(total, max(2, min(_TIMELINE_POINTS, total // _LEAST_PER_POINT)))
    spans = [(total * point // points, total * (point + 1) // points) for point in range(points)]
    return [{"end": end, "step": samples[end - 1].step, **_figures(samples[start:end])} for start, end in spans]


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
