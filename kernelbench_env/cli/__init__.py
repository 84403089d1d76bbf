"""The command line.

A command is a module here with `async def run(args, config) -> int` and, if it takes more than settings,
`add_arguments(parser)`. Only the chosen one is imported, and it keeps slow imports inside `run`.
"""

import argparse
import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernelbench_env import __version__
from kernelbench_env.errors import InputError, KernelBenchEnvError

if TYPE_CHECKING:
    from kernelbench_env.settings import Config

COMMANDS = {
    "train": "train a model: starts vLLM, the Atropos API, this environment and a trainer",
    "serve": "feed scored groups to an Atropos trainer that you start",
    "process": "write scored groups to a folder, without a trainer",
    "evaluate": "measure correctness and fast_p on the held-out problems",
    "compare": "give the paired differences of two evaluations, with intervals and p-values",
    "prompt": "print what the model is asked for one problem",
    "score": "grade answer files against one problem",
    "audit": "measure which problems can tell right from wrong on this device",
    "doctor": "check that this machine can build and score kernels",
    "report": "write a run's report, as one HTML page",
    "export": "turn a run into datasets, KernelBench's file layout, or importable kernels",
    "inspect": "verify a run folder, and a trainer's checkpoint",
    "scorer": "serve this machine's devices over HTTP",
    "mcp": "offer compile, test and profile to a coding agent, over MCP on standard input",
}
_SLOW_TO_START = ("train", "serve", "process", "evaluate", "score", "audit", "scorer")


def main(
    argv: Sequence[str] | None = None, *, environment: type | None = None, defaults: "Config | None" = None
) -> int:
    """Returns the exit status: 2 for bad input, 1 for other failures, and 128 + N after signal N.

    `KernelBenchEnv.cli` passes its class as `environment`, and its `config_init` as `defaults`.
    """
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv, environment, defaults)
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


def refuse_unknown(arguments: Sequence[str], defaults: "Config | None" = None) -> None:
    from kernelbench_env.settings.loading import SECTIONS, closest_setting

    if arguments:  # only the first is named: what follows a mistyped flag may be an API key
        name = arguments[0].partition("=")[0]
        guess = name.startswith("-") and closest_setting(name.lstrip("-"), defaults.sections if defaults else SECTIONS)
        advice = f"Did you mean --{guess}?" if guess and "." in guess else "Settings look like --env.KEY VALUE."
        raise InputError(f"unexpected argument {name}. {advice}")


def _complain(message: str) -> None:
    from kernelbench_env.cli.terminal import printable

    print(f"error: {printable(message)}", file=sys.stderr)


def _dispatch(argv: Sequence[str], environment: type | None, defaults: "Config | None") -> int:
    if argv and argv[0] in _SLOW_TO_START and not {"-h", "--help"} & set(argv):
        print(f"{time.strftime('%H:%M:%S')} Starting `{argv[0]}`, kernelbench-env {__version__}.", file=sys.stderr)

    # Imported late: a spawned worker imports the program's main module again, and needs none of this.
    from kernelbench_env.cli.signals import run_until_signal
    from kernelbench_env.cli.terminal import settings_help, start_logging
    from kernelbench_env.settings import load_config, split_flags
    from kernelbench_env.settings.keys import hide_keys
    from kernelbench_env.settings.loading import SECTIONS

    flags, arguments = split_flags(argv)
    parser = argparse.ArgumentParser(
        prog="kernelbench-env", description="An RL environment that teaches language models to write fast GPU kernels."
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(environment=environment)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if arguments[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            command.epilog = settings_help(defaults.sections if defaults else SECTIONS, name)
            command.add_argument("--config", metavar="FILE_OR_NAME", help="a YAML file, or a shipped config's name")
            if hasattr(module, "add_arguments"):
                module.add_arguments(command)

    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    args, unknown = parser.parse_known_args(arguments)
    refuse_unknown(unknown, defaults)
    config = load_config(args.config, flags, defaults=defaults)
    start_logging()
    hide_keys(config)
    return run_until_signal(module.run(args, config))
