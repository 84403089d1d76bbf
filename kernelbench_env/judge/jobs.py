"""What the pool and a judge say to each other. Imports no torch.

A batch of jobs is pickled. A problem can change the judge that it runs in, so outcomes are JSON of bounded size.
"""

from dataclasses import dataclass
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from kernelbench_env.config import ScoringSettings
from kernelbench_env.harness.messages import MAX_REPLY_BYTES, Extension, NeedsBuild
from kernelbench_env.problem import Problem
from kernelbench_env.verdict import Audit, Depth, DeviceInfo, Status, Verdict

MAX_MESSAGE_BYTES = 1 << 30
MOST_SIBLINGS = 8  # in one batch
MAX_OUTCOME_BYTES = 2 * MAX_REPLY_BYTES
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Unless the user sets them. Making and ending a context's work queues, eight by default, holds up the whole driver.
FEW_QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "2", "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1"}


@dataclass(frozen=True)
class Assignment:
    """The device that a judge owns."""

    settings: ScoringSettings
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it; None for the CPU
    core: int  # the judge and its runner alternate on it, so both launch from the same caches; also the CPU device


@dataclass(frozen=True)
class Begin:
    """The probe is built while the judge imports torch, so its path comes as the first job."""

    assignment: Assignment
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
    again: bool = False  # its one retry, for which it has the device to itself
    depth: Depth = "grade"
    gradients: bool = False  # never for the known-good kernel
    loads_weights: bool = False  # it was wrong with those that it drew from the seed


@dataclass(frozen=True)
class Again:
    """The job is to be given to a judge once more, with `again` set, or else `loads_weights`."""

    reason: str
    loads_weights: bool = False


@dataclass(frozen=True)
class Done:
    """Follows a batch's outcomes. They are for its first jobs, in order, and the others are still to do."""


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class Stage:
    """What the judge is about to do, so that the pool knows whom to blame if it dies."""

    distribution: str | None = None  # the reference is about to see these inputs for the first time
    submission: bool = False
    problem: bool = False  # its code is about to run, with no submission on the device


@dataclass(frozen=True)
class Fault:
    """The job failed, and not plainly through the submission's fault."""

    message: str
    fatal: bool = False  # the judge is exiting
    of_problem: bool = False  # another try would end the same way
    harmless: bool = False  # the judge is exiting before it began, only to be rid of an earlier problem
    shortage: bool = False  # of memory, disk or runners: never held against a submission or a problem's inputs
    if_repeated: Status | None = None  # the submission's verdict, should this happen on every try


JobOutcome = DeviceInfo | Verdict | Audit | NeedsBuild | Fault | Cancel | Again
Message = JobOutcome | Stage | Done
_KINDS: dict[bytes, TypeAdapter[Message]] = {kind.__name__.encode(): TypeAdapter(kind) for kind in get_args(Message)}


def encoded(message: Message) -> bytes:
    name = type(message).__name__.encode()
    return name + b" " + _KINDS[name].dump_json(message)


def decoded(payload: bytes) -> Message | None:
    """None for anything that `encoded` does not give."""
    name, _, text = payload.partition(b" ")
    try:
        return _KINDS[name].validate_json(text)
    except (KeyError, ValidationError):
        return None
