import ast
import json
import os
import random

import huggingface_hub
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import save_file

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_apart, load_problem, load_problems
from kernelbench_env.sizes import free_sizes

FLOATS = {"shape": ["rows", "width"], "dtype": "float32"}
SCALED = {
    "name": "scaled",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 8}},
    "inputs": {"x": FLOATS, "factor": {"shape": None, "dtype": "float32"}},
    "outputs": {"y": FLOATS},
    "reference": "import torch\n\ndef run(x, factor):\n    return torch.tanh(x) * factor",
}
PICKED = SCALED | {
    "name": "picked",
    "inputs": {"x": FLOATS, "order": {"shape": ["rows"], "dtype": "int32"}},
    "reference": "def run(x, order):\n    return x[order].tanh()",
}


def scaled(rows, factor=2.0):
    return {"axes": {"rows": rows}, "inputs": {"x": {"type": "random"}, "factor": {"type": "scalar", "value": factor}}}


def picked(rows, path="./blob/order.safetensors"):
    return {
        "axes": {"rows": rows},
        "inputs": {"order": {"type": "safetensors", "path": path, "tensor_key": f"n{rows}"}},
    }


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def as_sol(folder, definition, *workloads):
    write(folder / "workload.jsonl", *workloads)
    return write(folder / "definition.json", definition)


def as_flashinfer(root, definition, *workloads):
    write(root / f"workloads/kind/{definition['name']}.jsonl", *({"workload": each} for each in workloads))
    return write(root / f"definitions/kind/{definition['name']}.json", definition)


def store(root, **tensors):
    (root / "blob").mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.to(torch.int32) for key, tensor in tensors.items()}, root / "blob/order.safetensors")


def calls(problem):
    """The inputs and output of each workload."""
    module, found = {}, []
    exec(problem.source, module)
    for sizes in module["get_workloads"]():
        module.update(sizes)
        inputs = module["get_inputs"]()
        found.append((inputs, module["Model"]()(*inputs)))
    return found


def test_both_layouts_give_one_problem_with_each_workloads_sizes_and_scalars(tmp_path):
    workloads = scaled(3), scaled(5, 0.5), scaled(3)
    problem = load_problem(as_sol(tmp_path / "sol", SCALED, *workloads))
    assert problem == load_problem(as_flashinfer(tmp_path / "trace", SCALED, *workloads))
    assert problem.id == "definitions/scaled"
    assert [(y.shape, factor) for (_, factor), y in calls(problem)] == [((3, 8), 2.0), ((5, 8), 0.5)]
    assert free_sizes(problem.source) == ["rows"]


def test_a_folder_gives_its_definitions_and_problems_and_says_what_it_leaves_out(tmp_path, caplog):
    as_sol(tmp_path / "a", SCALED, scaled(3))
    as_sol(tmp_path / "b", SCALED, scaled(4))
    as_sol(tmp_path / "c", PICKED, picked(3))
    write(tmp_path / "definitions/idle.json", SCALED | {"name": "idle"})
    write(tmp_path / "a/solution.json", {"name": "mine", "definition": "scaled"})
    (tmp_path / "a/reference.py").write_text(SCALED["reference"])
    (tmp_path / "own.py").write_text(load_problem("starter/relu").source)
    assert [problem.id for problem in load_problems(str(tmp_path))] == ["a/scaled", "b/scaled", "own.py"]
    assert "Left out 2 of 4" in caplog.text
    assert "missing from its dataset: picked" in caplog.text and "no workloads: idle" in caplog.text


@pytest.mark.parametrize("entry", ["get_inputs", "make"])
def test_custom_inputs_get_every_axis_and_scalar(tmp_path, entry):
    making = "{'x': torch.full((given['rows'], given['half']), given['factor'], device=device)}"
    derived = {"half": {"type": "expr", "expression": "twice / 4"}, "twice": {"type": "expr", "expression": "2*width"}}
    definition = SCALED | {"axes": derived | SCALED["axes"], "custom_inputs_entrypoint": entry}
    definition["reference"] += f"\n\ndef {entry}(given, device):\n    return {making}"
    custom = scaled(3, 7.0)
    custom["inputs"]["x"] = {"type": "custom"}
    [((x, _), _), ((drawn, _), _)] = calls(load_problem(as_sol(tmp_path, definition, custom, scaled(2))))
    assert x.tolist() == [[7.0] * 4] * 3 and drawn.shape == (2, 8)


@pytest.mark.parametrize(
    ("name", "dtype", "holds"),
    [
        ("probs", "float32", lambda x: torch.allclose(x.sum(-1), torch.ones(64))),
        ("saved_rstd", "bfloat16", lambda x: x.min() > 0),
        ("cos", "float16", lambda x: x.abs().max() <= 1),
        ("up_proj", "float32", lambda x: 0.1 < x.std() < 0.15),
        ("causal_mask", "bfloat16", lambda x: x[0, 1] < -1e30 and not x.tril().any()),
        ("text_mask", "float32", lambda x: x.unique().tolist() == [0, 1]),
        ("A", "float32", lambda x: x.max() > 0),
        ("weight", "float8_e4m3fn", lambda x: x.float().abs().max() == 2),
        ("codes", "int8", lambda x: x.min() < -100),
    ],
)
def test_a_random_input_gets_the_range_that_its_name_or_dtype_calls_for(tmp_path, name, dtype, holds):
    inputs = {name: {"shape": ["rows", "rows"], "dtype": dtype}}
    definition = SCALED | {"inputs": inputs, "reference": "def run(x):\n    return x"}
    torch.manual_seed(0)
    [(_, x)] = calls(load_problem(as_sol(tmp_path, definition, {"axes": {"rows": 64}})))
    assert x.dtype == getattr(torch, dtype) and holds(x)


def test_stored_tensors_travel_in_the_source_and_stay_out_of_the_prompt(tmp_path, command):
    store(tmp_path, n0=torch.arange(0), n5000=(order := torch.randperm(5000)))
    path = as_flashinfer(tmp_path, PICKED, picked(5000), picked(0))
    problem = load_problem(path)
    assert [inputs[1].tolist() for inputs, _ in calls(problem)] == [order.tolist(), []]
    assert len(problem.source) > 10_000 > 2000 > len(problem.shown)
    status, prompt, _ = command("prompt", None, path)
    assert status == 0 and problem.shown in prompt and problem.source[-200:-100] not in prompt


def test_only_data_can_be_kept_from_the_prompt():
    problem = Problem(id="a", name="a", source="x = 1\nSTORED_TENSORS = {'a': print('b')}\n")
    assert problem.shown == problem.source


@pytest.mark.parametrize(
    "way", ["../blob/order.safetensors", "absolute", "link.safetensors", "links/order.safetensors"]
)
def test_a_path_cannot_leave_its_dataset(tmp_path, way):
    store(tmp_path, n3=torch.arange(3))
    root, outside = tmp_path / "trace", tmp_path / "blob/order.safetensors"
    as_flashinfer(root, PICKED, picked(3, str(outside) if way == "absolute" else way))
    (root / "link.safetensors").symlink_to(outside)
    (root / "links").symlink_to(outside.parent)
    with pytest.raises(InputError, match="leaves its dataset"):
        load_problems(str(root))


@pytest.mark.parametrize(
    ("changes", "workloads", "reason"),
    [
        ({}, [scaled(1)] * 1001, r"more than 1,000 workloads \(1,001\)"),
        ({}, [scaled(1), {"axes": {"rows": -1}}], "line 2 of workload.jsonl is wrong at 'axes.rows'"),
        ({}, [{"axes": {}}], "no value for the axis 'rows'"),
        ({}, [{"axes": {"rows": 1}, "inputs": {"x": {"type": "custom"}}}], "lacks a custom_inputs_entrypoint"),
        ({"reference": "def run(:"}, [scaled(1)], "its reference is not valid Python"),
        ({"reference": "Model = abs\nrun = Model"}, [scaled(1)], "uses the name Model"),
        ({"inputs": {"x": FLOATS}}, [scaled(1)], "an input 'factor', which it does not have"),
        ({"inputs": {"x": FLOATS | {"dtype": "float4_e2m1"}}}, [{"axes": {"rows": 1}}], "cannot draw"),
        ({"inputs": {"x": FLOATS | {"shape": ["print(rows)"]}}}, [{"axes": {"rows": 1}}], "not arithmetic"),
        ({"axes": {"rows": {"type": "expr", "expression": "rows"}}}, [scaled(1)], "in terms of each other"),
        (PICKED, [picked(3)], "lacks its tensor"),
        (PICKED, [picked(4)], "another shape or dtype"),
        (PICKED, [picked(3, "definition.json")], "cannot be read"),
    ],
)
def test_one_that_cannot_be_graded_is_refused_with_its_reason(tmp_path, changes, workloads, reason):
    store(tmp_path, n4=torch.arange(5))
    with pytest.raises(InputError, match=reason):
        load_problem(as_sol(tmp_path, SCALED | changes, *workloads))


def test_tensors_past_the_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelbench_env.problems.definitions.stored.MOST_PACKED_BYTES", 5000)
    store(tmp_path, n2000=torch.randperm(2000), n2001=torch.randperm(2001))
    assert load_problem(as_sol(tmp_path, PICKED, picked(2000), picked(2000)))
    with pytest.raises(InputError, match="when compressed"):
        load_problem(path := as_sol(tmp_path, PICKED, picked(2000), picked(2001)))
    os.truncate(tmp_path / "blob/order.safetensors", 65 << 20)
    with pytest.raises(InputError, match="larger than 64 MiB"):
        load_problem(path)


def test_a_definitions_text_stays_text(tmp_path):
    pieces = ['"""', "'", "\\", "\n", "\r", "\0", "\x0c", "\u2028", "```", "{x}", "run", "class", "1", "\nboom()\n"]
    dice = random.Random(0)
    for _ in range(40):
        a, b, c, d = ("".join(dice.choices(pieces, k=dice.randint(1, 3))) for _ in range(4))
        tensor = {"shape": [a], "dtype": "float32", "description": c}
        definition = {"name": d, "description": c, "constraints": [d], "axes": {a: {"type": "var"}}}
        definition |= {"inputs": {b: tensor}, "outputs": {d: tensor}, "reference": "def run(x):\n    return -x"}
        problem = load_problem(as_sol(tmp_path, definition, {"axes": {a: 3}}))
        assert [y.shape for _, y in calls(problem)] == [(3,)]
        assert "boom" not in {
            getattr(node.func, "id", "") for node in ast.walk(ast.parse(problem.source)) if type(node) is ast.Call
        }
        assert problem.id.isprintable() and not any(
            line.lstrip().startswith("`") for line in problem.source.splitlines()
        )


def test_near_duplicates_are_found_by_the_reference_alone(tmp_path):
    making = "\n\ndef make(given, device):\n    return {'x': torch.randn(3, 8).cumsum(0).sin() / 2}"
    twin = SCALED | {"name": "twin", "reference": SCALED["reference"] + making, "custom_inputs_entrypoint": "make"}
    as_sol(tmp_path / "train/twin", twin, {"axes": {"rows": 3}, "inputs": {"x": {"type": "custom"}}})
    store(tmp_path / "train", n400000=torch.randperm(400_000))  # longer than any source that we parse
    as_flashinfer(tmp_path / "train", PICKED, picked(400_000))
    held_out = load_problems(as_sol(tmp_path / "held", SCALED, scaled(9)))
    assert [problem.name for problem in load_apart(str(tmp_path / "train"), "", held_out).train] == ["picked"]


def test_the_hub_gives_files_and_rows_and_only_the_tensors_that_are_wanted(tmp_path, monkeypatch):
    snapshot, asked = tmp_path / "5e5bd17", []
    as_flashinfer(snapshot, PICKED, picked(3))
    store(tmp_path / "remote", n3=torch.arange(3))
    row = {key: value if isinstance(value, str) else json.dumps(value) for key, value in SCALED.items()}
    rows = [row | {"workloads": json.dumps([scaled(3)])}, row | {"name": "broken", "workloads": "["}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), snapshot / "L1.parquet")

    def download(name, repo_type, revision, filename=None, allow_patterns=None):
        if name != "owner/trace":
            raise ConnectionError("refused")
        asked.append((revision, filename))
        return tmp_path / "remote" / filename if filename else snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_problem("definitions/scaled", "owner/trace") == load_problem(as_sol(tmp_path / "a", SCALED, scaled(3)))
    assert [problem.name for problem in load_problems("definitions", "owner/trace@v1")] == ["picked", "scaled"]
    assert asked == [(None, None), ("v1", None), ("5e5bd17", "blob/order.safetensors")]
    with pytest.raises(InputError, match="has no definition other"):
        load_problems("definitions/other", "owner/trace")
    with pytest.raises(HostError, match="unreachable: refused"):
        load_problems("definitions", "owner/down")


async def test_a_confined_judge_reads_the_stored_tensors(scorer, tmp_path):
    store(tmp_path, n300=torch.randperm(300), n7=torch.ones(7))
    audit = await scorer.audit(load_problem(as_sol(tmp_path, PICKED, picked(300), picked(7))))
    assert audit.trainable, audit.reason
