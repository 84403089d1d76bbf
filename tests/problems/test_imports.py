"""Problem files that import their classes."""

import sys

import pytest

from kernelbench_env.errors import InputError
from kernelbench_env.problems import load_problem, load_problems
from kernelbench_env.problems.shown import imported_code
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.settings import EnvSettings
from tests.support.fake_scorer import FakeScorer

FUNCTIONS = "\ndef get_inputs():\n    return []\ndef get_init_inputs():\n    return []\n"
FILES = {
    "helper.py": """from __future__ import annotations
import math
import not_installed_and_not_used
size = 3
TABLE = {}
TABLE["one"] = 1
def unused(): ...
def scaled(size):
    return size * TABLE["one"]
class Model:
    size = 5
    def value(self) -> Unknown:
        return math.floor(size + scaled(10) + self.size + sum(size for size in [100]))
if __name__ == "__main__":
    raise SystemExit
""",
    "pack/__init__.py": "from . import inner\nfrom .inner import *\n",
    "pack/inner.py": "from helper import Model as Base\nfrom cmath import e as math\nclass Layer(Base): e = math\n",
}


def problem_in(folder, text, files=FILES):
    for name, source in {**files, "problem.py": text + FUNCTIONS}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source)
    return str(folder / "problem.py")


@pytest.mark.parametrize(
    "text",
    [
        "from helper import Model",
        "from helper import *\nsize = 7\nModel = Model",
        "import os, helper\nsize = 7\nclass Model(helper.Model): ...",
        "from pack import Layer as Model",
        "import pack.inner\nModel = pack.inner.Layer",
        "from .pack import inner as math\nModel = math.Layer",
        "def Model():\n    from helper import Model as Other\n    return Other()",
    ],
)
def test_a_module_beside_a_problem_is_written_into_it(tmp_path, text):
    problem = load_problem(problem_in(tmp_path, text))
    exec(problem.source, names := {"__name__": "problem"})
    assert names["Model"]().value() == 118
    assert "unused" not in problem.source


def test_in_a_folder_the_imported_modules_are_not_taken_for_problems(tmp_path):
    problem_in(tmp_path, "from pack import Layer as Model")
    assert [problem.id for problem in load_problems(str(tmp_path))] == ["problem.py"]


def test_loading_runs_nothing(tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    problem = load_problem(problem_in(tmp_path, f"{touch}from helper import Model", {"helper.py": f"{touch}Model = 1"}))
    assert problem.source.count("open(") == 2
    assert not (tmp_path / "ran").exists()


def test_the_working_directory_on_the_python_path_is_searched(tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text("Model = 'found'")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "found" in load_problem(problem_in(tmp_path / "problems", "from helper import Model", {})).source


def test_a_problem_that_imports_nothing_of_the_users_keeps_its_text(tmp_path):
    text = "import torch, elsewhere  # a comment\nModel = 1\nif __name__ == '__main__':\n    import helper"
    assert load_problem(problem_in(tmp_path, text, FILES | {"torch.py": ""})).source == text + FUNCTIONS


@pytest.mark.parametrize(
    ("text", "files", "cause"),
    [
        ("from a import Model", {"a.py": "def ("}, r"a.py, line 1, is not valid Python"),
        ("from a import Model", {"a.py": ""}, "a does not define Model"),
        ("from a import Model", {"a.py": "from b import Model", "b.py": "from a import Model"}, "a and b import in a"),
        ("import a\nModel = getattr(a, 'Model')", {"a.py": ""}, "uses the module a itself"),
        ("from .a import Model", {}, "there is no a.py beside it"),
    ],
)
def test_the_error_says_why_a_module_cannot_be_imported(tmp_path, text, files, cause):
    with pytest.raises(InputError, match=cause):
        load_problem(problem_in(tmp_path, text, files))


def test_a_link_does_not_bring_in_a_file_from_elsewhere(tmp_path):
    (tmp_path / "private.py").write_text("Model = 'private'")
    path = problem_in(tmp_path / "theirs", "from a import Model", {})
    (tmp_path / "theirs/a.py").symlink_to(tmp_path / "private.py")
    with pytest.raises(InputError, match="is a link"):
        load_problem(path)


def test_the_prompt_shows_the_classes_from_a_package(tmp_path):
    text = "from transformers.models.olmo import modeling_olmo\nclass Model(modeling_olmo.OlmoDecoderLayer): ..."
    problem = load_problem(problem_in(tmp_path, text, {}))
    prompt = Prompts(EnvSettings(), FakeScorer.device).messages(problem)[-1]["content"]
    assert all(part in prompt for part in ("class OlmoDecoderLayer", "class OlmoMLP", "def rotate_half"))
    assert "class OlmoForCausalLM" not in prompt
    assert "transformers.models.olmo.modeling_olmo" not in sys.modules


def test_lazy_exports_are_followed_and_only_layers_are_shown():
    shown = imported_code(
        "from transformers import AutoConfig, OlmoModel\nimport einops\nAutoConfig, OlmoModel, einops.rearrange"
    )
    assert "class OlmoModel" in shown
    assert "class AutoConfig" not in shown and "def rearrange" not in shown
