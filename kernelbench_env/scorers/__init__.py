"""Scorers turn a completion into a Verdict."""

import os
from typing import Protocol, Self

from kernelbench_env.config import ScoringSettings
from kernelbench_env.problem import Problem
from kernelbench_env.system import extras
from kernelbench_env.verdict import Audit, Depth, DeviceInfo, Verdict


class Scorer(Protocol):
    """An async context manager. Entering it raises HostError unless it can score a known-good kernel."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...

    @property
    def device(self) -> DeviceInfo:
        """Known once the scorer has been entered."""
        ...

    async def score(self, problem: Problem, completion: str, depth: Depth = "grade") -> Verdict:
        """Exactly one verdict. Cancelling the call stops the work.

        A failure of ours has already been retried when it comes back as `unscored`.
        Raises HostError only when no device is left in service.
        """
        ...

    async def audit(self, problem: Problem) -> Audit:
        """Whether the problem is fit to train on. Cached."""
        ...

    def metrics(self) -> dict[str, float]:
        """Counters and gauges since the start."""
        ...

    def device_states(self) -> dict[str, str]:
        """What each device is doing, by its label: `starting`, `idle`, `busy` or `out of service`."""
        ...


__all__ = ["Scorer", "open_scorer"]


def open_scorer(settings: ScoringSettings) -> Scorer:
    """The back end that `settings.scorer` names, to be used with `async with`."""
    if settings.scorer == "local":
        from kernelbench_env.scorers.local import LocalScorer

        return LocalScorer(settings)
    if settings.scorer == "modal":
        extras.require("modal")
        from kernelbench_env.scorers.modal.modal_scorer import ModalScorer

        return ModalScorer(settings)
    if settings.scorer == "ray":
        extras.require("ray")
        # Read at import. Ray would take over SIGTERM, on which the command line closes the scorer.
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
        from kernelbench_env.scorers.ray.ray_scorer import RayScorer

        return RayScorer(settings)

    from kernelbench_env.scorers.service.client import ServiceScorer

    return ServiceScorer(settings)
