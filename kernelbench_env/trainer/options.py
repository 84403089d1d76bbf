"""The trainer's flags."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from kernelbench_env.errors import InputError


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"train.trainer_args: {message}. docs/training.md lists the trainer's flags.")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ArgumentTypeError("expected a positive number")
        return value

    return number


def parse(arguments: Sequence[str]) -> Namespace:
    parser = _Parser(add_help=False)
    # `train` gives these, from its settings.
    parser.add_argument("--model-name", required=True)
    parser.add_argument("--atropos-url", required=True)
    parser.add_argument("--vllm-port", type=int, required=True)
    parser.add_argument("--device", choices=("cuda", "cpu"), required=True)
    parser.add_argument("--save-path", type=lambda text: Path(text).expanduser().absolute(), required=True)
    parser.add_argument("--seed", type=int, required=True)
    for name in ("--training-steps", "--samples-per-step", "--seq-len", "--lora-r"):
        parser.add_argument(name, type=_positive(int), required=True)
    parser.add_argument("--lr", type=_positive(float), required=True)

    parser.add_argument("--lora-alpha", type=_positive(int))
    parser.add_argument("--lora-target-modules", nargs="+", default=["q_proj", "v_proj"])
    parser.add_argument("--clip-eps", type=_positive(float), default=0.2)
    parser.add_argument("--warmup-steps", type=int, default=0)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:  # only the first is named: what follows a mistyped flag may be a token
        parser.error(f"{unknown[0].partition('=')[0]} is unknown")
    options.lora_alpha = options.lora_alpha or 2 * options.lora_r
    return options
