"""Loading a problem, while the last problem's runner may still be ending."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from kernelbench_env.config import ScoringSettings
from kernelbench_env.judge.judge import Judge
from kernelbench_env.judge.memory import Memory
from kernelbench_env.judge.reference import BadProblem, Reference
from tests.support.kernels import make_problem


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_state_of_a_scripted_layer_is_restored(make_device):
    reference = Reference(make_problem("return x * x"), make_device())
    norm = reference.model.norm = torch.jit.script(torch.nn.BatchNorm1d(2).eval())
    case = reference.run("native")
    norm.running_mean.add_(1)
    reference.forget(case)
    assert norm.running_mean.tolist() == [0, 0]


@pytest.mark.parametrize(("free_gib", "enough"), [(70, True), (30, False)])
def test_a_new_problem_waits_for_the_last_runner_unless_most_of_the_card_is_free(monkeypatch, free_gib, enough):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib << 30, 80 << 30))
    assert Memory(gpu=True).is_mostly_free() is enough


@pytest.mark.parametrize("failures", [1, 2])
def test_a_problem_is_too_large_only_if_it_does_not_fit_once_the_last_runner_has_ended(monkeypatch, failures):
    events, judge = [], Judge.__new__(Judge)

    def load_problem(*_):
        events.append("load")
        if events.count("load") <= failures:
            raise torch.OutOfMemoryError

    vars(judge).update(dict.fromkeys(("_suite", "device", "_tracer", "_announce")), _settings=ScoringSettings())
    judge._memory, judge._clean_state = Memory(gpu=False), SimpleNamespace(restore=list)
    judge._spares = SimpleNamespace(await_ends=lambda: events.append("vacate"), quiet=None)
    monkeypatch.setattr("kernelbench_env.judge.judge.Suite", load_problem)
    monkeypatch.setattr(Memory, "is_mostly_free", lambda _: True)
    with pytest.raises(BadProblem, match="too large") if failures == 2 else contextlib.nullcontext():
        judge._prepare(None)
    assert events == ["load", "vacate", "load"]
