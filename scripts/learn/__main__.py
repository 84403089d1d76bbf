"""Teaches a small language model to write fast kernels, on the CPU: `python -m scripts.learn FOLDER`, from a checkout.

It scores a teacher's answers, warm-starts on them, trains by RL with a kill halfway, and compares the models before and
after RL on held-out problems. Run it again to go on after a stop.
"""

import argparse
import logging
import os
import sys
from pathlib import Path

from kernelbench_env.errors import KernelBenchEnvError
from scripts.learn.recipe import Plan, Recipe, compare


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vllm-python", default=".venv-vllm/bin/python", help="a Python that has vLLM's CPU build")
    for name, default in Plan()._asdict().items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default, help="%(default)s")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("scripts").setLevel(logging.INFO)
    try:
        plan = Plan(*(getattr(args, name) for name in Plan._fields))
        recipe = Recipe(args.folder.expanduser().absolute(), plan, os.path.expanduser(args.vllm_python))
        warm = recipe.warm_start(recipe.teach())
        return compare(recipe.evaluate("warm", warm), recipe.evaluate("rl", warm, recipe.reinforce(warm)))
    except KernelBenchEnvError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")


if __name__ == "__main__":
    sys.exit(main())
