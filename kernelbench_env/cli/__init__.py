"""The command line.

A command is a module here with `async def run(args, config) -> int` and, if it takes more than settings,
`add_arguments(parser)`. Only the chosen one is imported, and it keeps slow imports inside `run`.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from kernelbench_env import __version__
from kernelbench_env.errors import InputError, KernelBenchEnvError

COMMANDS = {
    "serve": "feed scored groups to an Atropos trainer",
    "process": "write scored groups to a folder, without a trainer",
    "evaluate": "measure correctness and fast_p on the held-out problems",
    "score": "grade answer files against one problem",
    "audit": "measure which problems can tell right from wrong on this device",
    "doctor": "check that this machine can build and score kernels",
    "report": "write a run's report, as one HTML page",
    "export": "turn a run into datasets, or into KernelBench's file layout",
    "inspect": "verify a run folder, and a trainer's checkpoint",
    "scorer": "serve this machine's devices over HTTP",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for other failures, and 128 + N after signal N."""
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except KernelBenchEnvError as error:
        return status_of(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains again
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.filename is None:
            raise
        _complain(f"Cannot use {error.filename}: {error.strerror}.")  # even `Path.is_file` raises in a closed folder
        return 1


def status_of(error: KernelBenchEnvError) -> int:
    """Prints the error, and returns its exit status."""
    _complain(str(error))
    return 2 if isinstance(error, InputError) else 1


def refuse_unknown(arguments: Sequence[str]) -> None:
    if arguments:  # only the first is named: what follows a mistyped flag may be an API key
        raise InputError(f"unexpected argument {arguments[0].partition('=')[0]}. Settings look like --env.KEY VALUE.")


def _complain(message: str) -> None:
    from kernelbench_env.cli.terminal import printable

    print(f"error: {printable(message)}", file=sys.stderr)


def _dispatch(argv: Sequence[str]) -> int:
    # Imported late: a spawned worker imports the program's main module again, and needs none of this.
    from kernelbench_env.cli.signals import run_until_signal
    from kernelbench_env.cli.terminal import settings_help, start_logging
    from kernelbench_env.settings import load_config, split_flags
    from kernelbench_env.settings.keys import hide_keys

    flags, arguments = split_flags(argv)
    parser = argparse.ArgumentParser(
        prog="kernelbench-env", description="An RL environment that teaches language models to write fast GPU kernels."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if arguments[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            command.epilog = settings_help()
            command.add_argument("--config", metavar="FILE_OR_NAME", help="a YAML file, or a shipped config's name")
            if hasattr(module, "add_arguments"):
                module.add_arguments(command)

    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    args, unknown = parser.parse_known_args(arguments)
    refuse_unknown(unknown)
    config = load_config(args.config, flags)
    start_logging()
    hide_keys(config)
    return run_until_signal(module.run(args, config))
