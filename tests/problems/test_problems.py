import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import DEFAULT_PROBLEMS, load_problem, load_problems, shuffled, split_problems
from kernelbench_env.problems.tables import _hub_rows

STARTER = load_problems("starter")
SOURCE = load_problem("starter/relu").source
# As on the Hub, rows are sorted as text, so that a row's position is not its id.
ROWS = [
    {"code": f"{SOURCE}# {level}/{number}\n", "level": level, "name": f"{number}_Toy", "problem_id": number}
    for level in (1, 2, 3, 4)
    for number in (10, 1, 2, 3)
]


def ids(problems):
    return [problem.id for problem in problems]


def numbered(level, count):
    return [Problem(id=f"{level}/{number}", name="toy", level=level, source="") for number in range(1, count + 1)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def jsonl(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def checkout(tmp_path):
    for row in ROWS:
        path = tmp_path / f"checkout/KernelBench/level{row['level']}/{row['name']}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(row["code"])
    return str(tmp_path / "checkout")


@pytest.fixture
def hub_layout(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "hub/data").mkdir(parents=True)
    for level in (1, 2, 3, 4):
        table = pyarrow.Table.from_pylist([row for row in ROWS if row["level"] == level])
        pyarrow.parquet.write_table(table, tmp_path / f"hub/data/level_{level}-00000-of-00001.parquet")
    return str(tmp_path / "hub")


@pytest.mark.parametrize("source", ["jsonl", "checkout", "hub_layout"])
def test_every_source_looks_problems_up_by_id(request, source):
    problems = load_problems("2/2-3,4/10,1", request.getfixturevalue(source))
    assert ids(problems) == ["2/2", "2/3", "4/10", "1/1", "1/2", "1/3", "1/10"]
    assert problems[2] == Problem(id="4/10", name="10_Toy", level=4, source=f"{SOURCE}# 4/10\n")


def test_the_hub_call_reads_every_split_of_the_hubs_layout(hub_layout):
    assert [row.values for row in _hub_rows(hub_layout, "", ROWS[0])] == ROWS


def test_one_parquet_file_is_a_dataset(hub_layout, tmp_path):
    path = Path(hub_layout, "data/level_3-00000-of-00001.parquet").rename(tmp_path / "rows [3].parquet")
    assert load_problem("3/10", str(path)).name == "10_Toy"


def test_a_damaged_parquet_file_is_named(hub_layout):
    Path(hub_layout, "data/level_2-00000-of-00001.parquet").write_text("a pointer to a large file")
    with pytest.raises(InputError, match=r"level_2.*as parquet"):
        load_problems("1", hub_layout)


def test_only_the_hub_needs_datasets(jsonl, checkout, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert load_problems("1", jsonl) == load_problems("1", checkout) == load_problems("1", f"{checkout}/KernelBench")
    assert load_problems("starter") == STARTER
    with pytest.raises(HostError, match="needs the `datasets` package"):
        load_problems("1")


@pytest.mark.parametrize("offline", ["0", "1"])
def test_an_unreachable_hub_names_the_alternatives(tmp_path, offline):
    script = (
        "import time; time.sleep = lambda seconds: None\n"  # the Hub's client backs off for over 20 s
        "from kernelbench_env.problems import load_problems; load_problems('1')"
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        environment = {
            "PATH": os.environ["PATH"],
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": offline,
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
        }
        result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert re.search(r"HostError: Cannot load .*unreachable.*\n.*checkout.*starter", result.stderr), result.stderr


def test_the_default_selection_leaves_out_level_4(jsonl):
    assert {problem.level for problem in load_problems(DEFAULT_PROBLEMS, jsonl)} == {1, 2, 3}


def test_terms_mix_and_repeats_count_once(jsonl):
    assert ids(load_problems(" 1/2, starter/relu,1/1-2,", jsonl)) == ["1/2", "starter/relu", "1/1"]


def test_a_selection_can_exclude_wherever_the_term_stands(jsonl):
    assert ids(load_problems("-1/2,1,2,- 2/2-3,-2/10,starter/relu,-starter", jsonl)) == ["1/1", "1/3", "1/10", "2/1"]


def test_all_is_every_row_under_its_usual_id(jsonl):
    assert set(load_problems("all", jsonl)) == set(load_problems("1,2,3,4", jsonl))


def test_a_folder_keeps_its_meaning_beside_the_newer_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("all", "-old"):
        Path(folder).mkdir()
        Path(folder, f"{folder}.py").write_text(SOURCE)
    assert ids(load_problems("all,-old")) == ["all.py", "-old.py"]


def test_a_range_with_gaps_warns(jsonl, caplog):
    assert ids(load_problems("1/3-999999999", jsonl)) == ["1/3", "1/10"]
    assert "only 2 of" in caplog.text


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "No problems are selected"),
        ("9", "no level 9, only 1, 2, 3, 4"),
        ("1/1,20", "Each id needs its level"),
        ("1/0", "no problem 1/0"),
        ("1/3-1", "backwards"),
        ("1/x", "Cannot find the problems '1/x'"),
        ("gone.py", "no such file"),
        ("starter/rellu", "Did you mean starter/relu"),
        ("1", "names 4 problems"),
        ("-1/1", "No problems are left"),
        ("1/1,-nowhere", "Cannot find the problems 'nowhere'"),
        ("row/abc", "has no problem row/abc"),
        ("generated/9-3", "backwards"),
        ("generated/0-9:6", "Levels run from 1 to 5"),
        ("generated/0-999999999", "at most 1,000,000"),
    ],
)
def test_a_bad_selection_is_explained(jsonl, spec, message):
    with pytest.raises(InputError, match=message):
        load_problem(spec, jsonl)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no problems in"),
        ("\n{", "line 2: not valid JSON"),
        ("[1]", "not an object"),
        ('{"code": "", "level": 1}', "problem_id: field required"),
        ('{"code": "x = 1", "level": 1, "problem_id": 1}', "Problem 1/1 .* does not define Model"),
        (f"{json.dumps(ROWS[0])}\n{json.dumps(ROWS[0] | {'code': ''})}", "two different problems"),
    ],
)
def test_a_bad_dataset_is_explained(tmp_path, text, message):
    (tmp_path / "rows.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        load_problems("1", str(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize("dataset", ["", "/no/such/checkout", "data/gone.parquet"])
def test_a_missing_path_is_not_taken_for_a_hub_name(dataset):
    with pytest.raises(InputError, match="not a file, a folder, or a Hub name"):
        load_problems("1", dataset)


def test_a_folder_of_problems_is_loaded_without_running_them(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a,b.py").write_text(f"{SOURCE}raise SystemExit\n", encoding="utf-16")
    (tmp_path / "more/c.py").write_text(SOURCE)
    (tmp_path / "__init__.py").write_text("")
    assert ids(load_problems(str(tmp_path))) == ["a,b.py", "c.py"]
    assert load_problem(str(tmp_path / "a,b.py")).source == f"{SOURCE}raise SystemExit\n"


def test_files_with_one_name_are_told_apart_by_their_folders(tmp_path):
    for name in ("x/new/a.py", "x/old/a.py", "x/new/b.py", "y/new/b.py", "y/c.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{SOURCE}# {name}\n")
    expected = ["new/a.py", "x/new/b.py", "old/a.py", "c.py", "y/new/b.py"]
    assert ids(load_problems(str(tmp_path))) == ids(load_problems(f"{tmp_path}/x,{tmp_path}/y")) == expected
    assert ids(load_problems(f"{tmp_path}/x,-{tmp_path}/x/old")) == ["a.py", "b.py"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef f(:\n", r"not valid Python.*line 2"),
        ("-" * 100_000 + "1", "not valid Python"),
        (SOURCE.replace("get_init_inputs", "other"), "does not define get_init_inputs"),
        ("class ModelNew: ...", "looks like a solution"),
    ],
    ids=["syntax", "nesting", "incomplete", "solution"],
)
def test_a_bad_problem_file_is_explained(tmp_path, source, message):
    (tmp_path / "a.py").write_text(source)
    with pytest.raises(InputError, match=rf"a\.py.*{message}"):
        load_problem(str(tmp_path / "a.py"))


def test_the_split_is_fixed():
    held_out = split_problems(numbered(1, 100) + numbered(2, 100) + numbered(3, 50), 0.1).held_out
    assert [sum(problem.level == level for problem in held_out) for level in (1, 2, 3)] == [10, 12, 5]
    assert ids(split_problems(STARTER, 0.1).held_out) == ["starter/conv2d", "starter/row_distance"]


def test_a_problems_side_does_not_depend_on_the_selection_or_its_order():
    whole = split_problems(numbered(1, 100) + numbered(2, 100), 0.1)
    part = split_problems(shuffled(numbered(2, 40), seed=3), 0.1)
    assert set(part.train) < set(whole.train)
    assert set(part.held_out) < set(whole.held_out)
    assert len(part.train) + len(part.held_out) == 40


def test_a_selection_too_small_to_split_serves_as_both(caplog):
    assert split_problems(STARTER[:1], 0.1) == (STARTER[:1], STARTER[:1])
    assert "too small to split" in caplog.text


def test_an_empty_side_takes_one_problem_where_there_are_enough():
    train, held_out = split_problems(numbered(1, 100), 0.1)
    assert [len(side) for side in split_problems(train, 0.1)] == [89, 1]
    assert [len(side) for side in split_problems(held_out, 0.1)] == [1, 9]


def test_the_fraction_runs_from_nothing_to_everything():
    assert split_problems(STARTER, 0) == (STARTER, [])
    assert split_problems(STARTER, 1) == ([], STARTER)
    with pytest.raises(InputError, match="eval_fraction"):
        split_problems(STARTER, 10)


def test_the_shuffle_depends_on_the_seed_alone():
    assert shuffled(STARTER, 1) == shuffled(STARTER[::-1], 1) != shuffled(STARTER, 2)
    assert set(shuffled(STARTER, 1)) == set(STARTER)


@pytest.mark.parametrize("problem", STARTER, ids=ids(STARTER))
def test_a_starter_problems_output_is_finite_and_follows_its_input(problem):
    module = {}
    exec(problem.source, module)
    torch.manual_seed(0)
    model = module["Model"](*module["get_init_inputs"]())
    with torch.no_grad():
        first, second = model(*module["get_inputs"]()), model(*module["get_inputs"]())
    assert first.isfinite().all()
    assert (first - second).norm() > 0.02 * first.norm()


def test_docs_list_the_starter_pack():
    section = (Path(__file__).parents[2] / "docs/problems.md").read_text().partition("## The starter pack")[2]
    assert sorted(re.findall(r"`(\w+)`", section)) == sorted(problem.name for problem in STARTER)
    assert f"These {len(STARTER)} problems" in section
