"""No batch finds a problem's state or drawn values as an earlier one left them."""

import re

import pytest

from kernelbench_env.judge.reference import Reference
from kernelbench_env.verdict import Status
from tests.judge.test_any_problem import answer, problem_of

DRAWN = {
    "a parameter": {"init": "self.w = nn.Parameter(torch.randn(1))"},
    "a number": {"init": "self.w = torch.rand(1).item()"},
    "a number from Python": {"init": "self.w = random.random()"},
    "a number from NumPy": {"init": "self.w = numpy.random.random()"},
    "an argument": {"init": "self.w = gain", "arguments": "[random.random()]"},
}


@pytest.mark.parametrize("name", DRAWN)
async def test_weights_that_feedback_gave_away_are_not_used_again(scorer, name):
    problem = problem_of(DRAWN[name] | {"forward": "return x.relu() * self.w"})
    told = (await scorer.score(problem, answer("raise ValueError(float(self.w))"), "test")).feedback
    weight = float(re.search(r"ValueError: (\S+)", told)[1])
    code = answer(f"assert float(self.w) != {weight}\nreturn ext.rectify(x) * self.w")
    assert (await scorer.score(problem, code)).status is Status.CORRECT


STATEFUL = {
    "a list": ("self.seen = []", "self.seen.append(0); n = len(self.seen)"),
    "a tensor in a dict": ("self.cache = {'n': torch.zeros(())}", "n = self.cache['n'].add_(1).item()"),
    "a tuple, after None": ("self.last = None", "n = (self.last or [0])[0] + 1; self.last = (n,)"),
    "an attribute that a call makes": ("", "n = self.n = getattr(self, 'n', 0) + 1"),
}


@pytest.mark.parametrize("name", STATEFUL)
async def test_every_batch_finds_the_references_state_new(scorer, name):
    init, counting = STATEFUL[name]
    problem = problem_of({"init": init, "forward": f"{counting}; return x.relu() * n"})
    assert (audit := await scorer.audit(problem)).trainable, audit.reason
    scalings = {"n": Status.CORRECT, "1": Status.WRONG, "(n + 0)": Status.CORRECT}
    for scaling, status in scalings.items():
        verdict = await scorer.score(problem, answer(f"{counting}; return ext.rectify(x) * {scaling}"))
        assert verdict.status is status, verdict.feedback


def test_a_model_that_draws_nothing_is_not_random(make_device):
    problem = problem_of({"init": "self.pool = nn.MaxPool1d(gain)", "arguments": "[2]", "forward": "return x"})
    assert not Reference(problem, make_device()).build.is_random
