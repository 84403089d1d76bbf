"""Which results a person should read before believing them."""

from kernelbench_env.verdict import Status, Verdict

_NEAR_LIMIT = 0.9
# Many references are at the limit themselves, and a kernel that only matches one is no surprise.
_CLEAR_GAIN = 1.1
_LARGE_SPEEDUP = 10
_REASON_CHARS = 160


def suspicion(verdict: Verdict) -> str | None:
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
