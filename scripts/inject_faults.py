"""The long form of tests/test_faults.py, for docs/measurements.md: `python -m scripts.inject_faults`."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from kernelbench_env.config import ScoringSettings
from tests.support.faults import FAULTS, undisturbed_and_disturbed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help=f"each has all {len(FAULTS)} kinds of fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache-dir", type=Path, default=ScoringSettings().cache_dir, help="for its headers")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        calm, result = undisturbed_and_disturbed(Path(folder), arguments.cache_dir, arguments.seed, arguments.rounds)
    same = result.figures == calm.figures
    print(json.dumps({"faults": result.struck.total(), **vars(result), "same_figures": same}, indent=2))
    return int(bool(result.blamed or result.lost or not same))


if __name__ == "__main__":
    sys.exit(main())
