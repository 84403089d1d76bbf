"""Takes a submission through its builds and its judging, wherever those run, and decides whose fault a failure is."""

import asyncio
import contextlib
import hashlib
import logging
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.judge_pool import JobResult
from kernelbench_env.engine.preparation import Submission
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import NeedsBuild
from kernelbench_env.judge.jobs import Fault, Job, Stage
from kernelbench_env.judge.runners import Rejected
from kernelbench_env.problem import Problem
from kernelbench_env.system.resources import replacing, writing
from kernelbench_env.verdict import Audit, DeviceInfo, Status, Verdict

logger = logging.getLogger(__name__)

ATTEMPTS = 3
RETRY_SECONDS = 0.5  # or a process that is still dying would take every try
MOST_DISTRIBUTIONS = 16  # more than there are, but a problem can make its judge name any
ADMITTED_PER_DEVICE = 64  # further submissions wait, which holds sampling back


class Builds(Protocol):
    """Both add to the submission's extensions, and raise Rejected or HostError."""

    async def prepare(self, submission: Submission) -> None: ...

    async def build(self, submission: Submission, need: NeedsBuild, on_device: bool) -> None: ...


class Judges(Protocol):
    async def run(self, job: Job) -> JobResult:
        """Raises HostError when no device is left."""
        ...


class Dispatcher:
    def __init__(
        self, settings: ScoringSettings, device: DeviceInfo, builds: Builds, judges: Judges, build_workers: int
    ) -> None:
        self._settings, self._device, self._builds, self._judges = settings, device, builds, judges
        self._admission = asyncio.Semaphore(2 * build_workers + ADMITTED_PER_DEVICE * device.count)
        self._audit_cache = AuditCache(settings, device)
        self._fatal_distributions: defaultdict[str, set[str]] = defaultdict(set)
        self.retries = 0

    async def grade(self, submission: Submission) -> Verdict:
        async with self._admission:
            try:
                verdict = await self._grade_with_retries(submission)
            except Rejected as rejected:
                verdict = Verdict(status=rejected.status, feedback=rejected.feedback)
        stages = {name: round(value, 4) for name, value in (submission.seconds | verdict.stage_seconds).items()}
        return verdict.model_copy(update={"stage_seconds": stages})

    async def audit(self, problem: Problem) -> Audit:
        if audit := await asyncio.to_thread(self._audit_cache.get, problem):
            return audit
        conclusive = True  # a problem that brings down the judge every time is unfit
        for _ in range(ATTEMPTS):
            outcome = (await self._judge(problem, None)).outcome
            if isinstance(outcome, Audit):
                if outcome.trainable:  # a reference can fail for a passing reason, such as a download
                    await asyncio.to_thread(self._audit_cache.put, problem, outcome)
                return outcome
            assert isinstance(outcome, Fault)
            conclusive, reason = conclusive and not outcome.shortage, f"The audit failed: {outcome.message}"
            if outcome.of_problem:
                conclusive, reason = True, outcome.message
                break
        device, precision = self._device.name, self._settings.precision
        return Audit(trainable=False, conclusive=conclusive, reason=reason, device=device, precision=precision)

    async def _grade_with_retries(self, submission: Submission) -> Verdict:
        """`unscored` beats failing, so a fault that a submission could cause never counts towards it."""
        ours = disturbances = judges_lost = 0
        while True:
            result = await self._attempt(submission, again=bool(disturbances or judges_lost))
            if isinstance(fault := result.outcome, Verdict):
                return fault
            assert isinstance(fault, Fault)
            if fault.if_repeated:
                if (disturbances := disturbances + 1) == ATTEMPTS:
                    raise Rejected(fault.if_repeated, fault.message)
            elif result.stage.submission and result.judge_is_healthy and not (fault.shortage or fault.of_problem):
                if (judges_lost := judges_lost + 1) == 2:
                    raise Rejected(Status.RUNTIME_ERROR, "Running it brought down the grader twice.")
            elif fault.of_problem or (ours := ours + 1) == ATTEMPTS:
                logger.warning("A submission to %s is unscored: %s", submission.problem.id, fault.message)
                return Verdict(status=Status.UNSCORED, feedback=fault.message)
            else:
                await asyncio.sleep(RETRY_SECONDS)
            self.retries += 1

    async def _attempt(self, submission: Submission, again: bool) -> JobResult:
        """A runner that reaches a new build gives up the device, and starts afresh once the build is done."""
        submission.extensions.clear()  # the cache may have dropped one
        building = self._builds.prepare(submission)
        while True:
            try:
                await building
            except (HostError, OSError) as error:
                return JobResult(Fault(str(error), shortage=True), Stage(), True, 0.0)
            if submission.depth == "compile":
                return JobResult(_as_far_as_compiled(submission), Stage(), True, 0.0)
            result = await self._judge(submission.problem, submission, again)
            submission.seconds["queue"] += result.queue_seconds
            if not isinstance(result.outcome, NeedsBuild):
                return result
            building = self._builds.build(submission, result.outcome, on_device=True)

    async def _judge(self, problem: Problem, submission: Submission | None, again: bool = False) -> JobResult:
        fatal = self._fatal_distributions[problem.digest]
        code, extensions = (submission.code, tuple(submission.extensions)) if submission else (None, ())
        compiled, depth = (submission.compiled, submission.depth) if submission else (b"", "grade")
        timeout, gradients = self._settings.run_timeout, self._settings.gradients
        for _ in range(MOST_DISTRIBUTIONS):
            job = Job(problem, code, extensions, timeout, frozenset(fatal), compiled, again, depth, gradients)
            result = await self._judges.run(job)
            fault, distribution = result.outcome, result.stage.distribution
            if not (isinstance(fault, Fault) and fault.fatal and not fault.shortage and distribution):
                return result
            # A reference may assert on the device that its inputs are in range, which takes the judge with it.
            # Finding that out costs no try, or the first submission would fare worse than the rest.
            fatal.add(distribution)
        return result


def _as_far_as_compiled(submission: Submission) -> Verdict:
    feedback = "It compiles, as far as that can be tried without the device. It has not been run."
    if submission.stopped_at:
        feedback += f" The trial ended early, perhaps only for want of the device:\n{submission.stopped_at}"
    return Verdict(status=Status.CORRECT, depth="compile", feedback=feedback)


class AuditCache:
    """Audits that passed, on disk, keyed by everything that decides them."""

    def __init__(self, settings: ScoringSettings, device: DeviceInfo) -> None:
        self._folder = settings.cache_dir / "audits"
        package = Path(__file__).parents[1]
        sources = sorted(path for part in ("judge/*.*", "harness/*.*", "protocols.py") for path in package.glob(part))
        versions = (hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(), version("torch"))
        rules = settings.model_dump(include={"precision", "protocol", "baseline", "gradients", "weights"})
        self._context = (*versions, device.name, rules)

    def get(self, problem: Problem) -> Audit | None:
        try:
            return Audit.model_validate_json(self._path(problem).read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, problem: Problem, audit: Audit) -> None:
        path = self._path(problem)
        with contextlib.suppress(HostError), writing(path), replacing(path) as file:  # it can be measured again
            file.write(audit.model_dump_json())

    def _path(self, problem: Problem) -> Path:
        return self._folder / f"{hashlib.sha256(repr((problem.digest, self._context)).encode()).hexdigest()}.json"
