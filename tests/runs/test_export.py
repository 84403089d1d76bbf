import json
import subprocess
import sys

import pytest
from datasets import load_dataset

from kernelbench_env import cli
from kernelbench_env.problems import load_problem
from kernelbench_env.runs.records import Outcome
from kernelbench_env.runs.standalone import standing_alone
from kernelbench_env.submission import extract_code
from tests.support import recorded
from tests.support.commands import records
from tests.support.recorded import answer, solution, write_run


def sample(result, verdict=None, **fields):
    """A correct one has done all the work, unless `verdict` says otherwise."""
    whole = {} if isinstance(result, str) else {"own_speedup": result, "own_share": 1}
    return recorded.sample(result, whole if verdict is None else verdict, **fields)


def export(run, *arguments):
    return cli.main(["export", str(run), *map(str, arguments)])


@pytest.fixture
def run(tmp_path):
    later = [{"role": "user", "content": "Fix it."}]
    samples = [
        sample("wrong", episode=0),
        sample(2.0, episode=1),
        sample(0.5, episode=2),
        sample("unscored", episode=3),
        sample(3.0, episode=0, turn=2, messages=later),
        sample(2.0, rollout="b"),
        sample("no_code", rollout="b", episode=1, text="I cannot."),
        sample(9.0, rollout="c", problem="2/7", phase="eval"),
        sample(4.0, rollout="d", problem="starter/relu", cut_off=True),
    ]
    return write_run(tmp_path / "run", samples)


def test_the_datasets_load_and_hold_only_what_should_be_taught(run, tmp_path):
    assert export(run) == 0
    sft, pairs = (
        load_dataset("json", data_files=str(run / "export" / name), split="train", cache_dir=str(tmp_path / "cache"))
        for name in ("sft.jsonl", "preference.jsonl")
    )
    assert list(sft["speedup"]) == [2, 0.5, 3]
    assert sft[0]["completion"] == [{"role": "assistant", "content": answer(2.0)}]
    assert sft[2]["prompt"] == [{"role": "user", "content": "Fix it."}]
    texts = [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in pairs]
    assert texts == [(answer(2.0), answer("wrong")), (answer(2.0), "I cannot.")]


def test_the_selection_can_be_changed(run, tmp_path):
    out = tmp_path / "out"
    assert export(run, "--format", "SFT", "--out", out, "--min-speedup", 2, "--held-out", "--no-reasoning") == 0
    rows = records(out / "sft.jsonl")
    assert [row["speedup"] for row in rows] == [3, 9]
    assert rows[0]["completion"][0]["content"].startswith("Here it is.")
    assert [path.name for path in out.iterdir()] == ["sft.jsonl"]


def test_what_the_reward_would_not_pay_is_taught_only_on_request(tmp_path):
    wrapper, epilogue = {"own_speedup": 1, "own_share": 0.05}, {"own_speedup": 1.2, "own_share": 0.05}
    verdicts = [(4.0, {}), (3.0, wrapper), (1.2, epilogue), (0.5, None), (0.01, None), ("wrong", None)]
    run = write_run(tmp_path / "run", [sample(*verdict, episode=n) for n, verdict in enumerate(verdicts)])
    for flags, taught in [
        ("--min-own-speedup 0", [3, 1.2, 0.5, 0.01]),
        ("--min-own-speedup 1", [1.2]),
        ("", [1.2, 0.5]),
    ]:
        assert export(run, *flags.split()) == 0
        assert [row["speedup"] for row in records(run / "export/sft.jsonl")] == taught
    [row, _], [pair] = records(run / "export/sft.jsonl"), records(run / "export/preference.jsonl")
    assert epilogue.items() <= row.items()
    assert pair["chosen"] == row["completion"]


def test_own_speedup_is_a_column_only_where_every_row_has_it(tmp_path):
    run = write_run(tmp_path / "run", [sample(4.0, {"protocol": "kernelbench"}), sample(1.5, episode=1)])
    assert export(run) == 0
    assert [(row["speedup"], "own_speedup" in row) for row in records(run / "export/sft.jsonl")] == [
        (4, False),
        (1.5, False),
    ]


PROBLEM = """import math
import torch.nn as nn
from math import tau as F
size = 4
area = size * size
class Model:
    def forward(self):
        return math.sqrt(area)
def get_inputs():
    return [size]
"""


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("result = math.floor(F)", 6),
        ("def f():\n    return area\nresult = f()", 16),
        ("class ModelNew(Model): ...\nresult = ModelNew().forward()", 4),
        ("import math\nresult = Model().forward()", 4),
        ("size = size + 1\nresult = size", 5),
        ("class A:\n    size = size\nresult = A.size", 4),
        ("result = [size for _ in 'a'][0]", 4),
        ("def f(size): ...\ndef g():\n    import math\nresult = math.isqrt(size)", 2),
        ("def f():\n    return size\nif __name__ == '__main__':\n    size = 9\nresult = f()", 4),
        ("'Words.'\nfrom __future__ import annotations\nresult = size", 4),
    ],
)
def test_what_code_takes_from_its_problem_is_written_into_it(code, result):
    whole, names = standing_alone(code, lambda: PROBLEM), {"__name__": "kernel"}
    exec(whole, names)
    assert names["result"] == result
    assert "get_inputs" not in whole and "nn" not in names


@pytest.mark.parametrize(
    "code",
    [
        "def f():\n    return size, len('\\d')\nsize = 1",
        "def f(nn):\n    global area\n    area = nn.Model\n    return area  # math",
        "raise SystemExit(__file__)",
        "if __name__ == '__main__':\n    print(get_inputs())",
    ],
)
def test_code_that_lacks_nothing_is_unchanged_without_a_look_at_the_problem(code):
    assert standing_alone(code, pytest.fail) == code


@pytest.mark.parametrize("code", ["area = 1\nclass ModelNew(Model): ...", "from problem import Model", "x = ("])
def test_code_that_cannot_be_made_to_do_the_same_is_refused(code):
    assert standing_alone(code, lambda: PROBLEM) is None


BORROWER = """class ModelNew(Model):
    def forward(self, x, residual):
        assert x.shape == (rows, columns)
        return nn.functional.rms_norm(torch.add(x, residual), [columns], self.weight, self.eps)
"""
TRY_IT = """
import runpy, sys, torch
for path in sys.argv[1:]:
    x = torch.ones(1024, 1024)
    print(round(runpy.run_path(path)["ModelNew"](1024)(x, x).mean().item(), 3))
"""


def test_an_exported_kernel_runs_by_itself(tmp_path, capsys):
    problem = load_problem("starter/residual_rms_norm")
    borrows = {"text": f"<think>Hm.</think>So:\n```python\n{BORROWER}```\nDone.", "problem_digest": problem.digest}
    samples = [
        sample(2.0, **borrows),
        sample(3.0, **borrows | {"problem_digest": "of a problem that has since changed"}, episode=1),
        sample("wrong", episode=2),
    ]
    run = write_run(tmp_path / "run", samples, {"problems": problem.id})
    assert export(run) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[0] == f"sft: 1 in {run}/export/sft.jsonl"
    assert "from their problem: 1." in err and "could not be completed: 1." in err

    [row], [pair] = records(run / "export/sft.jsonl"), records(run / "export/preference.jsonl")
    text = row["completion"][0]["content"]
    assert pair["chosen"] == row["completion"]
    assert text.startswith("<think>Hm.</think>So:") and text.endswith(f"{BORROWER}```\nDone.")
    (tmp_path / "taught.py").write_text(extract_code(text))
    files = [tmp_path / "taught.py", run / "export/runs/run/level_1_problem_19_sample_0_kernel.py"]
    done = subprocess.run([sys.executable, "-c", TRY_IT, *files], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split() == ["1.0", "1.0"], done.stderr


def test_without_the_problems_the_other_answers_are_still_exported(tmp_path, capsys):
    samples = [sample(2.0, text=BORROWER), sample(3.0, episode=1)]
    run = write_run(tmp_path / "run", samples, {"problems": str(tmp_path / "moved")})
    assert export(run, "--format", "sft") == 0
    assert [row["speedup"] for row in records(run / "export/sft.jsonl")] == [3]
    assert "problems cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize(("tied", "pairs"), [([0.65, 0.65], 0), ([0.65, 0.7], 1), ([], 0)])
def test_timing_noise_makes_no_preference(tmp_path, tied, pairs):
    outcome = Outcome(rollout="a", problem="1/19", episodes=[0, 1], tied_rewards=tied)
    run = write_run(tmp_path / "run", [sample(1.0), sample(1.1, episode=1)], outcomes=[outcome])
    export(run)
    assert (run / "export/preference.jsonl").exists() == bool(pairs)


def test_kernelbench_gets_every_episodes_last_turn(run):
    export(run, "--format", "kernelbench")
    files = {path.name: path.read_text() for path in (run / "export/runs/run").iterdir()}
    names = [f"level_1_problem_19_sample_{number}_kernel.py" for number in range(6)]
    assert sorted(files) == [*names, "level_2_problem_7_sample_0_kernel.py"]
    assert files[names[0]].strip() == solution(3.0).strip()
    assert files[names[5]].startswith("#")


def test_a_torn_last_line_is_passed_over_and_damage_is_named(run, capsys):
    whole = (run / "samples.jsonl").read_text()
    (run / "samples.jsonl").write_text(whole + '{"format": 1, "roll')
    assert export(run) == 0
    (run / "samples.jsonl").write_text(whole + json.dumps({"format": 1}) + "\n")
    assert export(run) == 2
    assert "samples.jsonl, line 10" in capsys.readouterr().err
    assert len(records(run / "export/sft.jsonl")) == 3


def test_mistakes_are_named(run, tmp_path, capsys):
    for arguments, status, message in [
        ([tmp_path], 2, "not a run folder"),
        ([run, "--min-speedup", "nan"], 2, "--min-speedup"),
        ([run, "--min-own-speedup", -1], 2, "--min-own-speedup"),
        ([run, "--min-own-speedup", 9, "--format", "sft"], 2, "nothing to export"),
        ([run, "--min-speedup", 99, "--format", "sft"], 2, "nothing to export"),
        ([run, "--out", run / "run.json"], 1, "Cannot write"),
    ]:
        assert export(*arguments) == status
        assert message in capsys.readouterr().err
