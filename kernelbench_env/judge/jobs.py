"""What the pool and a judge say to each other. Both are trusted, so these travel pickled. Imports no torch."""

from dataclasses import dataclass

from kernelbench_env.config import ScoringSettings
from kernelbench_env.harness.messages import Extension, NeedsBuild
from kernelbench_env.problem import Problem
from kernelbench_env.verdict import Audit, DeviceInfo, Status, Verdict

MAX_MESSAGE_BYTES = 1 << 30
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Assignment:
    """The device that a judge owns."""

    settings: ScoringSettings
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it; None for the CPU
    core: int  # the judge and its runner alternate on it, so both launch from the same caches; also the CPU device


@dataclass(frozen=True)
class Begin:
    """The probe is built while the judge imports torch, so its path comes as the first job."""

    probe: str


@dataclass(frozen=True)
class Job:
    """Grade `code`, or audit the problem if there is none."""

    problem: Problem
    code: str | None
    extensions: tuple[Extension, ...]
    run_timeout: float
    fatal_distributions: frozenset[str] = frozenset()
    compiled: bytes = b""


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class Stage:
    """What the judge is about to do, so that the pool knows whom to blame if it dies."""

    distribution: str | None = None  # the reference is about to see these inputs for the first time
    submission: bool = False


@dataclass(frozen=True)
class Fault:
    """The job failed, and not plainly through the submission's fault."""

    message: str
    fatal: bool = False  # the judge is exiting
    of_problem: bool = False  # another try would end the same way
    shortage: bool = False  # of memory, disk or runners: never held against a submission or a problem's inputs
    if_repeated: Status | None = None  # the submission's verdict, should this happen on every try


JobOutcome = DeviceInfo | Verdict | Audit | NeedsBuild | Fault | Cancel
