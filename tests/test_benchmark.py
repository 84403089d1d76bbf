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


def benchmark(tmp_path, cache_dir, *arguments):
    command = [sys.executable, "-m", "scripts.benchmark", *arguments, "--dataset", tmp_path]
    command += ["--devices", "cpu", "--cache-dir", cache_dir]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_only_correct_solutions_are_repeated_and_each_verdict_comes_with_its_evidence(tmp_path, cache_dir):
    write_workloads(tmp_path, {"mixed": ["good", "wrong"]})
    lines = benchmark(tmp_path, cache_dir, "repeat", tmp_path / "mixed", "--rounds", "2", "--busy", "1").splitlines()
    *scorings, summary = [json.loads(line) for line in lines if line.startswith("{")]
    assert [(row["round"], bool(row["verdict"]["evidence"])) for row in scorings] == [(0, 1), (0, 0), (1, 1), (2, 1)]
    assert summary["statuses"] == {"correct": 2}
    assert lines[-2].startswith("Beside 1 busy loops, 1 of 1 are scored")


def test_each_workload_is_reported_and_a_repeated_solution_is_pointed_out(tmp_path, cache_dir):
    write_workloads(tmp_path, {"failing": ["wrong", "slow"], "correct": ["good", "good"]})
    folders = tmp_path / "failing", tmp_path / "correct"
    output = benchmark(tmp_path, cache_dir, "rate", *folders, "--no-upstream", "--json", tmp_path / "saved.json")
    warning, failing, correct = output.split("\n\n")
    assert warning.endswith("cost nothing: 1")
    assert "1 of 2 are correct" in failing and "2 of 2 are correct" in correct
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert [result["status"] for result in saved[str(folders[0])]["ours"]["results"]] == ["wrong", "correct"]
