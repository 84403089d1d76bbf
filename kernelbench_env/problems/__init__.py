"""Problems: their sources, selection and the train/eval split."""

from kernelbench_env.problems.dataset import DEFAULT_DATASET
from kernelbench_env.problems.selection import DEFAULT_PROBLEMS, load_problem, load_problems
from kernelbench_env.problems.split import Split, shuffled, split_problems

__all__ = [
    "DEFAULT_DATASET",
    "DEFAULT_PROBLEMS",
    "Split",
    "load_problem",
    "load_problems",
    "shuffled",
    "split_problems",
]
