"""Finding out, through a scorer, where a kernel can stand in for its problem's model."""

import functools
import textwrap
from dataclasses import dataclass

from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.runs.modules.embedding import embedded
from kernelbench_env.scorers import Scorer
from kernelbench_env.verdict import Audit, Depth, Status, Verdict

MODES = {True: "train", False: "eval"}
DTYPES = {"tf32": "float32", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Unusable(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Fit:
    """What holds of a problem, whatever the kernel."""

    problem: Problem
    signatures: tuple[str, ...]
    training: tuple[bool, ...]
    """The modes in which it can tell right from wrong."""
    writes_inputs: bool


@dataclass(frozen=True)
class Usable:
    fit: Fit
    code: str
    eager: Verdict
    training: tuple[bool, ...]
    reads_weights: bool
    """At every call. Otherwise it keeps something that it derived from them."""


class Checks:
    def __init__(self, scorer: Scorer, settings: ScoringSettings) -> None:
        self._scorer, self._settings = scorer, settings

    async def fit(self, problem: Problem) -> Fit:
        audits = {training: await self._audit(_staged(problem, training)) for training in MODES}
        if not (modes := tuple(training for training, audit in audits.items() if audit.trainable)):
            raise Unusable(f"no kernel for it can be trusted. {audits[True].reason}")
        pure = await self._audit(_staged(problem, modes[0], may_write_inputs=False))
        return Fit(problem, audits[modes[0]].signatures, modes, not pure.trainable)

    async def usable(self, fit: Fit, code: str) -> Usable:
        """Raises Unusable."""
        eager = await self._score(fit.problem, code, "grade")
        if eager.status is not Status.CORRECT:
            raise Unusable(f"graded again with its weights from load_state_dict, it is {failure(eager)}")
        # An optimiser would change the weights before each call, so one that is trained must read them each time.
        for reads_weights in (True,) if self._settings.gradients else (True, False):
            verdicts = {mode: await self._rehearse(fit, code, mode, reads_weights) for mode in fit.training}
            if modes := tuple(mode for mode, verdict in verdicts.items() if verdict.status is Status.CORRECT):
                return Usable(fit, code, eager, modes, reads_weights)
        mode = fit.training[0]
        trial = "with calls of a second instance in between" + ", and weights that change" * reads_weights
        raise Unusable(f"in {MODES[mode]} mode, {trial}, it is {failure(verdicts[mode])}")

    async def _rehearse(self, fit: Fit, code: str, training: bool, reads_weights: bool) -> Verdict:
        arguments = training, reads_weights, self._scorer.device.kind, DTYPES[self._settings.precision]
        staged = _with_rehearsal(code, f"stage_kernel(ModelNew, *{arguments})")
        return await self._score(_staged(fit.problem, training), staged, "test")

    async def _score(self, problem: Problem, code: str, depth: Depth) -> Verdict:
        verdict = await self._scorer.score(problem, code, depth)
        if verdict.status is Status.UNSCORED:
            raise Unusable(f"it could not be graded. {verdict.feedback}")
        return verdict

    async def _audit(self, problem: Problem) -> Audit:
        if not (audit := await self._scorer.audit(problem)).conclusive:
            raise Unusable(f"it could not be audited. {audit.reason}")
        if audit.trainable and not audit.signatures:
            raise HostError("The scorer does not say which inputs it checks. Redeploy it from this release.")
        return audit


def failure(verdict: Verdict) -> str:
    return f"`{verdict.status}`. {' '.join(verdict.feedback.split())[:400]}"


def _staged(problem: Problem, training: bool, may_write_inputs: bool = True) -> Problem:
    source = _with_rehearsal(problem.source, f"stage_problem(Model, {training}, {may_write_inputs})")
    return problem.model_copy(update={"source": source})


def _with_rehearsal(source: str, call: str) -> str:
    """In a function, so that its names do not meet the source's."""
    return f"{source}\n\n\ndef _rehearse():\n{_rehearsal()}\n    {call}\n\n\n_rehearse()\n"


@functools.cache
def _rehearsal() -> str:
    return textwrap.indent(embedded("rehearsal"), "    ")
