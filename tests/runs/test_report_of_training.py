"""The report of training runs with both phases, whose failures have the feedback that nvcc 13 and Triton 3.8 gave."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernelbench_env.runs.evaluation import summarize
from kernelbench_env.runs.report import texts, write_comparison, write_report
from kernelbench_env.runs.report.findings import failure_message
from kernelbench_env.runs.report.trends import trend
from tests.support.pages import column, follow
from tests.support.recorded import sample, solution, write_run

MESSAGES = json.loads(Path(__file__).with_name("compiler_messages.json").read_text(encoding="utf-8"))
FEEDBACK = [feedback for group in MESSAGES.values() for feedback in group]
FAULTS = Path(__file__).with_name("page_faults.js").read_text()
NAMES = ["Matmul_with_transposed_both", "ConvTranspose3d_Multiply_Max_GlobalAvgPool_Clamp", "Softmax"]


def write_training(folder, rollouts, last_chance, **settings):
    """Training correctness rises evenly from 30%. Evaluations, on harder problems, begin, halve and end the run."""
    chance, samples, evaluations = random.Random(rollouts), [], []

    def played(rollout, level, number, correct, **fields):
        fields |= {
            "rollout": rollout,
            "problem": f"{level}/{number}",
            "level": level,
            "problem_name": NAMES[number % 3],
        }
        for episode in range(4):
            for turn in (1, 2):
                speedup = chance.lognormvariate(0, 0.4)
                result = speedup, {"own_speedup": 0.8 * speedup, "own_share": 0.9}
                if chance.random() > correct:
                    result = "compile_error", {"feedback": chance.choice(FEEDBACK)}
                yield sample(*result, episode=episode, turn=turn, **fields)

    for step in range(rollouts + 1):
        share = 0.3 + (last_chance - 0.3) * step / rollouts
        if step % (rollouts // 2) == 0:
            own = [
                s for n in range(12) for s in played(f"e{step}-{n}", 2 + n % 2, n, share / 4, phase="eval", step=step)
            ]
            samples += own
            evaluations.append(summarize(own, {}, step))
        if step < rollouts:
            samples += played(str(step), 1, step % 20, share, step=step)
    return write_run(folder, samples, settings, evaluations=evaluations)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    a, b = write_training(folder / "a", 60, 0.3, seed=1), write_training(folder / "b", 240, 0.7, seed=2)
    return a, b, write_report(b), write_comparison(a, b)


async def heights(page, title):
    points = await page.locator(".card", has_text=title).locator("polyline").get_attribute("points")
    return [-float(point.split(",")[1]) for point in points.split()]


def test_compilers_messages_are_grouped_by_their_cause():
    assert {message: {failure_message(each) for each in group} for message, group in MESSAGES.items()} == {
        message: {message} for message in MESSAGES
    }


async def test_a_hard_evaluation_does_not_bend_the_training_trend(visit, trained):
    page = await visit(trained[2])
    line = await heights(page, "Correctness over time")
    assert line == sorted(line) and line[-1] > line[0]
    assert len(await heights(page, "Held-out correctness")) == 3
    page = await visit(trained[2], "phase=eval")
    assert "over time" not in await page.inner_text("main")


@pytest.mark.parametrize(
    ("chances", "looks_right"),
    [
        ([0.4] * 12, lambda line: line[0] == pytest.approx(line[-1])),
        (np.linspace(0.3, 0.7, 20), lambda line: line[-1] > line[0] + 0.15),
        ([0.6] * 16 + [0.1] * 4, lambda line: line[-1] < max(line) - 0.2),
    ],
    ids=["level", "rise", "collapse"],
)
def test_a_short_runs_trend_follows_the_truth_and_not_the_noise(chances, looks_right):
    runs = np.random.default_rng(0).binomial(16, chances, (200, len(chances))) / 16
    lines = [[value for _, _, value, _ in trend(range(len(run)), run)] for run in runs]
    assert np.mean(list(map(looks_right, lines))) > 0.8


async def test_a_large_run_keeps_the_fastest_kernels_and_the_turns_of_suspicious_ones(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MOST_SAMPLES", 0)
    samples = [sample(1.5, rollout="a"), sample(2.5, rollout="b"), sample("wrong"), sample("cheated", turn=2)]
    samples[0] = samples[0].model_copy(update={"episode": 1})
    report = write_report(write_run(tmp_path / "run", samples))
    for number, text in {1: "text is left out", 2: "# 2.5", 4: "Changes since turn 1"}.items():
        assert text in await (await visit(report, f"view=sample&run=0&number={number}")).inner_text("main")


async def test_a_long_kernel_is_downloaded_whole_under_its_files_name(visit, tmp_path):
    code, name = (
        solution() + "".join(f"x{n} = {n}  # padding\n" for n in range(6000)),
        "level_1_problem_19_sample_3_kernel.py",
    )
    run = write_run(tmp_path / "run", [sample("wrong", text=code + "y = 1"), sample(2.0, text=code, turn=2, file=name)])
    page = await visit(write_report(run), "view=sample&run=0&number=2")
    async with page.expect_download() as started:
        await page.locator("a[download]").click()
    download = await started.value
    assert ((await download.path()).read_text(), download.suggested_filename) == (code, name)


async def test_a_comparison_has_the_commands_figures_and_shares_of_failures(visit, trained):
    command = [sys.executable, "-m", "kernelbench_env", "compare", *trained[:2], "--format", "json"]
    rows = json.loads(subprocess.check_output(command))["differences"]
    row = next(row for row in rows if row["figure"] == "correctness")
    page = await visit(trained[3])
    table = page.locator(".card", has_text="Differences")
    assert await table.locator("td:first-child").all_inner_texts() == [row["figure"] for row in rows]
    cells = await table.locator("tr", has=page.get_by_text("correctness", exact=True)).locator("td").all_inner_texts()
    change, low, high = (
        f"{100 * row[key]:+.1f}".replace("-", "\u2212").replace("+0.0", "0.0") for key in ("difference", "low", "high")
    )
    assert cells[1:6] == ["12", f"{row['a']:.1%}", f"{row['b']:.1%}", change, f"{low} to {high}"]

    page = await visit(trained[3], "phase=train")
    figures = await page.locator(".card", has_text="Commonest failures").locator(".figures").first.inner_text()
    await follow(page, "See them all", "Failures")
    counts = [int((await column(page, number))[0]) for number in (3, 4)]
    assert counts[0] < counts[1]  # although B fails less often
    assert figures == f"{counts[0] / 480:.1%} vs {counts[1] / 1920:.1%}"


async def test_the_place_in_a_list_survives_a_look_at_another_turn(visit, trained):
    page = await visit(trained[2], "view=samples&status=compile_error&page=2")
    numbers = [int(cell[1:]) for cell in await column(page, 1)]
    at = next(at for at, n in enumerate(numbers) if at > 40 and n % 2 and n + 1 not in numbers)
    await follow(page, f"#{numbers[at]}", "Feedback")
    assert await page.inner_text("h1 .muted") in [name.replace("_", " ") for name in NAMES]
    await follow(page, "Turn 2", "Changes since turn 1")
    await follow(page, "← Samples", "Samples")
    assert await page.inner_text("tr[aria-current] a") == f"#{numbers[at]}"
    await page.go_back()
    await page.get_by_role("button", name="Next").focus()
    for number in numbers[at + 1 : at + 3]:  # the second needs the focus to have stayed
        await page.keyboard.press("Enter")
        await page.get_by_role("heading", name=f"#{number}").wait_for()


async def test_what_is_on_the_screen_can_be_searched_for(visit, tmp_path):
    samples = [
        sample(50.0),
        sample("compile_error", {"feedback": FEEDBACK[0]}, problem="1/1", problem_name="Square_matmul"),
        sample("no_code"),
        sample("no_code", {"feedback": "Write a class."}),
    ]
    report = write_report(write_run(tmp_path / "run", samples))
    for view, query, found in [
        ("suspicious", "50 times as fast", ["#1"]),
        ("failures", "identifier '…' is undefined", ["error: identifier '…' is undefined"]),
        ("samples", "#3", ["#3"]),
        ("samples", "Square matmul undefined", ["#2"]),
    ]:
        page = await visit(report, f"view={view}")
        await page.get_by_role("searchbox").fill(query)
        assert await column(page, 1) == found
    await follow(await visit(report, "view=failures"), "No feedback", "Samples")
    assert await column(page, 1) == ["#3"]
    assert (
        await (await visit(report, "view=problems")).locator(".legend").text_content() == "compile_errorcorrectno_code"
    )


@pytest.mark.parametrize("width", [390, 1024])
async def test_a_comparison_fits_and_its_differences_stand_out(visit, trained):
    for view in ("overview", "problems", "samples", "failures", "settings"):
        page = await visit(trained[3], f"view={view}")
        assert await page.evaluate(FAULTS) == [], view
    bold = "names => names.filter((name) => getComputedStyle(name).fontWeight > 400).map((name) => name.textContent)"
    assert await page.locator("td:first-child > *").evaluate_all(bold) == ["seed"]
