"""Problems: which ones the `problems` setting names, the train/eval split, and the order of training."""

from kernelbench_env.problems.dataset import DEFAULT_DATASET
from kernelbench_env.problems.selection import DEFAULT_PROBLEMS, load_apart, load_problem, load_problems
from kernelbench_env.problems.split import Split, shuffled, split_problems

__all__ = [
    "DEFAULT_DATASET",
    "DEFAULT_PROBLEMS",
    "Split",
    "load_apart",
    "load_problem",
    "load_problems",
    "shuffled",
    "split_problems",
]
