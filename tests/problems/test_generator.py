import hashlib
import re
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelbench_env.problems import load_apart, load_problem, load_problems
from kernelbench_env.sizes import ways_to_grow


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
        ("generated/llm/0-1999", "0f967a4477d6579d"),
        ("generated/llm/cpu/0-1999", "10d836c61fe5e20d"),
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


@pytest.mark.parametrize("kind", ["generated", "generated/llm"])
def test_the_cpus_problems_differ_from_a_gpus_only_in_size(kind):
    small, large = (
        [re.sub(r"(?m)^(\w+) = \d+$|rows = \[[^]]*]", r"\1", each.source) for each in load_problems(f"{prefix}/0-499")]
        for prefix in (f"{kind}/cpu", kind)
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


def loaded(problem):
    module = {}
    exec(problem.source, module)
    return module


def test_a_language_models_problem_has_several_workloads_and_an_odd_one():
    problems = load_problems("generated/llm/0-199,generated/llm/cpu/0-199")
    assert len({problem.source for problem in problems}) == 400
    assert {problem.level for problem in load_problems("generated/llm/0-19:2-3")} == {2, 3}
    for problem in problems:
        sizes = [next(iter(each.values())) for each in loaded(problem)["get_workloads"]()]
        assert 4 <= len(sizes) <= 8 and sizes == sorted(set(sizes), reverse=True), problem.id
        assert any(size > 4 and size % 2 for size in sizes) and not ways_to_grow(problem.source), problem.id


def test_a_language_models_problem_duplicates_its_like_at_other_sizes_and_no_other():
    kept = load_apart("generated/llm/0-9", "", load_problems("generated/llm/cpu/0-4")).train
    assert kept == load_problems("generated/llm/5-9")


def test_a_language_models_problems_run_forward_and_backward(one_thread):
    for problem in load_problems("generated/llm/cpu/0-99"):
        module = loaded(problem)
        module.update(module["get_workloads"]()[-2])
        trains = not re.search("cache$|_to_", problem.name)
        inputs = [x.requires_grad_(trains and x.is_floating_point() and x.itemsize > 1) for x in module["get_inputs"]()]
        outputs = tree_leaves(module["Model"](*module["get_init_inputs"]())(*inputs))
        assert all(output.float().isfinite().all() and output.float().any() for output in outputs), problem.id
        if trains:
            outputs[0].backward(torch.randn_like(outputs[0]))
            assert inputs[0].grad.isfinite().all() and inputs[0].grad.any(), problem.id


def test_a_gpus_language_model_problems_have_tensors_of_a_fitting_size():
    for problem in load_problems("generated/llm/0-39"):
        if problem.name.endswith("_experts"):  # the meta device cannot tell how many tokens an expert gets
            continue
        module = loaded(problem)
        with torch.device("meta"), torch.no_grad(), Largest() as largest:
            model, inputs = module["Model"](*module["get_init_inputs"]()), module["get_inputs"]()
            if problem.name != "causal_attention":  # which is not fused there
                model(*inputs)
        assert 5 * 10**5 < largest.elements <= 160 << 20, problem.id


async def test_the_cpus_language_model_problems_pass_the_audit(scorer):
    for problem in load_problems("generated/llm/cpu/0-9"):
        audit = await scorer.audit(problem)
        assert audit.trainable, (problem.id, audit.reason)


@pytest.mark.parametrize(
    ("problems", "warned"),
    [("generated/3", True), ("generated/llm/3", True), ("generated/cpu/3,generated/llm/cpu/3", False)],
)
def test_a_run_warns_of_problems_sized_for_another_device(command, server, problems, warned):
    status, _, err = command("process", server("correct 2", "wrong"), problems=problems, eval_fraction=0)
    assert (status, "not sized for this device" in err) == (0, warned)
