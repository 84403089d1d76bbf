import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from datasets import Dataset

from kernelbench_env import BlockingGrader
from kernelbench_env.errors import InputError
from kernelbench_env.integrations import verl
from kernelbench_env.problems import load_problem
from kernelbench_env.submission import strip_reasoning

SERVICE = {"scorer": "http://127.0.0.1:8400"}  # never reached: the fake scorer stands in
TRUTH = load_problem("starter/relu").model_dump_json()


@pytest.fixture(autouse=True)
def _fresh_workers(monkeypatch):
    opened, enter = [], BlockingGrader.__enter__
    monkeypatch.setattr(BlockingGrader, "__enter__", lambda grader: opened.append(grader) or enter(grader))
    yield
    verl._worker.cache_clear()
    for grader in opened:
        grader.__exit__()


def score(text, truth=TRUTH, **settings):
    return verl.compute_score(data_source="x", solution_str=text, ground_truth=truth, extra_info={}, **settings)


def test_a_row_of_the_dataset_is_scored(fake_scorer, tmp_path):
    with BlockingGrader(problems="starter") as grader:
        verl.make_dataset(grader).to_parquet(tmp_path / "train.parquet")
    row = Dataset.from_parquet(str(tmp_path / "train.parquet"), cache_dir=str(tmp_path))[0]
    assert row["prompt"][-1]["role"] == "user"
    result = score("correct 2", row["reward_model"]["ground_truth"], reward="kevin", config="starter", **SERVICE)
    assert result == {"score": 2.3, "acc": 1, "speedup": 2, "unscored": 0}


def test_an_unscored_sample_waits_for_its_siblings_and_gets_their_mean(fake_scorer):
    plain, together = fake_scorer.score, asyncio.Barrier(3)

    async def siblings_last(problem, completion):
        await together.wait()
        await asyncio.sleep(0 if completion == "unscored" else 0.1)
        return await plain(problem, completion)

    fake_scorer.score = siblings_last
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda text: score(text, **SERVICE), ["unscored", "correct 1", "no_code"]))
    assert [result["score"] for result in results] == pytest.approx([0.325, 0.65, 0])
    assert [result["unscored"] for result in results] == [1, 0, 0]


def test_reasoning_that_the_template_opened_must_end(fake_scorer):
    plain = fake_scorer.score
    fake_scorer.score = lambda problem, completion: plain(problem, strip_reasoning(completion))
    assert score("correct 2", reasoning_opened=True, **SERVICE)["acc"] == 0
    assert score("wrong</think>correct 2", reasoning_opened=True, **SERVICE)["acc"] == 1


def test_an_unfit_problem_gives_no_signal(fake_scorer):
    fake_scorer.untrainable = {"starter/relu"}
    assert score("correct 2", **SERVICE) == score("wrong", **SERVICE)


def test_mistakes_are_named(fake_scorer):
    with pytest.raises(InputError, match="from a tool's"):
        verl.compute_score("x", "correct", TRUTH, {"num_turns": 4}, **SERVICE)
    with pytest.raises(InputError, match="kernelbench-env scorer"):
        score("correct")
    with pytest.raises(InputError, match="make_dataset"):
        score("correct", "42", **SERVICE)
    with pytest.raises(InputError, match=r"Did you mean env\.reward"):
        score("correct", rewrd="kevin", **SERVICE)
