import hashlib
import re
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelbench_env.problems import load_problem, load_problems


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    ("selection", "digest"),
    [
        ("generated/0-1999,generated/999999999", "132e6e94038bad4b"),
        ("generated/cpu/0-1999,generated/cpu/999999999", "aed1fd396a2d9bc3"),
    ],
)
def test_an_id_always_means_the_same_problem(selection, digest):
    """Stored runs rely on this. If it fails, undo the change or put it under a new prefix, and keep the digests."""
    problems = [(problem.id, problem.name, problem.level, problem.source) for problem in load_problems(selection)]
    assert hashlib.sha256(repr(problems).encode()).hexdigest()[:16] == digest


def test_a_problem_does_not_depend_on_the_rest_of_the_selection():
    assert load_problem("generated/37") == load_problems("generated/0-99")[37]


def test_a_thousand_differ_and_are_graded_and_many_have_awkward_sizes():
    problems = load_problems("generated/0-999")
    assert len({problem.source for problem in problems}) == 1000
    assert Counter(problem.level for problem in problems) == {1: 50, 2: 100, 3: 100, 4: 500, 5: 250}
    assert load_problems("generated/0-999:2-3") == [problem for problem in problems if problem.level in (2, 3)]
    assert 400 < sum(bool(re.search(r"^\w+ = \d+[13579]$", problem.source, re.M)) for problem in problems) < 900


def test_the_cpus_problems_differ_from_a_gpus_only_in_size():
    small, large = (
        [re.sub(r"(?m)^(\w+) = \d+$", r"\1", problem.source) for problem in load_problems(f"{prefix}/0-499")]
        for prefix in ("generated/cpu", "generated")
    )
    assert small == large


def test_a_gpus_problems_run_on_the_meta_device_with_tensors_of_a_fitting_size():
    for problem in load_problems("generated/0-99"):
        module = {}
        exec(problem.source, module)
        with torch.device("meta"), torch.no_grad():
            model = module["Model"](*module["get_init_inputs"]())
            with Largest() as largest:
                model(*module["get_inputs"]())
        assert 10**7 < largest.elements < 2**29, problem.id


async def test_the_cpus_problems_pass_the_audit(scorer):
    for problem in load_problems("generated/cpu/0-11"):
        audit = await scorer.audit(problem)
        assert audit.trainable, (problem.id, audit.reason)


@pytest.mark.parametrize(("problems", "warned"), [("generated/3", True), ("generated/cpu/3", False)])
def test_a_run_warns_of_problems_sized_for_another_device(command, server, problems, warned):
    status, _, err = command("process", server("correct 2", "wrong"), problems=problems, eval_fraction=0)
    assert (status, "not sized for this device" in err) == (0, warned)
