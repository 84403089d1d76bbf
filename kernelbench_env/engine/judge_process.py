"""A judge's process: it confines itself, takes batches of jobs from the pool, and gives their outcomes."""

import contextlib
import gc
import os
import pickle
import socket
import subprocess
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernelbench_env import confinement
from kernelbench_env.confinement.privileges import hide_from_root_peers
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import Channel, Interrupted
from kernelbench_env.judge.jobs import MAX_MESSAGE_BYTES, Begin, Cancel, Done, Fault, Job, JobOutcome, Message, encoded

if TYPE_CHECKING:
    from kernelbench_env.judge.judge import Judge

MAX_FAULT_CHARS = 10_000


def main(policy: confinement.Policy, pool: socket.socket, cancel: socket.socket, server: socket.socket) -> None:
    if policy.gpu:
        _make_device_files()
    layers = confinement.confine(policy)  # before torch, while there is one thread
    hide_from_root_peers()
    channel = Channel(pool, MAX_MESSAGE_BYTES)

    def send(*messages: Message) -> None:
        for message in messages:
            channel.send(encoded(message))

    with contextlib.suppress(EOFError, ConnectionError, Interrupted):
        try:
            from kernelbench_env.judge.judge import Judge

            begin: Begin = pickle.loads(channel.receive())
            judge = Judge(begin.assignment, begin.probe, server, cancel, send)
        except (EOFError, Interrupted):
            raise
        except Exception as error:
            send(Fault(_message(error), fatal=True), Done())
            os._exit(1)
        gc.freeze()
        both = tuple(layer for layer in judge.info.confinement if layer in layers)
        send(judge.info.model_copy(update={"confinement": both}), Done())
        while True:
            jobs = pickle.loads(channel.receive())
            _drain(cancel)
            outcomes = _work(judge, jobs)
            send(*outcomes, Done())
            if isinstance(outcomes[0], Fault) and outcomes[0].fatal:
                break
    os._exit(0)


def _make_device_files() -> None:
    """On a host where nothing has used CUDA yet, its first user has them made, which a confined one cannot."""
    if not os.path.exists("/dev/nvidia-uvm"):
        code = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
        subprocess.run([sys.executable, "-I", "-S", "-c", code], stderr=subprocess.DEVNULL)


def _work(judge: "Judge", jobs: Sequence[Job]) -> Sequence[JobOutcome]:
    import torch

    from kernelbench_env.harness.residue import Residue
    from kernelbench_env.judge.reference import BadProblem

    try:
        return [judge.audit(jobs[0])] if jobs[0].code is None else judge.grade(jobs)
    except Interrupted:
        return [Cancel()]
    except Residue as residue:
        return [Fault(str(residue), fatal=True, harmless=True)]
    except BadProblem as error:
        return [Fault(f"Problem {jobs[0].problem.id} cannot be graded. {error}", of_problem=True)] * len(jobs)
    except Exception as error:
        # The CUDA context may be lost, and a new judge costs only seconds.
        shortage = isinstance(error, torch.OutOfMemoryError | MemoryError | OSError | HostError)
        return [Fault(_message(error), fatal=True, shortage=shortage)]


def _drain(cancel: socket.socket) -> None:
    """Forgets a cancellation that came after its job had ended."""
    with contextlib.suppress(BlockingIOError):
        cancel.recv(4096, socket.MSG_DONTWAIT)


def _message(error: Exception) -> str:
    text = str(error) if isinstance(error, HostError) else "".join(traceback.format_exception(error, limit=-3))
    return text[-MAX_FAULT_CHARS:].encode(errors="replace").decode()


if __name__ == "__main__":
    main(confinement.Policy.from_json(sys.argv[-1]), *(socket.socket(fileno=int(word)) for word in sys.argv[1:-1]))
