import json
import signal
import subprocess
import sys

import pytest

from kernelbench_env import cli
from tests.support.atropos import AtroposApi
from tests.support.commands import ROOT, flags, records


@pytest.fixture
def answer_files(tmp_path):
    def write(*texts):
        paths = [tmp_path / f"{number}.py" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return list(map(str, paths))

    return write


def test_score_prints_one_json_line_per_answer_in_order(fake_scorer, answer_files, capsys):
    answers = answer_files("wrong", "correct 2", "cheated")
    assert cli.main(["score", "--env.language", "cpp", "starter/relu", *answers, "--json", "--config", "triton"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["status"], line["speedup"]) for line in lines] == [("wrong", None), ("correct", 2), ("cheated", None)]
    assert lines[1]["reward"] > lines[0]["reward"] > lines[2]["reward"]
    assert fake_scorer.most_at_once == 3


def test_score_fails_when_it_could_not_score(fake_scorer, answer_files, capsys):
    assert cli.main(["score", "starter/relu", *answer_files("unscored", "wrong"), "--json"]) == 1
    assert [json.loads(line)["reward"] is None for line in capsys.readouterr().out.splitlines()] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.py"], "missing.py"), (["a.py", "--api_key", "sk-secret"], "unexpected argument --api_key")],
)
def test_bad_arguments_are_named(fake_scorer, capsys, arguments, message):
    assert cli.main(["score", "starter/relu", *arguments]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err
    assert "sk-secret" not in err


@pytest.mark.parametrize("asks_for_help", [True, False])
def test_help_and_score_import_no_training_library(answer_files, asks_for_help):
    arguments = ["serve", "--help"] if asks_for_help else ["score", "starter/relu", *answer_files("wrong")]
    command = [sys.executable, "-X", "importtime", "-m", "tests.support.fake_scorer", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"atroposlib", "datasets", "torch", "transformers", "wandb"}
    assert ("--env.group_size" if asks_for_help else "wrong") in done.stdout


@pytest.mark.parametrize(("name", "number"), [("process", signal.SIGINT), ("serve", signal.SIGTERM)])
def test_a_signal_stops_the_scoring_and_closes_the_scorer(server, settings, run_dir, name, number):
    with AtroposApi() as api:
        api.register(batch_size=4)
        arguments = [name, *settings(server("hang")), *flags(rollout_server_url=api.url)]
        command = [sys.executable, "-m", "tests.support.fake_scorer", *arguments]
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("fake scorer hangs" in line for line in process.stderr)
            finally:
                process.send_signal(number)
            rest = process.stderr.read()
    assert process.returncode == 128 + number
    assert "closed with 0 calls running" in rest
    assert "Traceback" not in rest
    assert {outcome["dropped"] for outcome in records(run_dir / "outcomes.jsonl")} == {"cancelled"}
