import ast
import json

import pytest

from kernelbench_env.errors import InputError
from kernelbench_env.integrations.grader import open_grader
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_apart, load_problem, load_problems
from kernelbench_env.problems.duplicates import Originals
from kernelbench_env.problems.split import kept_apart
from kernelbench_env.rollout import run
from kernelbench_env.runs.export import Completer
from scripts.benchmark.duplicates import disguised
from tests.support.commands import records

STARTER = load_problems("starter")
RELU = load_problem("starter/relu")
ANSWERS = ("correct 2", "wrong")


def model(*lines, made="pass"):
    forward = "".join(f"        x = {line}\n" for line in lines)
    source = (
        "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\nfrom torch import tanh as squash\n"
        f"class Model(nn.Module):\n    def __init__(self):\n        {made}\n"
        f"    def forward(self, x):\n{forward}        return x\n"
    )
    return Problem(id="model", name="model", source=source)


def drawn(run_dir):
    return {sample["problem"] for sample in records(run_dir / "samples.jsonl")}


def test_renamed_resized_and_reformatted_copies_are_all_dropped(caplog):
    caplog.set_level("INFO", "kernelbench_env")
    held_out, unrelated = STARTER + load_problems("generated/0-99:4-5"), load_problems("generated/100-299:4")
    copies = [Problem(id=f"copy {p.id}", name="copy", source=disguised(p.source, 1)) for p in held_out]
    assert not {copy.source for copy in copies} & {problem.source for problem in held_out}
    train = kept_apart(copies + unrelated, Originals(held_out)).train
    assert set(train) <= set(unrelated)
    assert len(train) > 0.98 * len(unrelated)
    assert f"Dropped {len(copies) + len(unrelated) - len(train)} of {len(copies) + len(unrelated)}" in caplog.text


LONG = ("x.relu()", "x.sin()", "x.cos()", "x.exp()", "x.erf()", "x.abs()")


@pytest.mark.parametrize(
    ("original", "other", "alike"),
    [
        (model("F.relu(x)", "torch.tanh(x)"), model("self.a(x)", "squash(x)", made="self.a = nn.ReLU()"), True),
        (model("torch.matmul(x, x)", "x * 2"), model("x @ x", "torch.mul(x.view(2 * 4, -1), 3)"), True),
        (
            model("self.f(x)", made="self.f = nn.Linear(8, 8)"),
            model("self.g(x)", made="self.g = nn.Linear(n * 2, 3)"),
            True,
        ),
        (model(*LONG), model(*LONG, "x + 1"), True),
        (model(*LONG), model(*LONG[1:]), True),
        (model(*LONG), model(*LONG[2:], "x + 1"), False),
        (model("x.relu()"), model("x.relu()", "x.sum(1)"), False),
        (model("x.relu()"), model("self.relu(x)", made="self.relu = nn.GELU()"), False),
        (model("x[1:]"), model("x[:, ::2]"), False),
    ],
)
def test_problems_are_alike_by_their_operators(original, other, alike):
    assert (Originals([original]).of(other) == original) == alike


def test_a_training_problem_never_has_a_held_out_ones_id():
    namesake = load_problem("starter/gelu").model_copy(update={"id": RELU.id})
    assert [problem.id for problem in kept_apart([RELU, namesake], Originals([RELU])).train] == ["train/starter/relu"]
    with pytest.raises(InputError, match="Nothing is left to train on"):
        kept_apart([RELU], Originals([RELU]))


def test_a_corpus_is_kept_apart_with_one_parse_of_each_row(tmp_path, monkeypatch):
    gelu, renamed = load_problem("starter/gelu").source, disguised(RELU.source, 1).replace("Model", "Net")
    rows = [{"code": code} for code in (RELU.source + "\n", disguised(RELU.source, 0), gelu)]
    rows.append({"code": renamed, "entry_point": "Net"})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    seen, parse = [], ast.parse
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", lambda source: seen.append(source) or parse(source))
        train, held_out = load_apart("all", str(tmp_path / "rows.jsonl"), [RELU])
    assert ([problem.source for problem in train], held_out) == ([gelu], [RELU])
    assert seen == [RELU.source, *(row["code"] for row in rows)]


@pytest.fixture
def apart(tmp_path):
    """Trains on two starter problems, and holds out a copy of one of them from another dataset."""
    row = {"code": disguised(RELU.source, 0), "level": 1, "problem_id": 19}
    (tmp_path / "test.jsonl").write_text(json.dumps(row))
    return {"problems": "starter/relu,starter/gelu", "eval_problems": "1", "eval_dataset": tmp_path / "test.jsonl"}


def test_training_and_evaluation_each_keep_to_their_side(command, server, apart, run_dir, tmp_path):
    status, _, err = command("process", server(*ANSWERS), eval_fraction=1, **apart)
    assert (status, drawn(run_dir)) == (0, {"starter/gelu"})
    assert "Dropped 1 of 2 training problems" in err
    assert "starter/relu (like 1/19)" in err
    assert (
        "env.eval_problems was 1"
        in command("process", server(*ANSWERS), eval_fraction=1, **apart | {"eval_problems": "1/19"})[2]
    )

    apart |= {"problems": "all", "dataset": tmp_path / "is never read"}
    status, out, _ = command(
        "evaluate", server(*ANSWERS), "--trained-in", str(run_dir), run_dir=tmp_path / "b", **apart
    )
    assert (status, drawn(tmp_path / "b")) == (0, {"1/19"})
    assert "trained on none of these" in out
    assert [each.source for each in Completer(tmp_path / "b")._problems.values()] == [disguised(RELU.source, 0)]

    assert command("evaluate", replay=tmp_path / "b", run_dir=tmp_path / "c", **apart)[0] == 0
    assert drawn(tmp_path / "c") == {"1/19"}


async def test_the_python_api_has_the_same_sides(fake_scorer, apart):
    async with open_grader(**apart) as grader:
        assert [[problem.id for problem in await grader.problems(side)] for side in (False, True)] == [
            ["starter/gelu"],
            ["1/19"],
        ]


def test_evaluate_warns_of_a_run_that_trained_on_its_problems(command, server, apart, run_dir, tmp_path):
    (tmp_path / "mine.py").write_text(RELU.source)
    assert command("process", server(*ANSWERS), problems=tmp_path / "mine.py", eval_fraction=0)[0] == 0

    def warnings(folder):
        held_out = apart | {"eval_problems": "1,starter/relu,starter/gelu", "run_dir": tmp_path / folder}
        status, _, err = command("evaluate", server(*ANSWERS), "--trained-in", str(run_dir), **held_out)
        assert status == 0
        return err

    assert "trained on 2 of the 3, or on near-duplicates: 1/19, starter/relu." in warnings("b")
    (tmp_path / "mine.py").unlink()
    err = warnings("c")
    assert "only exact copies" in err
    assert "trained on 1 of the 3" in err


def test_mistakes_show_before_the_run(command, server, run_dir, tmp_path):
    status, _, err = command("evaluate", server("wrong"), "--trained-in", str(tmp_path / "nowhere"))
    assert (status, "run.json" in err, run_dir.exists()) == (2, True, False)
    status, _, err = command("evaluate", server("wrong"), eval_dataset="a/b")
    assert (status, "eval_dataset needs eval_problems" in err) == (2, True)


def test_of_many_problems_the_shorter_are_fitted_to_the_context_when_drawn(
    command, server, tmp_path, run_dir, monkeypatch
):
    monkeypatch.setattr(run, "_MEASURED", 1)
    for name, padding in (("long", 9000), ("longer", 9500), ("short", 0)):
        (tmp_path / f"{name}.py").write_text(f"{RELU.source}# {'x' * padding}\n")
    status, _, err = command("process", server(*ANSWERS, context=8000), problems=tmp_path, eval_fraction=0)
    assert (status, drawn(run_dir)) == (0, {"short.py"})
    assert "Leaving out long.py: its prompt of" in err

    status, _, err = command("process", server(*ANSWERS, context=900), problems="starter", run_dir=tmp_path / "b")
    assert (status, err.count("Leaving out") <= 4) == (2, True)
    assert "No problem is left" in err
