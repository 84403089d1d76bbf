"""What every scoring back end looks like."""

from typing import Protocol, Self

from kernelbench_env.problem import Problem
from kernelbench_env.verdict import Audit, DeviceInfo, Verdict

OUT_OF_SERVICE = "out of service"


class Scorer(Protocol):
    """An async context manager. Entering it raises HostError unless it can score a known-good kernel."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...

    @property
    def device(self) -> DeviceInfo:
        """Known once the scorer has been entered."""
        ...

    async def score(self, problem: Problem, completion: str) -> Verdict:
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
