import pytest

from kernelbench_env import cli
from kernelbench_env.runs.evaluation import summarize
from kernelbench_env.runs.report import texts, write_comparison, write_report
from kernelbench_env.runs.report.findings import failure_message, suspicion
from tests.support.pages import column, figures, follow
from tests.support.recorded import answer, sample, write_run

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>{{7*7}}"


@pytest.fixture
def run(tmp_path):
    held_out = [sample(0.5, rollout="c", problem="2/1", problem_name="Conv", level=2, phase="eval")]
    samples = [
        sample("compile_error", {"feedback": "line 6: no such type", "stage_seconds": {"build": 12.0}}),
        sample(2.0, {"limit_ms": 0.95}, turn=2),
        sample("cheated", {"feedback": "It replaced the timer."}, rollout="b", problem="1/2", problem_name="Matmul"),
        sample("unscored", rollout="b", episode=1, problem="1/2", problem_name="Matmul"),
        sample(4.0, rollout="b", episode=2, problem="1/2", problem_name="Matmul"),
        *held_out,
    ]
    return write_run(
        tmp_path / "run", samples, evaluations=[summarize(held_out, {"1/95": "its output is constant"}, 0)]
    )


async def test_the_overview_leaves_unscored_samples_out_of_its_shares(visit, run):
    page = await visit(write_report(run))
    # Rewards: 0.02, 0.3 + 0.7 * 2/3, -0.5, 0.3 + 0.7 * 4/5 and 0.3 + 0.7 / 3. The cube root of 2 * 4 * 0.5 is 1.59.
    assert await figures(page) == ["6", "0.336", "60.0%", "40.0%", "1.59\u00d7", "4.00\u00d7"]
    text = await page.text_content("main")
    for expected in ("3 problems, 1\xa0unscored", "fast_2: 20.0%", "fast_0.45: 60.0%", "build2 s", "left out 1"):
        assert expected in text
    await page.get_by_label("Phase").select_option("eval")
    await page.get_by_text("1 problem, 0 unscored").wait_for()


async def test_a_sample_shows_its_tool_calls_and_workloads(visit, tmp_path):
    workloads = [{"sizes": {"rows": n}, "speedup": n, "kernel_ms": 1, "reference_ms": n} for n in (1.5, 6)]
    steps = [{"calls": [{"name": "test", "code": HOSTILE, "verdict": {"status": "wrong"}, "result": "Off by one."}]}]
    run = write_run(tmp_path / "run", [sample(3.0, {"workloads": workloads}, tools=True, steps=steps)])
    page = await visit(write_report(run))
    assert "Worst workload1.50\u00d7" in await page.text_content("main")
    page = await visit(write_report(run), "view=sample&run=0&number=1")
    await page.get_by_text("Call 1: test wrong").click()
    assert await column(page, 1) == ["rows=1.5", "rows=6"]
    text = await page.inner_text("main")
    assert "Off by one." in text and HOSTILE in text


async def test_from_a_problem_to_its_code_and_the_diff_between_turns(visit, run):
    page = await visit(write_report(run), "view=problems")
    assert await column(page, 1) == ["1/2", "1/19", "1/95", "2/1"]
    assert "Left out: its output is constant" in await page.inner_text("main")
    await page.get_by_role("button", name="Best speedup").click()
    await page.get_by_role("button", name="Best speedup").click()
    assert await column(page, 1) == ["2/1", "1/19", "1/2", "1/95"]

    await follow(page, "1/19", "ReLU")
    await follow(page, "#1", "Feedback")
    assert "line 6: no such type" in await page.inner_text("main")
    assert "class" in await page.locator(".code .keyword").all_inner_texts()
    await follow(page, "Turn 2", "Changes since turn 1")
    assert await page.locator(".removed").all_inner_texts() == ["        return x  # compile_error"]
    assert await page.locator(".added").all_inner_texts() == ["        return x  # 2.0"]

    await page.evaluate("history.go(-3)")
    await page.get_by_role("heading", name="Problems").wait_for()
    assert await column(page, 1) == ["2/1", "1/19", "1/2", "1/95"]


async def test_suspicious_samples_have_their_own_list(visit, run):
    page = await visit(write_report(run), "view=suspicious")
    assert await column(page, 4) == ["It runs at 95% of the hardware's limit.", "It replaced the timer."]


def test_matching_a_reference_that_is_at_the_limit_is_not_suspicious():
    assert suspicion(sample(1.02, {"limit_ms": 0.99}).verdict) is None
    assert "12 times" in suspicion(sample(12.0).verdict)


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        (
            "line 9: error: 'n' was not declared; did you mean 'y'?\n  n;\nline 12: error: b",
            "error: '…' was not declared",
        ),
        ('cuda.cu:7: error: identifier "tid" is undefined', "error: identifier '…' is undefined"),
        ('  File "submission.py", line 3\n    x = (\nSyntaxError: invalid syntax', "SyntaxError: invalid syntax"),
        ("CompilationError: at 4:8:\n  y = z\nNameError: z is unknown\nAt line 20, in f", "NameError: z is unknown"),
        ("RuntimeError: CUDA error: 0x7f00 isn't float32\nAt line 3", "RuntimeError: CUDA error: N isn't float32"),
        ("The output has shape (16, 8); expected (16,).", "The output has shape (N); expected (N)."),
        ("The output differs on large inputs. Relative L2 error 1e-03.", "The output differs on large inputs."),
        ("Stopped after 60.2 s", "Stopped after N s"),
        ("", ""),
    ],
)
def test_a_failure_is_known_by_the_sentence_that_gives_its_cause(feedback, message):
    assert failure_message(feedback) == message


async def test_a_trend_shows_through_the_noise(visit, tmp_path):
    """Easy and hard problems take turns, while the share of correct samples rises evenly from 20% to 70%."""
    correct = [round(16 * (0.2 + 0.5 * point / 59 + 0.2 * (-1) ** point)) for point in range(60)]
    samples = [sample(2.0 if n < k else "wrong", rollout=str(at)) for at, k in enumerate(correct) for n in range(16)]
    page = await visit(write_report(write_run(tmp_path / "run", samples)))
    chart = page.locator(".card", has_text="Correctness over time")
    line = [-float(point.split(",")[1]) for point in (await chart.locator("polyline").get_attribute("points")).split()]
    dots = await chart.locator("circle").evaluate_all("dots => dots.map((dot) => -dot.cy.baseVal.value)")
    assert len(dots) == 60 and dots[0] > dots[1] < dots[2]
    noise = dots[0] - dots[1]
    assert line == pytest.approx([dot - noise / 2 * (-1) ** n for n, dot in enumerate(dots)], abs=noise / 4)


async def test_recorded_text_stays_text(visit, tmp_path):
    verdict = {"feedback": HOSTILE, "stage_seconds": {HOSTILE: 1}, "hotspots": [{"name": HOSTILE, "share": 1}]}
    named = {"problem": HOSTILE, "problem_name": HOSTILE, "messages": [{"role": "user", "content": HOSTILE}]}
    samples = [sample("cheated", verdict, text=answer(HOSTILE + str(turn)), turn=turn, **named) for turn in (1, 2)]
    report = write_report(write_run(tmp_path / "<img src=x>", samples, {"prompts": HOSTILE}))
    for view in ("overview", "problems", "samples", "failures", "suspicious", "settings", "sample&run=0&number=2"):
        page = await visit(report, f"view={view}")
        assert (HOSTILE.partition('"')[0] if view == "failures" else HOSTILE) in await page.text_content("main")
        assert await page.locator("img, main script").count() == 0
        assert await page.title() == "<img src=x> · kernelbench-env"


async def test_two_runs_are_compared(visit, run, tmp_path):
    other = write_run(tmp_path / "other", [sample(3.0, problem_digest="new")], {"protocol": "kernelbench"})
    page = await visit(write_comparison(run, other))
    assert (await figures(page))[4:6] == ["60.0%", "100.0%"]
    notes = " ".join(await page.locator(".note").all_inner_texts())
    assert "protocol is kernelbench" in notes and "A gives its evaluation at step 0, and B its training" in notes
    await page.get_by_label("Phase").select_option("train")
    await page.get_by_text("share 1 of 2 problems").wait_for()
    assert "their source or sizes differ: 1/19" in await page.inner_text(".note")
    await follow(page, "Problems", "Problems")
    assert (await column(page, 7))[1] == "+50.0"
    await follow(page, "1/19", "ReLU")
    await page.get_by_label("Run").select_option("B")
    await follow(page, "#1", "Code")
    assert "# 3.0" in await page.inner_text(".code")


async def test_a_run_without_samples_and_addresses_that_lead_nowhere(visit, tmp_path):
    report = write_report(write_run(tmp_path / "run", []))
    for view, text in {
        "nonsense": "No scored samples.",
        "problems": "Nothing matches.",
        "problem&id=9": "no such problem",
        "sample&run=0&number=1": "no such sample",
    }.items():
        assert text in await (await visit(report, f"view={view}")).inner_text("main")


async def test_fifty_thousand_samples_are_drawn_a_page_at_a_time(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MOST_SAMPLES", 5000)
    kinds = [sample("wrong"), sample(1.5)]
    samples = [
        kinds[n % 2].model_copy(update={"rollout": f"r{n // 8}", "episode": n % 8, "problem": f"1/{n // 8 % 250}"})
        for n in range(49_999)
    ]
    page = await visit(write_report(write_run(tmp_path / "run", [*samples, sample(77.0)])))
    assert (await figures(page))[0] == "50,000"
    assert "about 10% of them" in await page.inner_text(".note")
    await follow(page, "Samples", "Samples")
    await page.get_by_role("button", name="Last").click()
    assert (await column(page, 1))[-1] == "#50000"
    await page.get_by_label("Status").select_option("correct")
    await page.get_by_role("button", name="Speedup").click()
    assert "of 25,000" in await page.inner_text("main")
    assert await page.locator("main *").count() < 2000
    await follow(page, "#50000", "Code")
    assert "# 77.0" in await page.inner_text(".code")


def test_the_command(run, tmp_path, capsys):
    assert cli.main(["report", str(run)]) == 0
    assert cli.main(["report", str(run), "--compare", str(run), "--out", str(tmp_path / "new/both.html")]) == 0
    assert capsys.readouterr().out.split() == [str(run / "report.html"), str(tmp_path / "new/both.html")]
    assert cli.main(["report", str(tmp_path)]) == 2
    assert "run.json" in capsys.readouterr().err
    assert cli.main(["report", str(run), "--out", str(tmp_path / "new")]) == 1
    assert "Cannot write" in capsys.readouterr().err
