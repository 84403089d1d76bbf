"""A problem's workloads: new values for its top-level names, which `get_inputs` and `get_init_inputs` read."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from kernelbench_env.problem import MOST_WORKLOADS
from kernelbench_env.verdict import Sizes


class BadWorkloads(ValueError):
    pass


def workloads_of(problem: dict[str, Any]) -> list[Sizes]:
    """From the problem's globals. Without `get_workloads` there is one, which changes nothing."""
    if "get_workloads" not in problem:
        return [{}]
    listed = list(itertools.islice(problem["get_workloads"]() or (), MOST_WORKLOADS + 1))
    if not 0 < len(listed) <= MOST_WORKLOADS:
        count = f"over {MOST_WORKLOADS:,}" if listed else "no"
        raise BadWorkloads(f"It has {count} workloads. `get_workloads` must give from 1 to {MOST_WORKLOADS:,}.")
    distinct = {}
    for sizes in listed:
        if not isinstance(sizes, dict):
            raise BadWorkloads(f"`get_workloads` must give a list of dicts, and gave a {type(sizes).__name__}.")
        if unknown := [name for name in sizes if name not in problem]:
            raise BadWorkloads(
                f"A workload sets `{str(unknown[0])[:80]}`, which is not a top-level name of the problem."
            )
        try:
            distinct[json.dumps(sizes, sort_keys=True, allow_nan=False)] = sizes
        except (TypeError, ValueError) as error:
            raise BadWorkloads(f"A workload may hold only numbers, strings, and lists of them. {error}") from None
    return list(distinct.values())


@contextlib.contextmanager
def sized(problem: dict[str, Any], sizes: Sizes) -> Iterator[None]:
    stated = {name: problem[name] for name in sizes}
    problem.update(sizes)
    try:
        yield
    finally:
        problem.update(stated)
