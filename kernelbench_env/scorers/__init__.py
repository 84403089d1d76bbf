"""Scorers turn a completion into a Verdict."""

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers.base import Scorer

__all__ = ["Scorer", "open_scorer"]


def open_scorer(settings: ScoringSettings) -> Scorer:
    """The back end that `settings.scorer` names, to be used with `async with`."""
    if settings.scorer == "local":
        from kernelbench_env.scorers.local import LocalScorer

        return LocalScorer(settings)

    from kernelbench_env.scorers.service.client import ServiceScorer

    return ServiceScorer(settings)
