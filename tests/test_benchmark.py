import json
import subprocess
import sys
from pathlib import Path

from kernelbench_env.problems import load_problems
from kernelbench_env.submission import extract_code

ROOT = Path(__file__).parents[1]


def write_workloads(tmp_path, workloads):
    (tmp_path / "level1").mkdir()
    (tmp_path / "level1/1_ReLU.py").write_text(load_problems("starter/relu")[0].source)
    for workload, examples in workloads.items():
        (tmp_path / workload).mkdir()
        for n, example in enumerate(examples):
            code = extract_code((ROOT / f"kernelbench_env/examples/cpp/relu/{example}.md").read_text())
            (tmp_path / workload / f"level_1_problem_1_sample_{n}_kernel.py").write_text(code)


def test_the_floor_is_measured_for_each_solution_that_builds(tmp_path, cache_dir):
    write_workloads(tmp_path, {"mixed": ["good", "broken"]})
    command = [sys.executable, ROOT / "scripts/measure_floor.py", "mixed", "--dataset", tmp_path]
    command += ["--devices", "cpu", "--cache-dir", cache_dir, "--window", "0"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    good, broken = map(json.loads, output.splitlines())
    assert good.keys() == {"problem", "first_seconds", "least_seconds", "speedup", "spread"} and good["speedup"] > 0
    assert broken["status"] == "compile_error"


def test_the_steps_of_correct_verdicts_come_with_their_floors(tmp_path, cache_dir):
    write_workloads(tmp_path, {"mixed": ["good", "wrong"]})
    command = [sys.executable, ROOT / "scripts/measure_steps.py", "mixed", "--dataset", tmp_path]
    command += ["--devices", "cpu", "--cache-dir", cache_dir]
    row = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout)
    assert row["verdicts"] == 1
    assert row["load"] + row["first call"] < min(row["models alone"], row["fewest calls"])
    assert row["fewest calls"] < row["total"]


def test_each_workload_is_reported_and_a_repeated_solution_is_pointed_out(tmp_path, cache_dir):
    write_workloads(tmp_path, {"failing": ["wrong", "slow"], "correct": ["good", "good"]})
    command = [sys.executable, ROOT / "scripts/benchmark.py", "failing", "correct", "--dataset", tmp_path]
    command += ["--devices", "cpu", "--cache-dir", cache_dir, "--no-upstream", "--json", "saved.json"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    warning, failing, correct = output.split("\n\n")
    assert warning.endswith("cost nothing: 1")
    assert "1 of 2 are correct" in failing and "2 of 2 are correct" in correct
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert [result["status"] for result in saved["failing"]["ours"]["results"]] == ["wrong", "correct"]
