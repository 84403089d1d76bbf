"""A judge's process: it confines itself, takes jobs from the pool, and gives exactly one outcome for each."""

import contextlib
import gc
import os
import pickle
import socket
import subprocess
import sys
import traceback
from typing import TYPE_CHECKING

from kernelbench_env import confinement
from kernelbench_env.confinement.privileges import hide_from_root_peers
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import Channel, Interrupted
from kernelbench_env.judge.jobs import (
    MAX_MESSAGE_BYTES,
    Begin,
    Cancel,
    Fault,
    Job,
    JobOutcome,
    Stage,
    encoded,
)
from kernelbench_env.judge.runners import BuildLost, BuildWanted, Disturbed

if TYPE_CHECKING:
    from kernelbench_env.judge.judge import Judge

MAX_FAULT_CHARS = 10_000


def main(policy: confinement.Policy, pool: socket.socket, cancel: socket.socket, server: socket.socket) -> None:
    if policy.gpu:
        _make_device_files()
    layers = confinement.confine(policy)  # before torch, while there is one thread
    hide_from_root_peers()
    channel = Channel(pool, MAX_MESSAGE_BYTES)

    def send(message: JobOutcome | Stage) -> None:
        channel.send(encoded(message))

    with contextlib.suppress(EOFError, ConnectionError, Interrupted):
        try:
            from kernelbench_env.judge.judge import Judge

            begin: Begin = pickle.loads(channel.receive())
            judge = Judge(begin.assignment, begin.probe, server, cancel, send)
        except (EOFError, Interrupted):
            raise
        except Exception as error:
            send(Fault(_message(error), fatal=True))
            os._exit(1)
        gc.freeze()
        both = tuple(layer for layer in judge.info.confinement if layer in layers)
        send(judge.info.model_copy(update={"confinement": both}))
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


def _make_device_files() -> None:
    """On a host where nothing has used CUDA yet, its first user has them made, which a confined one cannot."""
    if not os.path.exists("/dev/nvidia-uvm"):
        code = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
        subprocess.run([sys.executable, "-I", "-S", "-c", code], stderr=subprocess.DEVNULL)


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
    text = str(error) if isinstance(error, HostError) else "".join(traceback.format_exception(error, limit=-3))
    return text[-MAX_FAULT_CHARS:].encode(errors="replace").decode()


if __name__ == "__main__":
    main(confinement.Policy.from_json(sys.argv[-1]), *(socket.socket(fileno=int(word)) for word in sys.argv[1:-1]))
