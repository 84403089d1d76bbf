"""Loading a problem, while the last problem's runner may still be ending."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import Profile, Work
from kernelbench_env.judge.bench import Bench
from kernelbench_env.judge.jobs import Job
from kernelbench_env.judge.judge import Judge
from kernelbench_env.judge.memory import Memory
from kernelbench_env.judge.reference import BadProblem, Reference
from tests.support.kernels import make_problem


def load(device, events, profile=None, make_quiet=None):
    def profiled(*_):
        events.append("profile")
        return None, 0.0, profile or Profile(steps=())

    tracer = SimpleNamespace(call=lambda *_, **__: (None, 0.0, Work.model_construct()), profile=profiled)
    job = Job(make_problem("return x * x"), None, (), 60.0)

    def announce(stage):
        events.extend([stage.distribution] if stage.distribution else [])

    return Bench(job, device, tracer, ScoringSettings(), announce, make_quiet or (lambda: events.append("quiet")))


def test_the_device_is_quiet_before_anything_is_measured(make_device):
    events = []
    bench = load(make_device(), events)
    assert events == ["quiet", "profile", *bench.distributions]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_state_of_a_scripted_layer_is_restored(make_device):
    reference = Reference(make_problem("return x * x"), make_device())
    norm = reference.model.norm = torch.jit.script(torch.nn.BatchNorm1d(2).eval())
    state = reference.state()
    norm.running_mean.add_(1)
    reference.restore(state)
    assert norm.running_mean.tolist() == [0, 0]


def test_a_runner_that_does_not_end_is_not_the_problems_fault(make_device):
    def make_quiet():
        raise HostError("The fork server did not confirm a runner's end.")

    with pytest.raises(HostError):
        load(make_device(), [], make_quiet=make_quiet)


@pytest.mark.parametrize(("kernels", "busy_ms", "bound"), [(3, 7.0, False), (3, 5.0, True), (400, 7.0, True)])
def test_a_problem_is_launch_bound_if_the_device_waits_or_its_kernels_are_many(make_device, kernels, busy_ms, bound):
    bench = load(make_device(), [], Profile(steps=(), own_ms=busy_ms, kernels=kernels))
    assert bench.is_launch_bound(alone_ms=7.1) is bound


@pytest.mark.parametrize(("free_gib", "enough"), [(70, True), (50, False)])
def test_a_new_problem_waits_for_the_last_runner_unless_most_of_the_card_is_free(monkeypatch, free_gib, enough):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib << 30, 80 << 30))
    assert Memory(gpu=True).is_mostly_free() is enough


@pytest.mark.parametrize("failures", [1, 2])
def test_a_problem_is_too_large_only_if_it_does_not_fit_once_the_last_runner_has_ended(monkeypatch, failures):
    events, judge = [], Judge.__new__(Judge)

    def load_problem(_):
        events.append("load")
        if events.count("load") <= failures:
            raise torch.OutOfMemoryError

    judge._bench, judge._memory = None, Memory(gpu=False)
    judge._load, judge._vacate = load_problem, lambda: events.append("vacate")
    monkeypatch.setattr(Memory, "is_mostly_free", lambda _: True)
    with pytest.raises(BadProblem, match="too large") if failures == 2 else contextlib.nullcontext():
        judge.prepare(None)
    assert events == ["load", "vacate", "load"]
