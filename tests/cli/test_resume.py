import os
import random
import subprocess
import sys
import time
from collections import Counter

import pytest

from kernelbench_env.errors import InputError
from kernelbench_env.runs.folder import RunFolder
from kernelbench_env.runs.report.contents import describe_runs
from kernelbench_env.runs.state import load_state
from kernelbench_env.settings import load_config
from tests.support.commands import ROOT, records

pytestmark = pytest.mark.slow


@pytest.fixture
def answers(server):
    return server("correct 2", "wrong")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_exactly(run_dir, total):
    groups = [(group["rollout"], group["turn"]) for group in records(run_dir / "groups.jsonl")]
    assert len(groups) == len(set(groups)) == total
    assert groups == [(o["rollout"], o["turn"]) for o in records(run_dir / "outcomes.jsonl") if not o["dropped"]]
    sizes = Counter((sample["rollout"], sample["turn"]) for sample in records(run_dir / "samples.jsonl"))
    assert {sizes[group] for group in groups} == {2}
    assert not load_state(run_dir).unfinished


def test_a_run_that_is_killed_at_random_moments_ends_with_exactly_its_groups(command, settings, answers, run_dir):
    seed = random.randrange(2**32)
    print(f"seed {seed}")
    chance, samples = random.Random(seed), run_dir / "samples.jsonl"
    shape = {"problems": "starter", "eval_fraction": 0, "group_size": 2, "max_turns": 2, "max_num_workers": 3}
    never_ending = [sys.executable, "-m", "tests.support.fake_scorer", "process"]
    never_ending += settings(answers, total_steps=10**6, **shape)

    def recorded():
        return samples.read_bytes() if samples.exists() else b""

    for _ in range(3):
        enough = recorded().count(b"\n") + chance.randint(1, 25)
        with subprocess.Popen(never_ending, cwd=ROOT) as process:
            try:
                while recorded().count(b"\n") < enough:
                    assert process.poll() is None
                    time.sleep(0.005)
                time.sleep(chance.uniform(0, 0.05))
            finally:
                process.kill()
        with (run_dir / chance.choice(["samples.jsonl", "groups.jsonl", "outcomes.jsonl"])).open("ab") as file:
            file.write(b'{"format":1,"rollout":"\xc3')

    survivors = recorded().rpartition(b"\n")[0]
    total = 42 * (load_state(run_dir).tally.kept // 42 + 2)  # whole epochs: 21 problems, with two turns each
    assert command("process", answers, total_steps=total, **shape)[0] == 0
    assert_exactly(run_dir, total)
    assert recorded().startswith(survivors)
    assert set(Counter(group["problem"] for group in records(run_dir / "groups.jsonl")).values()) == {total // 21}


@pytest.mark.parametrize("name", ["groups.jsonl", "outcomes.jsonl"])
@pytest.mark.parametrize("total_steps", [-1, 4])
@pytest.mark.parametrize("whole_lines", [False, True])
def test_a_write_that_was_cut_short_is_done_again(command, answers, run_dir, name, total_steps, whole_lines):
    shape = {"problems": "starter/relu,starter/gelu", "group_size": 2, "max_turns": 2, "total_steps": total_steps}
    command("process", answers, **shape)
    lines = (run_dir / name).read_bytes().splitlines(keepends=True)
    os.truncate(run_dir / name, sum(map(len, lines[:-2])) if whole_lines else sum(map(len, lines)) - 9)

    before = contents(run_dir)
    assert load_state(run_dir).tally.kept == 2
    assert contents(run_dir) == before
    assert command("process", answers, **shape)[0] == 0
    assert_exactly(run_dir, 4)
    assert len({group["problem"] for group in records(run_dir / "groups.jsonl")}) == 2


@pytest.mark.parametrize("name", ["process", "evaluate"])
def test_a_finished_run_is_left_as_it_is(command, answers, run_dir, name):
    command(name, answers)
    before = contents(run_dir)
    assert command(name, answers)[0] == 0
    assert {**contents(run_dir), "report.html": b""} == {**before, "report.html": b""}


def test_evaluate_goes_on_from_the_problems_that_it_finished(command, answers, run_dir):
    shape = {"problems": "starter/relu,starter/gelu", "max_turns": 2, "max_eval_workers": 1}
    command("evaluate", answers, **shape)
    (run_dir / "evaluations.jsonl").unlink()
    os.truncate(run_dir / "samples.jsonl", (run_dir / "samples.jsonl").stat().st_size - 9)
    assert command("evaluate", answers, **shape)[0] == 0
    assert len(records(run_dir / "samples.jsonl")) == 8 + 7 + 8
    assert [evaluation["samples"] for evaluation in records(run_dir / "evaluations.jsonl")] == [16]
    report = describe_runs([run_dir], [])["runs"][0]
    assert (report["summaries"]["all"]["figures"]["samples"], len(report["columns"]["chunk"])) == (16, 23)
    assert "unfinished rollouts: 7" in report["notes"][0]


def test_a_full_disk_stops_the_run_which_then_goes_on(command, answers, run_dir):
    run_dir.mkdir()
    (run_dir / "outcomes.jsonl").symlink_to("/dev/full")
    status, _, err = command("process", answers, total_steps=3, group_size=2)
    assert status == 1
    assert f"error: Cannot write {run_dir / 'outcomes.jsonl'}: No space left on device" in err
    (run_dir / "outcomes.jsonl").unlink()
    assert command("process", answers, total_steps=3, group_size=2)[0] == 0
    assert_exactly(run_dir, 3)


def test_two_runs_cannot_share_a_folder(command, answers, run_dir):
    run_dir.mkdir()
    with RunFolder(load_config(None, {"env.run_dir": str(run_dir)}), "process"):
        status, _, err = command("process", answers)
    assert status == 1
    assert "Another run is using" in err
    assert command("process", answers)[0] == 0


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [("process", {"reward": "kevin"}, "env.reward was default, and is now kevin"), ("evaluate", {}, "of `process`")],
)
def test_a_run_does_not_go_on_as_another(command, answers, run_dir, name, changes, message):
    command("process", answers)
    before = contents(run_dir)
    status, _, err = command(name, answers, **changes)
    assert status == 2
    assert message in err
    assert contents(run_dir) == before


def test_one_models_evaluation_does_not_pass_for_anothers(command, answers, server):
    command("evaluate", answers)
    status, _, err = command("evaluate", server("wrong", model="other"))
    assert status == 2
    assert "holds samples of test-model, not of other" in err


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("process", {"language": "cuda"}, "holds samples in cpp, not in cuda"),
        ("evaluate", {"name": "Other CPU"}, "timed on Fake CPU, not timed on Other CPU"),
    ],
)
def test_equal_settings_that_mean_something_else_on_this_host_are_refused(
    command, answers, fake_scorer, run_dir, name, change, message
):
    command(name, answers)
    before = contents(run_dir)
    fake_scorer.device = fake_scorer.device.model_copy(update=change)
    status, _, err = command(name, answers)
    assert status == 2
    assert message in err
    assert contents(run_dir) == before


def test_groups_may_be_added_on_another_device(command, answers, fake_scorer, run_dir):
    command("process", answers, total_steps=1, group_size=2)
    fake_scorer.device = fake_scorer.device.model_copy(update={"name": "Other CPU"})
    assert command("process", answers, total_steps=2, group_size=2)[0] == 0
    assert_exactly(run_dir, 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("samples.jsonl", "{}\n", "samples.jsonl, line 1: the record is damaged"),
        ("groups.jsonl", "", "has 0 groups, and outcomes.jsonl lists 2"),
        ("groups.jsonl", '{"rollout": "other"}\n', "group 1 is not the one"),
        ("run.json", "[", "run.json is damaged"),
        ("settings.yaml", "a: 1", "no `env:` section"),
    ],
)
def test_damage_is_named(command, answers, run_dir, name, text, message):
    command("process", answers, total_steps=2)
    (run_dir / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_state(run_dir)
