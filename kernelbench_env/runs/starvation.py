"""Notices when groups have stopped teaching anything, and says what would help."""

from collections import Counter, deque
from collections.abc import Sequence

from kernelbench_env.rewards import RewardSettings
from kernelbench_env.runs.records import Outcome, Sample
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Status

_GROUPS = 20
_STARVED_SHARE = 0.8
_GROUPS_BETWEEN_WARNINGS = 200


class Starvation:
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
