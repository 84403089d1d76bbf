"""Runs another program confined: a bare interpreter confines itself, then becomes that program."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from .layers import confine
from .policy import Policy
from .scratch import private_folder
from .variables import environment

_CANNOT_RUN = 127


def command(policy: Policy, argv: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Wrap `argv`. Start the result with `env=environment(policy)`, in a session of its own."""
    return [*_interpreter("run"), policy.to_json(), *(os.fspath(word) for word in argv)]


def active_layers(gpu: bool = False) -> tuple[str, ...]:
    """The layers that this host offers, found by confining a throwaway process."""
    # Imported here to keep it out of the launcher's start-up.
    import subprocess

    with private_folder() as folder:
        policy = Policy(folder, gpu=gpu)
        argv = [*_interpreter("report"), policy.to_json()]
        return tuple(subprocess.check_output(argv, env=environment(policy), text=True).split())


def run() -> None:
    confine(Policy.from_json(sys.argv[1]))
    # Python ignores these two, and an ignored signal stays ignored across exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.stderr.write(f"cannot run {sys.argv[2]}: {error.strerror}\n")
        sys.exit(_CANNOT_RUN)


def report() -> None:
    sys.stdout.write(" ".join(confine(Policy.from_json(sys.argv[1]))))


def _interpreter(function: str) -> list[str]:
    # Isolated, so that nothing in the folder or the environment is imported before confinement starts.
    parent = str(Path(__file__).absolute().parents[1])
    code = f"import sys; sys.path.append({parent!r}); from confinement.launcher import {function}; {function}()"
    return [sys.executable, "-I", "-S", "-c", code]
