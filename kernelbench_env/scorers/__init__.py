"""Scorers turn a completion into a Verdict."""

import os

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers import extras
from kernelbench_env.scorers.base import Scorer

__all__ = ["Scorer", "open_scorer"]


def open_scorer(settings: ScoringSettings) -> Scorer:
    """The back end that `settings.scorer` names, to be used with `async with`."""
    if settings.scorer == "local":
        from kernelbench_env.scorers.local import LocalScorer

        return LocalScorer(settings)
    if settings.scorer == "modal":
        extras.require("modal")
        from kernelbench_env.scorers.modal.scorer import ModalScorer

        return ModalScorer(settings)
    if settings.scorer == "ray":
        extras.require("ray")
        # Read at import. Ray would take over SIGTERM, on which the command line closes the scorer.
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
        from kernelbench_env.scorers.ray.scorer import RayScorer

        return RayScorer(settings)

    from kernelbench_env.scorers.service.client import ServiceScorer

    return ServiceScorer(settings)
