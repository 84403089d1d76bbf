"""A corpus's small rows are grown, and everything that reads a run agrees on their sizes."""

import json
import uuid

import pytest

from kernelbench_env import Grader, cli
from kernelbench_env.problems import load_problem, load_problems
from kernelbench_env.rollout import growth
from kernelbench_env.rollout.growth import Growth
from kernelbench_env.settings import EnvSettings
from kernelbench_env.sizes import resized, ways_to_grow
from kernelbench_env.verdict import Audit
from tests.support.commands import records
from tests.support.kernels import make_problem
from tests.support.recorded import sample, write_run


def source_of(top, inputs, arguments="", forward="return x.relu()"):
    source = make_problem(forward, inputs).source.replace("return []", f"return [{arguments}]")
    return f"{top}\n{source}"


SMALL = source_of("rows, width = 4, 8", "torch.randn(rows, width)")


def corpus(tmp_path, *sources):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"code": source}) + "\n" for source in sources))
    return str(path)


@pytest.mark.parametrize(
    ("top", "inputs", "arguments", "ways"),
    [
        ("n, w = 3, 5", "torch.rand(n, w)", "", ["n, w = 30, 5", "n, w = 3, 50"]),
        ("n, w = 3, 5", "torch.rand(n, w)", "w", ["n, w = 30, 5"]),
        ("n, w = 3, 5", "torch.rand(n, w)", "n, w", []),
        ("batch = 3; shape = (batch, 5)", "torch.rand(*shape)", "shape", ["batch = 30;"]),
        ("", "'é', torch.rand([4, 4]), torch.randint(0, 9, (4,))", "", ["([40, 4]), torch.randint(0, 9, (40,))"]),
        ("", "torch.rand(2, 3), torch.ones(size=(3,))", "", ["(20, 3), torch.ones(size=(3,))", "(size=(30,))"]),
        ("a = b; b = a", "torch.rand(a), torch.rand(()), torch.tensor([1.0])", "", []),
    ],
)
def test_the_batch_grows_first_and_a_weights_size_never(top, inputs, arguments, ways):
    problem = make_problem("").model_copy(update={"source": source_of(top, inputs, arguments)})
    found = [resized(problem, {at: 10 * size for at, size in way.items()}) for way in ways_to_grow(problem.source)]
    assert len(found) == len(ways)
    assert all(text in grown.source and grown.id == problem.id for text, grown in zip(ways, found, strict=True))


async def test_a_row_is_grown_in_a_size_that_its_reference_accepts(scorer, tmp_path):
    # By sleeping, it takes the least time once it has 256 elements, however quick the host is.
    forward = "assert len(x) == 4; __import__('time').sleep(0.2 * (x.numel() >= 256)); return x.relu()"
    source = source_of(f"rows, width = 4, 8  # {uuid.uuid4()}", "torch.randn(rows, width)", forward=forward)
    settings = EnvSettings(problems="all", dataset=corpus(tmp_path, source), eval_fraction=0, min_reference_ms=200)
    grader = Grader(scorer, settings)
    [stated], [grown] = grader.split.train, await grader.problems()
    assert grown.id == stated.id and "rows, width = 4, 128 " in grown.source
    assert "rows, width = 4, 128 " in grader.messages(stated.id)[-1]["content"]
    assert (await scorer.audit(grown)).data_bytes == 16 * (await scorer.audit(stated)).data_bytes
    for width, status in ((128, "no_kernel"), (8, "runtime_error")):
        answer = f"class ModelNew(Model):\n    def forward(self, x):\n        return x.view(4, {width}).relu()\n"
        assert (await grader.grade(stated.id, answer)).verdict.status == status


@pytest.fixture
def device(fake_scorer, monkeypatch):
    """The fake scorer, with a reference whose time follows `rows`. It notes the rows of what it scores."""
    fake_scorer.ms_per_row, fake_scorer.scored, score = 0.005, [], fake_scorer.score

    def rows_of(problem):
        return int(problem.source.partition("rows, width = ")[2].partition(",")[0] or 1)

    async def audit(problem):
        rows = rows_of(problem)
        return Audit(trainable=True, reference_ms=fake_scorer.ms_per_row * rows, data_bytes=64 * rows)

    async def noting(problem, completion):
        fake_scorer.scored.append(rows_of(problem))
        return await score(problem, completion)

    monkeypatch.setattr(fake_scorer, "audit", audit)
    monkeypatch.setattr(fake_scorer, "score", noting)
    return fake_scorer


async def test_only_a_corpuss_quick_rows_grow(device, tmp_path):
    row = load_problem("all", corpus(tmp_path, SMALL))
    assert await Growth(device, EnvSettings()).sizes(row) == {"1:14": 32}
    others = [row.model_copy(update={"id": name}) for name in ("1/19", "starter/relu", "generated/3", "mine.py")]
    for problem in (*others, resized(row, {"1:14": 8})):
        assert await Growth(device, EnvSettings()).sizes(problem) == {}
    for changes in ({"min_reference_ms": 0}, {"min_reference_ms": 0.01}, {"protocol": "kernelbench"}):
        assert await Growth(device, EnvSettings(**changes)).sizes(row) == {}


async def test_a_row_that_stays_quick_at_the_largest_size_keeps_its_own(device, tmp_path, monkeypatch):
    monkeypatch.setitem(growth.MOST_BYTES, "cpu", 64 * 16)
    assert await Growth(device, EnvSettings()).sizes(load_problem("all", corpus(tmp_path, SMALL))) == {}


def test_resuming_and_replaying_keep_the_sizes_on_another_device(device, command, server, run_dir, tmp_path):
    selection = {"problems": "all", "dataset": corpus(tmp_path, SMALL), "eval_fraction": 0}
    answers = server("correct 2", "wrong")
    assert command("process", answers, total_steps=1, **selection)[0] == 0
    device.ms_per_row /= 8
    assert command("process", answers, total_steps=2, **selection)[0] == 0
    assert command("process", replay=run_dir, run_dir=tmp_path / "again", **selection)[0] == 0
    assert set(device.scored) == {32}
    [row] = load_problems("all", selection["dataset"])
    samples = records(run_dir / "samples.jsonl") + records(tmp_path / "again/samples.jsonl")
    assert len(samples) >= 16
    for each in samples:
        assert (each["problem"], each["problem_digest"], each["problem_sizes"]) == (row.id, row.digest, {"1:14": 32})
        assert "rows, width = 32, 8" in each["messages"][-1]["content"]


def test_held_out_rows_keep_their_sizes(device, command, server, tmp_path):
    selection = {"eval_problems": "all", "eval_dataset": corpus(tmp_path, SMALL)}
    assert command("evaluate", server("correct 2"), **selection)[0] == 0
    assert set(device.scored) == {4}


def test_the_audit_command_reports_the_grown_row(device, command, tmp_path):
    _, out, _ = command("audit", None, "--json", problems="all", dataset=corpus(tmp_path, SMALL))
    assert json.loads(out)["reference_ms"] == pytest.approx(32 * device.ms_per_row)


async def test_a_grader_grades_what_it_showed(device, tmp_path):
    settings = EnvSettings(problems="all", dataset=corpus(tmp_path, SMALL), eval_fraction=0)
    [row] = settings.split().train
    hasty = Grader(device, settings)
    assert "rows, width = 4, 8" in hasty.messages(row.id)[-1]["content"]
    await hasty.grade(row.id, "wrong")
    await Grader(device, settings).grade_group(row, ["wrong"])
    await Grader(device, settings).grade_group(row.id, ["wrong"])
    assert device.scored == [4, 4, 32]


def test_an_exported_answer_takes_the_grown_sizes_from_its_problem(tmp_path):
    dataset = corpus(tmp_path, SMALL)
    row = load_problem("all", dataset)
    code = "class ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x.view(rows, width)\n"
    grown = {"problem": row.id, "problem_digest": row.digest, "problem_sizes": {"1:14": 32}}
    samples = [sample(2.0, {"own_speedup": 2, "own_share": 1}, text=f"```python\n{code}```", **grown)]
    run = write_run(tmp_path / "run", samples, {"problems": "all", "dataset": dataset})
    assert cli.main(["export", str(run)]) == 0
    assert "rows, width = (32, 8)" in records(run / "export/sft.jsonl")[0]["completion"][0]["content"]
