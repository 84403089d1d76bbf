import itertools
import json
import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest

from kernelbench_env import cli
from kernelbench_env.verdict import Verdict
from tests.support.atropos import AtroposApi
from tests.support.commands import ROOT, flags, records
from tests.support.fake_scorer import FakeScorer

SECRET = "sk-do-not-print-0123"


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


@pytest.mark.parametrize(
    ("flag", "meant"),
    [("--model", "openai.model_name"), ("--group-size=4", "env.group_size"), ("--url", "openai.base_url")],
)
def test_a_flag_without_its_section_gets_a_suggestion(capsys, flag, meant):
    assert cli.main(["serve", flag, "x"]) == 2
    assert f"Did you mean --{meant}?" in capsys.readouterr().err


def test_help_leads_with_a_dozen_settings(capsys):
    with pytest.raises(SystemExit):
        cli.main(["serve", "--help"])
    first, _, rest = capsys.readouterr().out.partition("other settings:")
    assert (first.count("\n  --env.") + first.count("\n  --openai."), "--env.cache_gb" in rest) == (12, True)


def test_the_first_line_comes_before_any_library_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "kernelbench_env", "serve", "--env.seed", "x"]
    before, line, _ = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr.partition(
        "Starting `serve`"
    )
    assert line and "pydantic" not in before


def test_no_arguments_list_the_commands(capsys):
    assert cli.main([]) == 2
    assert cli.COMMANDS["doctor"] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("process", "run_dir", "file/run", "file is not a folder"),
        ("process", "data_path_to_save_groups", ".", "is a folder"),
        ("process", "prompts", "~no-such-user/prompts", "does not exist"),
        ("process", "eval_fraction", 1, "leaves no problem"),
        ("evaluate", "data_dir_to_save_evals", "file", "file is not a folder"),
        ("evaluate", "eval_fraction", 0, "leaves no problem"),
    ],
)
def test_a_mistake_shows_before_the_scorer_starts(command, server, tmp_path, monkeypatch, name, key, value, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    status, _, err = command(name, server("wrong"), **{key: value})
    assert status != 0
    assert f"env.{key}" in err
    assert message in err
    assert "Starting the scorer" not in err


def test_a_path_that_the_system_refuses_is_named(capsys):
    assert cli.main(["export", "x" * 300]) != 0
    assert "x" * 300 in capsys.readouterr().err


def test_the_benchmark_config_evaluates_every_problem(command, server):
    status, out, _ = command("evaluate", server("wrong"), "--config", "kernelbench", problems="starter")
    assert status == 0
    assert "Problems: 21, of which 0 left out. Samples: 21" in out


@pytest.mark.parametrize("name", ["process", "evaluate"])
def test_a_small_speedup_keeps_two_digits(command, server, name):
    _, out, err = command(name, server("correct 0.00014"))
    assert "0.00014" in out
    assert ("best 0.00014x" if name == "process" else "geomean_speedup 0.00014") in err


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
    assert (run_dir / "report.html").is_file() == (name == "process")


@pytest.mark.parametrize(
    ("answer", "protocol", "warned"),
    [("correct 2", "strict", True), ("wrong", "strict", False), ("correct 2", "kernelbench", False)],
)
def test_score_warns_of_correct_on_an_unfit_problem(fake_scorer, answer_files, capsys, answer, protocol, warned):
    fake_scorer.untrainable = {"starter/relu"}
    assert cli.main(["score", "starter/relu", *answer_files(answer), "--json", "--env.protocol", protocol]) == 0
    out, err = capsys.readouterr()
    assert ("its output is constant" in err) == warned
    assert json.loads(out)["status"] == answer.split()[0]


def test_a_key_given_as_a_flag_is_warned_of_and_wiped_from_the_command_line(answer_files):
    arguments = ["score", "starter/relu", *answer_files("hang"), "--openai.api_key", SECRET]
    command = [sys.executable, "-m", "tests.support.fake_scorer", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = "".join(itertools.takewhile(lambda line: "hangs" not in line, process.stderr))
            shown = psutil.Process(process.pid).cmdline()
        finally:
            process.kill()
    assert "OPENAI_API_KEY" in said
    assert shown[-2:] == ["--openai.api_key", "*" * len(SECRET)]


def test_a_key_in_feedback_is_not_printed_stored_or_fed_back(
    command, server, answer_files, run_dir, monkeypatch, capsys
):
    async def quoting(self, problem, completion, depth="grade"):
        return Verdict(status="runtime_error", feedback=f"saw {SECRET} and {SECRET[:14]}...")

    monkeypatch.setattr(FakeScorer, "score", quoting)
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    _, out, err = command("process", server("wrong"), max_turns=2)
    assert cli.main(["score", "starter/relu", *answer_files("wrong"), "--json"]) == 0
    printed = capsys.readouterr().out
    assert "saw ****" in printed
    assert "saw ****" in records(run_dir / "samples.jsonl")[-1]["messages"][-1]["content"]
    assert SECRET[:12] not in out + err + printed + "".join(path.read_text() for path in run_dir.iterdir())


def test_piped_output_has_plain_progress_lines(command, server):
    _, _, err = command("process", server("correct 2", "wrong"), total_steps=2)
    sampling = r"Sampling: test-model, 0 requests in flight, [1-9]\d* tokens a second"
    assert re.search(rf"Progress: 2/2 groups \| {sampling} \| Verdicts: 8, ", err)
    assert "| Statuses: 4 correct, 4 wrong | Groups: 2 kept, 0% without signal | Devices: cpu idle" in err
    assert "\x1b" not in err


def test_a_terminal_gets_a_view_that_is_redrawn(server, settings):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tests.support.fake_scorer", "process", *settings(server("wrong", "hang"))]
    terminal = {"stderr": theirs, "env": os.environ | {"TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}}
    with subprocess.Popen(command, cwd=ROOT, **terminal) as process, open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        shown = b""
        try:
            while shown.count(b"cpu busy") < 2 or b"2 wrong" not in shown:
                shown += screen.read(4096)
        finally:
            process.kill()
    assert b"0/1 rollouts" in shown
    assert b"\x1b[1A" in shown  # the cursor goes up
