import json
import uuid

import pytest

from kernelbench_env.cli import main
from kernelbench_env.verdict import Status
from tests.support.commands import flags
from tests.support.kernels import make_problem, square_solution


def unseen(problem):
    return problem.model_copy(update={"source": f"{problem.source}# {uuid.uuid4()}\n"})


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return x * 0", "Zeros pass"),
        ("return x * 1e-7 + 3", "A constant passes"),
        ("return x * 1e-7 + torch.arange(64.0)", "The output for other inputs passes"),
        ("return x * 1.00001", "Its input passes"),
        ("return torch.nn.functional.dropout(x)", "random numbers"),
        ("return torch.sin(x * 1e9)", "rounding noise"),
        ("return x / 0", "not finite"),
        ("return x @ torch.ones(3)", "Its reference fails: RuntimeError"),
        ("self.n = getattr(self, 'n', 0) + 1; return x[: self.n]", "change between draws"),
        ("return 3", "returns no tensor"),
    ],
)
async def test_a_problem_that_cannot_tell_right_from_wrong_is_left_out_with_its_reason(scorer, forward, reason):
    audit = await scorer.audit(unseen(make_problem(forward)))
    assert not audit.trainable
    assert reason in audit.reason


@pytest.mark.parametrize(
    "forward",
    [
        "return x.relu()",
        "return (x * x).mean()",
        "return x.log()",
        "assert x.min() >= 0; return x.sqrt()",
        "return x.argmax(1), x.sum(0)",
    ],
)
async def test_a_sound_problem_is_trainable_even_if_only_its_own_inputs_suit_it(scorer, forward):
    audit = await scorer.audit(unseen(make_problem(forward)))
    assert audit.trainable, audit.reason


async def test_a_broken_problem_is_not_held_against_the_submission(scorer):
    verdict = await scorer.score(make_problem("raise KeyError('oops')"), square_solution())
    assert verdict.status is Status.UNSCORED
    assert "KeyError" in verdict.feedback


def test_the_command_reports_each_problem_and_keeps_what_it_measured(tmp_path, cache_dir, capfd):
    (tmp_path / "sound.py").write_text(unseen(make_problem("print('noise'); return x * 2")).source)
    (tmp_path / "zero.py").write_text(unseen(make_problem("return x * 0")).source)
    assert main(["audit", "--json", *flags(problems=tmp_path, devices="cpu", cache_dir=cache_dir)]) == 0
    sound, zero = map(json.loads, capfd.readouterr().out.splitlines())
    assert (sound["trainable"], zero["trainable"]) == (True, False)
    stored = [json.loads(path.read_text()) for path in (cache_dir / "audits").glob("*.json")]
    assert sound["reference_ms"] in [audit["reference_ms"] for audit in stored]
