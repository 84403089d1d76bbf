import itertools
import math

import pytest

from kernelbench_env.runs.evaluation import estimates, fast_p, pass_at_k, summarize
from kernelbench_env.runs.records import Sample
from kernelbench_env.verdict import Verdict
from tests.support.commands import records


def samples(problem, *episodes, level=1):
    """Each turn of an episode is a speedup or a status."""
    return [
        Sample(
            rollout=problem,
            problem=problem,
            level=level,
            episode=episode,
            turn=turn,
            text="",
            reward=None if result == "unscored" else 0,
            verdict=Verdict(status=result)
            if isinstance(result, str)
            else Verdict(status="correct", speedup=result, kernel_ms=1, reference_ms=result),
        )
        for episode, results in enumerate(episodes)
        for turn, result in enumerate(results, start=1)
    ]


def values(figures):
    return {name: estimate.value for name, estimate in figures.items()}


def test_every_figure_of_a_small_run():
    a = samples("a", ["compile_error", 2], [0.5, 8], ["wrong", "timeout"], ["no_code", "unscored"])
    b = samples("b", [1, "wrong"], ["wrong", "wrong"], level=2)
    evaluation = summarize(a + b, {"c": "its output is constant"}, step=0)
    assert values(evaluation.metrics) == pytest.approx(
        {
            "compile_rate": 8 / 11,
            "correctness": 4 / 11,
            "fast_0": 4 / 11,
            "fast_1": 2 / 11,
            "fast_1.2": 2 / 11,
            "fast_2": 1 / 11,
            "geomean_speedup": 8**0.25,
            "mean_reward": 0,
            "cut_off": 0,
            "pass@1": (2 / 4 + 1 / 2) / 2,
            "pass@2": (5 / 6 + 1) / 2,
            "pass@4": 1,
            "best_of_turns/correctness": 3 / 6,
            "best_of_turns/fast_0": 3 / 6,
            "best_of_turns/fast_1": 2 / 6,
            "best_of_turns/fast_1.2": 2 / 6,
            "best_of_turns/fast_2": 1 / 6,
            "best_of_turns/geomean_speedup": 16 ** (1 / 3),
        }
    )
    assert {key: figures["correctness"].value for key, figures in evaluation.by_level.items()} == {
        "1": 3 / 7,
        "2": 0.25,
    }
    assert {key: figures["correctness"].value for key, figures in evaluation.by_turn.items()} == {"1": 2 / 6, "2": 0.4}
    assert (evaluation.problems, evaluation.samples, evaluation.statuses["unscored"]) == (3, 12, 1)


@pytest.mark.parametrize(("p", "faster"), [(0, 4), (1, 2), (1.2, 1), (2, 0)])
def test_fast_p_is_strictly_above_p_and_a_share_of_all_problems(p, faster):
    """KernelBench's definition, for its one sample per problem."""
    results = [0.5, 1, 1.2, 2, "wrong", "compile_error"]
    run = [sample for number, result in enumerate(results) for sample in samples(str(number), [result])]
    assert fast_p(run, [p])[p] == estimates(run)[f"fast_{p}"].value == faster / 6


@pytest.mark.parametrize(("correct", "k"), list(itertools.product([0, 1, 3, 6], [1, 2, 6])))
def test_pass_at_k_is_the_share_of_subsets_with_a_correct_attempt(correct, k):
    subsets = list(itertools.combinations([True] * correct + [False] * (6 - correct), k))
    assert pass_at_k(6, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.mark.parametrize("copies", [1, 5])
def test_the_interval_is_that_of_the_problems_however_often_each_is_repeated(copies):
    run = [sample for n in range(200) for sample in samples(str(n), *[[2 if n < 60 else "wrong"]] * copies)]
    estimate, margin = estimates(run)["correctness"], 1.96 * math.sqrt(0.3 * 0.7 / 200)
    assert (estimate.low, estimate.high) == pytest.approx((0.3 - margin, 0.3 + margin), abs=0.008)


def test_what_cannot_be_known_is_absent():
    assert estimates(samples("a", ["unscored"])) == {}
    figures = estimates(samples("a", ["wrong"]))
    assert "geomean_speedup" not in figures
    assert figures["correctness"].low is None


def test_evaluate_shows_what_it_left_out(command, server, fake_scorer, run_dir):
    fake_scorer.untrainable = {"starter/relu"}
    answers = server("correct 2", "unscored")
    two = {"problems": "starter/relu,starter/gelu", "eval_samples": 2, "max_turns": 2}
    status, out, _ = command("evaluate", answers, **two)
    assert status == 1
    assert "Left out starter/relu: its output is constant" in out
    assert "Samples: 4, of which 1 unscored" in out
    assert "best_of_turns/fast_1" in out
    assert "turn 2" in out
    assert records(run_dir / "evaluations.jsonl")[0]["problems"] == 2
    assert (run_dir / "report.html").is_file()
