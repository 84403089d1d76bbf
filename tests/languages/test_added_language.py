"""The language in CONTRIBUTING.md, installed as another package would install it."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support.commands import ROOT, flags, records
from tests.support.kernels import SQUARE

GUIDE = (ROOT / "CONTRIBUTING.md").read_text()
SOLUTION = """import plain_c
import torch

kernel = plain_c.build("void run(float* x, float* y, long n) { while (n--) y[n] = x[n] * x[n] + 1; }", "run")

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        kernel(x, y, x.numel())
        return y
"""


@pytest.fixture
def run(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    [(group, entries)] = tomllib.loads(re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1])["project"][
        "entry-points"
    ].items()
    files = {
        "plain_c/__init__.py": re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1],
        "plain_c/example/problem.py": SQUARE.source,
        "plain_c/example/solution.py": SOLUTION,
        "plain_c-1.dist-info/METADATA": "Name: plain-c\nVersion: 1\n",
        "plain_c-1.dist-info/entry_points.txt": f"[{group}]\nplain_c = {entries['plain_c']}\nbroken = plain_c:build\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    work.mkdir()
    (work / "square.py").write_text(SQUARE.source)

    def run(*arguments):
        command = [sys.executable, "-m", "kernelbench_env", *arguments]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
        return subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True)

    return run


def test_it_gets_its_prompt_and_its_verdicts(run, tmp_path, cache_dir, run_dir):
    answers = [SOLUTION, SOLUTION.replace("+ 1", "+ 2"), SOLUTION.replace("+ 1", "+ one")]
    (tmp_path / "saved.jsonl").write_text("\n".join(json.dumps({"problem": "square.py", "text": a}) for a in answers))
    where = flags(cache_dir=cache_dir, run_dir=run_dir, replay=tmp_path / "saved.jsonl")
    done = run("process", *flags(language="plain_c", problems="square.py", group_size=3), *where)
    assert done.returncode == 0, done.stderr
    samples = sorted(records(run_dir / "samples.jsonl"), key=lambda sample: sample["episode"])
    assert [sample["verdict"]["status"] for sample in samples] == ["correct", "wrong", "compile_error"]
    assert "run" in [hotspot["name"] for hotspot in samples[0]["verdict"]["hotspots"]]
    assert "undeclared" in samples[2]["verdict"]["feedback"]
    task = samples[0]["messages"][-1]["content"]
    assert "Write your kernels in C, and build each" in task
    assert SOLUTION in task
    assert run("report", str(run_dir)).returncode == 0


@pytest.mark.parametrize(
    ("name", "message"), [("broken", "cannot load broken from plain_c:build"), ("c", "cpp, broken, plain_c")]
)
def test_a_language_that_cannot_be_had_is_explained(run, name, message):
    done = run("score", "square.py", "square.py", "--env.language", name)
    assert done.returncode == 2
    assert message in done.stderr
