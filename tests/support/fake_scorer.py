"""A scorer that reads the verdict off the completion, for tests that are not about scoring.

`python -m tests.support.fake_scorer ...` is the command line with this scorer in place of the real one.
"""

import asyncio
import sys
from typing import Self

from kernelbench_env import cli, scorers
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.verdict import UNTIMED, Audit, DeviceInfo, Status, Verdict


class FakeScorer:
    """A completion is a status's name, `correct SPEEDUP`, `hang` or `no_device`. Anything else is `no_code`."""

    device = DeviceInfo(kind="cpu", name="Fake CPU", language="cpp", memory_bytes=2**30)

    def __init__(self) -> None:
        self.untrainable: set[str] = set()
        self.failing_audits = 0
        self.down = False
        self.audited: list[str] = []
        self.scoring = 0
        self.most_at_once = 0
        self.open = False

    async def __aenter__(self) -> Self:
        self.open = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.sleep(0)
        self.open = False
        print(f"fake scorer closed with {self.scoring} calls running", file=sys.stderr, flush=True)

    async def score(self, problem: Problem, completion: str, depth: str = "grade") -> Verdict:
        word, _, rest = completion.strip().partition(" ")
        self.scoring += 1
        self.most_at_once = max(self.most_at_once, self.scoring)
        try:
            await asyncio.sleep(0.01)
            if word == "hang":
                print("fake scorer hangs", file=sys.stderr, flush=True)
                await asyncio.Event().wait()
        finally:
            self.scoring -= 1
        if word == "no_device":
            raise HostError("No device is left in service.")
        if self.down and word == "correct":
            return Verdict(status=Status.UNSCORED, feedback="The host is in trouble.")
        if word == "correct" and depth in UNTIMED:
            return Verdict(status=Status.CORRECT, depth=depth, feedback="Nothing failed.")
        if word == "correct":
            speedup = float(rest) if rest.replace(".", "", 1).isdecimal() else 1
            return Verdict(
                status=Status.CORRECT,
                speedup=speedup,
                own_speedup=speedup,
                own_share=1,
                kernel_ms=1,
                reference_ms=speedup,
                launched=True,
                uncertainty=0.01,
            )
        return Verdict(status=Status(word) if word in set(Status) else Status.NO_CODE, feedback=rest, launched=True)

    async def audit(self, problem: Problem) -> Audit:
        self.audited.append(problem.id)
        await asyncio.sleep(0.01)
        if self.failing_audits:
            self.failing_audits -= 1
            return Audit(trainable=False, conclusive=False, reason="The host is in trouble.")
        unfit = problem.id in self.untrainable
        return Audit(trainable=not unfit, reason="its output is constant" if unfit else "")

    def metrics(self) -> dict[str, float]:
        return {"most_at_once": self.most_at_once, "in_flight": self.scoring}

    def device_states(self) -> dict[str, str]:
        return {"cpu": "busy" if self.scoring else "idle"}


if __name__ == "__main__":
    scorers.open_scorer = lambda settings: FakeScorer()
    sys.exit(cli.main())
