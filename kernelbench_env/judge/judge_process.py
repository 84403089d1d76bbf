"""A judge's process: it takes jobs from the pool, and gives exactly one outcome for each."""

import contextlib
import gc
import os
import pickle
import signal
import socket
import traceback
from typing import TYPE_CHECKING

from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import Channel, Interrupted
from kernelbench_env.judge.jobs import (
    MAX_MESSAGE_BYTES,
    SINGLE_THREADED,
    Assignment,
    Begin,
    Cancel,
    Fault,
    Job,
    JobOutcome,
    Stage,
)
from kernelbench_env.judge.runners import BuildLost, BuildWanted, Disturbed

if TYPE_CHECKING:
    from kernelbench_env.judge.judge import Judge


def main(assignment: Assignment, pool: socket.socket, cancel: socket.socket, server: socket.socket) -> None:
    # Ctrl-C is for the pool, which then ends its judges in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # a problem that prints must not reach the output of `score --json`
    os.environ.update(SINGLE_THREADED, CUDA_VISIBLE_DEVICES=assignment.gpu or "")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(assignment.settings.cache_dir / "inductor"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its pool of workers would outlive a killed judge
    channel = Channel(pool, MAX_MESSAGE_BYTES)

    def send(message: JobOutcome | Stage) -> None:
        channel.send(pickle.dumps(message))

    with contextlib.suppress(EOFError, ConnectionError, Interrupted):
        try:
            # Only now, with the device chosen.
            from kernelbench_env.judge.judge import Judge

            begin: Begin = pickle.loads(channel.receive())
            judge = Judge(assignment, begin.probe, server, cancel, send)
        except (EOFError, Interrupted):
            raise
        except Exception as error:
            send(Fault(_message(error), fatal=True))
            os._exit(1)
        gc.freeze()
        send(judge.info)
        while True:
            job = pickle.loads(channel.receive())
            _drain(cancel)
            outcome = _work(judge, job)
            send(outcome)
            if isinstance(outcome, Fault) and outcome.fatal:
                break
            try:
                judge.release_runner()
            except HostError:
                break
    os._exit(0)


def _work(judge: "Judge", job: Job) -> JobOutcome:
    import torch

    from kernelbench_env.judge.reference import BadProblem

    try:
        return judge.audit(job) if job.code is None else judge.grade(job)
    except BuildWanted as wanted:
        return wanted.need
    except Interrupted:
        return Cancel()
    except Disturbed as disturbed:
        return Fault(disturbed.feedback, if_repeated=disturbed.status)
    except BuildLost as lost:
        return Fault(str(lost), shortage=True)
    except BadProblem as error:
        return Fault(f"Problem {job.problem.id} cannot be graded. {error}", of_problem=True)
    except Exception as error:
        # The CUDA context may be lost, and a new judge costs only seconds.
        shortage = isinstance(error, torch.OutOfMemoryError | MemoryError | OSError | HostError)
        return Fault(_message(error), fatal=True, shortage=shortage)


def _drain(cancel: socket.socket) -> None:
    """Forgets a cancellation that came after its job had ended."""
    with contextlib.suppress(BlockingIOError):
        cancel.recv(4096, socket.MSG_DONTWAIT)


def _message(error: Exception) -> str:
    return str(error) if isinstance(error, HostError) else "".join(traceback.format_exception(error, limit=-3))
