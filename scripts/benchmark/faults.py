"""An evaluation while its processes are killed and its files damaged: the long form of tests/test_faults.py."""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

from kernelbench_env.config import ScoringSettings
from tests.support.faults import FAULTS, undisturbed_and_disturbed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=10, help=f"each has all {len(FAULTS)} kinds of fault")
    parser.add_argument("--seed", type=int, default=0)


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        calm, result = await asyncio.to_thread(
            undisturbed_and_disturbed, Path(folder), settings.cache_dir, arguments.seed, arguments.rounds
        )
    same = result.figures == calm.figures
    print(json.dumps({"faults": result.struck.total(), **vars(result), "same_figures": same}, indent=2))
    sys.exit(bool(result.blamed or result.lost or not same))
