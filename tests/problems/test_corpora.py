import copy
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from kernelbench_env.errors import InputError
from kernelbench_env.problems import load_problem, load_problems

CODES = [problem.source for problem in load_problems("starter/relu,starter/gelu,starter/matmul")]
NAMED = """import torch


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super(Scale, self).__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def get_inputs():
    return [torch.rand([4, 4, 4, 4])]


def get_init_inputs():
    return [[], {'factor': 4}]
"""
LAYOUTS = {
    "dr_kernel": lambda code, entry: {
        "prompt": [{"role": "user", "content": "Optimize."}],
        "reward_model": {"ground_truth": code, "style": "rule"},
        "extra_info": {"entry_point": entry, "level": "0"},
    },
    "ops_6k": lambda code, entry: {"code": code, "ops": '["relu"]', "data_source": "torch#1"},
    "kernel_book": lambda code, entry: {"python_code": code, "entry_point": entry, "triton_code": "", "uuid": 3},
}


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rows_id_follows_its_code_whatever_the_layout_and_order(tmp_path, layout, suffix):
    dataset = write(tmp_path / f"rows.{suffix}", [LAYOUTS[layout](code, "Model") for code in CODES])
    problems = load_problems("all", dataset)
    assert [problem.source for problem in problems] == CODES
    assert [problem.id for problem in problems] == [f"row/{problem.digest[:12]}" for problem in problems]
    assert load_problem(problems[1].id, dataset) == problems[1]
    assert load_problems(f"all,-{problems[0].id}", dataset) == problems[1:]


@pytest.mark.parametrize("layout", ["dr_kernel", "kernel_book"])
async def test_a_class_that_the_row_names_is_graded_as_the_model(tmp_path, scorer, layout):
    problem = load_problem("all", write(tmp_path / "rows.parquet", [LAYOUTS[layout](NAMED, "Scale")]))
    assert problem.name == "Scale"
    assert (await scorer.audit(problem)).trainable


def test_a_row_that_imports_its_collectors_helpers_runs_without_them(tmp_path):
    code = "from _paritybench_helpers import _mock_config, _mock_layer\n" + NAMED
    code = code.replace("= factor", "= factor.size\n        self.layers = factor.block(), factor.block(2, 3)")
    code = code.replace("'factor': 4", "'factor': _mock_config(size=4, block=_mock_layer)")
    problem, names = load_problem("all", write(tmp_path / "rows.jsonl", [LAYOUTS["kernel_book"](code, "Scale")])), {}
    exec(problem.source, names)
    model = names["Model"](**copy.deepcopy(names["get_init_inputs"]()[1]))
    assert (model(2), [type(layer).__name__ for layer in model.layers]) == (8, ["ReLU", "Linear"])


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_the_user_names_the_column(tmp_path, suffix):
    dataset = write(tmp_path / f"a#b.{suffix}", [{"code": "E17", "task": {"torch": code}} for code in CODES])
    assert [problem.source for problem in load_problems("all", f"{dataset}#task.torch")] == CODES
    with pytest.raises(InputError, match=r"(?s)DATASET#COLUMN.*3: it has no code"):
        load_problems("all", f"{dataset}#task.jax")
    with pytest.raises(InputError, match="3: it does not define Model"):
        load_problems("all", dataset)


def test_bad_rows_are_skipped_and_counted_by_reason(tmp_path, caplog):
    bad = [{"code": code} for code in (None, 7, "def f(:", "\ud800", "x = 1", CODES[0])]
    bad += [{"code": code, "entry_point": "Scale"} for code in (CODES[1], f"{NAMED}\nclass Model: ...")]
    path = tmp_path / "rows.jsonl"
    write(path, [{"code": CODES[0], "level": "easy", "problem_id": "a", "name": 5}, *bad, [1]])
    path.write_text(path.read_text() + "{\n")
    assert [problem.source for problem in load_problems("all", str(path))] == CODES[:1]
    for counted in (
        "Skipped 10 of 11 rows",
        f"2: it has no code (first at {path}, line 2)",
        "2: it is not valid Python",
        "1: it does not define Model, get_inputs, get_init_inputs",
        "1: it repeats",
        "1: it does not define its entry point",
        "1: its Model is not its entry point",
        "1: it is not an object",
        "1: it is not valid JSON",
    ):
        assert counted in caplog.text


def test_asking_a_corpus_for_a_level_points_to_all(tmp_path):
    with pytest.raises(InputError, match="select `all`"):
        load_problems("1,2,3", write(tmp_path / "rows.parquet", [LAYOUTS["dr_kernel"](CODES[0], "Model")]))


def test_a_hub_dataset_is_read_at_its_revision_which_the_run_records(monkeypatch, command, server, run_dir):
    asked = []

    def load_dataset(name, revision):
        asked.append((name, revision))
        return {"train": datasets.Dataset.from_list([LAYOUTS["dr_kernel"](code, "Model") for code in CODES])}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [problem.source for problem in load_problems("all", "owner/rows")] == CODES
    pinned = {"problems": "all", "dataset": "owner/rows@5e5bd17", "eval_fraction": 0}
    assert command("process", server("correct 2", "wrong"), **pinned)[0] == 0
    assert asked == [("owner/rows", None), ("owner/rows", "5e5bd17")]
    assert "dataset: owner/rows@5e5bd17" in (run_dir / "settings.yaml").read_text()
