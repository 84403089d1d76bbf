"""The samples' text, in compressed chunks that the page unpacks one at a time."""

import base64
import gzip
import json
import zlib
from collections import defaultdict
from typing import Any

from kernelbench_env.runs.records import Sample
from kernelbench_env.runs.tool_calls import Call, Step
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status

MOST_SAMPLES = 60_000
_ALL_PROSE_CHARS = 30_000_000
_PROSE_CHARS = 500
_CHUNK_CHARS = 150_000


def pack(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


class Texts:
    """Appends to `chunks`. A chunk holds one problem's samples, which are alike and so compress well together."""

    def __init__(self, chunks: list[str], samples: int) -> None:
        self.chunk_of: dict[int, int] = {}
        self.share_kept = min(1.0, MOST_SAMPLES / max(samples, 1))
        self._chunks = chunks
        self._prose_chars = max(_PROSE_CHARS, _ALL_PROSE_CHARS // max(samples, 1))
        self._waiting: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        self._chars: defaultdict[str, int] = defaultdict(int)

    def add(self, number: int, sample: Sample, always: bool) -> bool:
        """Whether it is kept. Rollouts are kept whole, so that a sample has its siblings and its earlier turns."""
        if not always and zlib.crc32(sample.rollout.encode()) >= self.share_kept * 2**32:
            return False
        detail = self._detail(sample)
        self._waiting[sample.problem][number] = detail
        self._chars[sample.problem] += len(detail["code"]) + len(detail["text"]) + len(str(detail["calls"]))
        if self._chars[sample.problem] >= _CHUNK_CHARS:
            self._flush(sample.problem)
        return True

    def close(self) -> None:
        for problem in list(self._waiting):
            self._flush(problem)

    def _flush(self, problem: str) -> None:
        details = self._waiting.pop(problem)
        del self._chars[problem]
        self.chunk_of |= dict.fromkeys(details, len(self._chunks))
        self._chunks.append(pack(details))

    def _detail(self, sample: Sample) -> dict[str, Any]:
        verdict = sample.verdict
        code = (extract_code(sample.text) or "").rstrip()
        prose = "[the code]".join(sample.text.rsplit(code, 1)) if code else sample.text
        return {
            **verdict.model_dump(include={"kernel_ms", "reference_ms", "limit_ms", "uncertainty"}),
            **verdict.model_dump(include={"own_share", "device_speedup"}),
            **sample.model_dump(include={"rollout", "episode", "cut_off", "file"}),
            "code": code,
            "text": "" if sample.text.strip() == code.strip() else _ends_of(prose, self._prose_chars),
            "calls": [
                (call.name, call.verdict and call.verdict.status, call.result, self._input(step, call))
                for step in sample.steps
                for call in step.calls
            ],
            "workloads": [workload.model_dump() for workload in verdict.workloads],
            "hotspots": [(hotspot.name, hotspot.share) for hotspot in verdict.hotspots],
            "left_to_torch": [(hotspot.name, hotspot.share) for hotspot in verdict.left_to_torch],
            "stages": list(verdict.stage_seconds.items()),
        }

    def _input(self, step: Step, call: Call) -> str:
        """A call's code is shortened like prose, unless it is the evidence of a cheat."""
        text = step.text if call.code is None else call.code
        return text if call.verdict and call.verdict.status is Status.CHEATED else _ends_of(text, self._prose_chars)


def _ends_of(text: str, chars: int) -> str:
    if len(text) <= chars:
        return text
    half = chars // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} more characters are in samples.jsonl]\n\n{text[-half:]}"
