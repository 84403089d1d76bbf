"""The report of runs that were really scored, on a phone and on a laptop."""

import json
import re
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelbench_env import cli, scorers
from kernelbench_env.examples import example_answers
from kernelbench_env.problems import load_problem
from kernelbench_env.runs.report import write_comparison, write_report
from kernelbench_env.submission import extract_code
from tests.support.commands import flags, records
from tests.support.fake_scorer import FakeScorer
from tests.support.pages import column, figures, follow

pytestmark = pytest.mark.parametrize("width", [390, 1280])

FAULTS = Path(__file__).with_name("page_faults.js").read_text()
RELU = load_problem("starter/relu")
GOOD, SLOW, WRONG, BROKEN = example_answers("cpp")[RELU.id]
LONG_NAME = "relu_" + "vectorised_and_unrolled_" * 6
LONG = GOOD.replace("relu_forward", LONG_NAME)
BROKEN_LOWER = BROKEN.replace("import torch\n", "import torch\n\n\n")
NO_CODE = "I cannot."
ANSWERS = [GOOD, SLOW, WRONG, BROKEN, LONG, BROKEN_LOWER, NO_CODE]
PROBLEMS = ["1/1", "1/12", "2/1", "3/1", "3/2"]


@pytest.fixture(scope="module")
async def verdicts(scorer):
    return {answer: await scorer.score(RELU, answer) for answer in ANSWERS}


@pytest.fixture(scope="module")
def runs(verdicts, tmp_path_factory):
    """Each answer is scored once. The commands then meet it many times, as every problem is the same ReLU."""
    folder = tmp_path_factory.mktemp("runs")

    class Scored(FakeScorer):
        async def score(self, problem, completion):
            return verdicts.get(completion) or await super().score(problem, completion)

    def jsonl(name, rows):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / name

    name = "ConvTranspose3d_Multiply_Max_GlobalAvgPool_Clamp"
    rows = [{"code": f"{RELU.source}# {id}", "level": id[0], "problem_id": id[2:], "name": name} for id in PROBLEMS]
    dataset = jsonl("dataset.jsonl", rows)

    def play(command, name, answers, *arguments, language="cpp", unfit=(), **settings):
        """An episode gives one of the answers, and then the good one."""
        lines = [
            {"problem": problem, "rollout": "r", "episode": episode, "turn": turn, "text": text}
            for problem in PROBLEMS
            for episode, answer in enumerate(answers)
            for turn, text in enumerate([answer, GOOD], start=1)
        ]
        settings |= {"problems": "1,2,3", "dataset": dataset, "replay": jsonl(f"{name}.jsonl", lines), "max_turns": 2}
        settings |= {"tokenizer_name": "bytes", "group_size": len(answers), "run_dir": folder / name}
        scorer = Scored()
        scorer.device, scorer.untrainable = scorer.device.model_copy(update={"language": language}), set(unfit)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scorers, "open_scorer", lambda settings: scorer)
            assert cli.main([command, *flags(**settings), *arguments]) == 0
        return folder / name

    a = play("evaluate", "a", [GOOD, WRONG, LONG])
    others = {"language": "triton", "unfit": ["3/2"], "speedup_weight": 0.5}
    b = play("evaluate", "b", [SLOW, BROKEN], *flags("openai", timeout=77), **others)
    mixed = play("process", "mixed", [*ANSWERS, "unscored The scorer is down."], total_steps=30)
    with (mixed / "samples.jsonl").open("a") as both_phases:  # as `serve` records them
        both_phases.write((a / "samples.jsonl").read_text())
    return SimpleNamespace(
        report=write_report(mixed), comparison=write_comparison(a, b), samples=records(mixed / "samples.jsonl")
    )


def address_of(runs, answer, turn=1):
    """Of that turn of an episode that began with the answer."""
    first = next(sample for sample in runs.samples if sample["text"] == answer and sample["turn"] == 1)
    episode = [(sample["rollout"], sample["episode"], sample["turn"]) for sample in runs.samples]
    return f"view=sample&run=0&number={episode.index((first['rollout'], first['episode'], turn)) + 1}"


async def test_every_page_fits_and_can_be_read_in_both_themes(visit, runs):
    tabs = [f"view={view}" for view in ("overview", "problems", "samples", "failures", "settings", "problem&id=1/1")]
    pages = [(report, tab) for report in (runs.report, runs.comparison) for tab in tabs]
    pages += [(runs.report, address_of(runs, WRONG, turn=2)), (runs.report, address_of(runs, LONG))]
    for report, address in pages:
        page = await visit(report, address)
        for theme in ("light", "dark"):
            await page.emulate_media(color_scheme=theme)
            assert await page.evaluate(FAULTS) == [], (report.name, address, theme)
    assert LONG_NAME[:80] in await page.locator(".card", has_text="Costliest steps").inner_text()


async def test_code_is_copied_selected_and_downloaded_with_its_blank_lines(visit, runs):
    page, code = await visit(runs.report, address_of(runs, GOOD)), extract_code(GOOD)
    assert "\n\n\n" in code
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Download").click()
    assert (await (await download.value).path()).read_text() == code
    assert re.fullmatch(r"mixed_\d_\d+_sample_\d+\.py", (await download.value).suggested_filename)

    await page.get_by_role("button", name="Copy").click()
    await page.get_by_role("button", name="Copied").wait_for()
    await page.evaluate("document.body.append(document.createElement('textarea'))")
    await page.press("textarea", "ControlOrMeta+v")
    assert (await page.input_value("textarea")).rstrip() == code.rstrip()
    selected = await page.locator(".code").evaluate(
        "code => (getSelection().selectAllChildren(code), `${getSelection()}`)"
    )
    assert selected.rstrip() == code.rstrip()


async def test_a_comparison_shows_what_differs_and_whose_it_is(visit, runs):
    page = await visit(runs.comparison)
    notes = await page.inner_text(".note")
    assert "language is triton, and A's is cpp" in notes and "speedup_weight is 0.5, and A's is 0.7" in notes
    await follow(page, "Settings", "Settings")
    assert {"language", "openai.timeout", "speedup_weight"} <= set(await page.locator("td b").all_inner_texts())
    await follow(page, "Problems", "Problems")
    assert await page.get_by_text("Left out").all_inner_texts() == ["Left out of B: its output is constant"]

    await follow(page, "1/1", "Clamp")
    a, b = [await page.locator("details", has_text=f"Prompt of {run}").text_content() for run in ("A: a", "B: b")]
    assert "triton.jit" in b and "triton.jit" not in a
    await page.get_by_label("Run").select_option("B")
    await follow(page, "#", "B: b")


async def test_the_overview_has_one_share_of_correct_samples(visit, runs):
    statuses = [sample["verdict"]["status"] for sample in runs.samples]
    share = f"{statuses.count('correct') / (len(statuses) - statuses.count('unscored')):.1%}"
    page = await visit(runs.report)
    bars = await page.locator(".card", has_text="Statuses").text_content()
    assert (await figures(page))[2] == share
    assert f"correct{statuses.count('correct')} · {share}" in bars
    assert "unscored" in statuses and not re.search(r"unscored\d+ ·", bars)


async def test_own_speedup_stands_beside_speedup(visit, runs, verdicts):
    page = await visit(runs.report)
    assert await page.locator(".card", has_text="Speedup over time").locator("polyline").count() == 2
    assert await page.get_by_text("Mean own speedup").is_visible()
    page = await visit(runs.report, address_of(runs, LONG))
    shown = await page.locator(".tile", has_text="Own speedup").locator("b").inner_text()
    assert float(shown[:-1]) == pytest.approx(verdicts[LONG].own_speedup, abs=0.006)


async def test_the_place_in_a_list_is_kept_and_can_be_stepped_along(visit, runs):
    page = await visit(runs.report, "view=samples&status=correct&sort=Speedup&order=down")
    order = await column(page, 1)
    await page.get_by_role("button", name="Next").click()
    order += await column(page, 1)
    link = page.get_by_role("link", name=order[160], exact=True)
    await link.scroll_into_view_if_needed()
    place = await link.bounding_box()
    await follow(page, order[160], "Code")
    await page.go_back()
    assert await link.bounding_box() == place
    assert await page.evaluate("scrollY") > 0

    await page.get_by_role("link", name=order[100], exact=True).click()
    for button, at in (("Next", 101), ("Previous", 100), ("Previous", 99)):
        await page.get_by_role("heading", name="Code").wait_for()
        await page.get_by_role("button", name=button).click()
        await page.get_by_role("heading", name=re.compile(f"{order[at]}$")).wait_for()
    await follow(page, "← Samples", "Samples")
    assert await column(page, 1) == order[:100]
    current = page.locator("tr[aria-current] a")
    assert await current.inner_text() == order[99]
    assert 0 < (await current.bounding_box())["y"] < 800


async def test_a_filter_that_is_on_stays_in_sight(visit, runs):
    page = await visit(runs.report, "view=samples&status=no_code")
    await page.get_by_label("Phase").select_option("eval")
    await page.get_by_text("Nothing matches.").wait_for()
    assert await page.get_by_label("Status").input_value() == "no_code"
    await page.get_by_label("Status").select_option("")
    assert len(await column(page, 1)) == sum(sample["phase"] == "eval" for sample in runs.samples)


async def test_an_id_finds_that_problem_alone_and_words_find_feedback(visit, runs):
    page = await visit(runs.report, "view=problems")
    for query, found in (("1/1", ["1/1"]), ("1/", ["1/1", "1/12"]), ("max_global", PROBLEMS), ("(", [])):
        await page.get_by_role("searchbox").fill(query)
        assert await column(page, 1) == found
    await follow(page, "Samples", "Samples")
    await page.get_by_role("searchbox").fill("1/1 NOT declared")
    assert {cell.split()[0] for cell in await column(page, 2)} == {"1/1"}
    assert set(await column(page, 3)) == {"compile_error"}


async def test_failures_are_grouped_by_their_message(visit, runs, verdicts):
    assert verdicts[BROKEN].feedback != verdicts[BROKEN_LOWER].feedback
    broken = sum(sample["text"] in (BROKEN, BROKEN_LOWER) for sample in runs.samples)
    page = await visit(runs.report)
    await follow(page, "See them all", "Failures")
    await page.locator("tbody").wait_for()
    assert await column(page, 2) in (
        ["compile_error", "wrong", *rest] for rest in permutations(["no_code", "unscored"])
    )
    assert (await column(page, 3))[0] == str(broken)
    await follow(page, "was not declared", "Samples")
    assert await column(page, 3) == ["compile_error"] * broken
    await page.get_by_role("button", name="was not declared").click()
    assert "message" not in page.url
