import itertools
import random
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from kernelbench_env import rewards as module
from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.rewards import RewardContext, RewardSettings
from kernelbench_env.system.tasks import run_blocking
from kernelbench_env.verdict import Status, Verdict

DOCS = (Path(__file__).parents[1] / "docs/rewards.md").read_text()
DEFAULTS = RewardSettings()
KEYS = [key for key in RewardSettings.model_fields if key.endswith("_weight") or key == "cheat_penalty"]
CASES = {
    "any": [{"launched": False}, {"launched": True}],
    "not launched": [{"launched": False}],
    "launched": [{"launched": True}, {"launched": True, "own_work": 0.01}],
    "launched, took over no work": [{"launched": True, "own_work": 0.0}],
}
CODE = "class ModelNew: ...\n"
CONTEXT = RewardContext(Problem(id="1/19", name="ReLU", source=""), f"Here:\n```python\n{CODE}```", turn=2)


def reward(verdict, settings, length_share=0):
    return run_blocking(module.reward(verdict, settings, CONTEXT, length_share))


def correct(speedup, own_share=1, whole_speedup=None):
    times = {"speedup": whole_speedup or speedup, "kernel_ms": 1, "reference_ms": whole_speedup or speedup}
    return Verdict(status=Status.CORRECT, own_speedup=speedup, own_share=own_share, launched=True, **times)


def paid(*figures, settings=DEFAULTS):
    verdict = correct(*figures)
    verdict = verdict.model_copy(update={"limit_ms": verdict.reference_ms / 5})
    return module.RECIPES[settings.reward](verdict, settings)


def draws(count=2000):
    """Pairs of an own speedup and an own share, with many near the formula's corners."""
    rng = random.Random(0)
    for _ in range(count):
        speedup = rng.choice([10 ** rng.uniform(-4, 3), rng.uniform(0.45, 0.55), rng.uniform(0.98, 1.12)])
        yield speedup, rng.choice([0, 1, rng.random()])


ALL_OR_NOTHING = RewardSettings(partial_credit=False)
FAILED = reward(Verdict(status=Status.WRONG, launched=True), DEFAULTS)


@pytest.mark.parametrize("partial_credit", [True, False])
@pytest.mark.parametrize("recipe", ["default", "roofline"])
def test_more_own_speed_or_share_never_pays_less_under_any_weights(recipe, partial_credit):
    rng = random.Random(1)
    for speedup, share in draws():
        weights = {key: 10 ** rng.uniform(-4, 2) for key in KEYS}
        settings = RewardSettings(reward=recipe, partial_credit=partial_credit, **weights)
        least = paid(speedup, share, settings=settings) - 1e-9
        assert paid(speedup * (1 + 10 ** rng.uniform(-3, 1)), share, settings=settings) >= least
        assert paid(speedup, rng.uniform(share, 1), settings=settings) >= least
        assert least >= module.RECIPES[recipe](Verdict(status=Status.WRONG, launched=True), settings) - 2e-9


@pytest.mark.parametrize(("settings", "most"), [(DEFAULTS, 0.07), (ALL_OR_NOTHING, 0.08)])
def test_a_percent_of_speed_moves_the_reward_little(settings, most):
    for speedup, share in draws():
        assert paid(1.01 * speedup, share, settings=settings) - paid(speedup, share, settings=settings) <= most


def test_a_gain_of_four_percent_outranks_a_whole_kernel_at_a_fifth_of_the_speed():
    assert all(paid(1.04, share) > paid(0.2) for _, share in draws())


@pytest.mark.parametrize("settings", [DEFAULTS, ALL_OR_NOTHING])
def test_a_token_kernel_earns_little_however_fast_the_torch_around_it_is(settings):
    rng = random.Random(2)
    for whole_speedup, _ in draws():
        token = paid(rng.uniform(0.9, 1.02), rng.uniform(0, 0.08), whole_speedup, settings=settings)
        assert token <= 0.25 < paid(1 / 3, settings=settings)


def test_whole_kernels_at_half_speed_or_better_are_paid_in_full():
    for speedup, _ in draws():
        speedup = max(0.5, speedup)
        assert paid(speedup) == pytest.approx(0.3 + 0.7 * speedup / (1 + speedup))


def test_a_whole_kernel_at_a_tenth_of_the_speed_clearly_beats_failing():
    assert paid(0.1) > 2 * FAILED


@pytest.mark.parametrize("settings", [DEFAULTS, ALL_OR_NOTHING])
def test_one_real_kernel_in_four_beats_a_sure_token_one(settings):
    failed = reward(Verdict(status=Status.WRONG, launched=True), settings)
    assert (paid(1 / 3, settings=settings) + 3 * failed) / 4 > paid(1, 0.08, settings=settings)


@pytest.mark.parametrize("recipe", ["default", "roofline"])
def test_speed_that_is_not_shown_to_be_its_own_is_not_paid(recipe):
    verdict = Verdict(status=Status.CORRECT, speedup=4, kernel_ms=1, reference_ms=4, limit_ms=1)
    assert reward(verdict, RewardSettings(reward=recipe)) == pytest.approx(FAILED)


def test_kernelbenchs_protocol_pays_by_the_speedup():
    verdict = Verdict(status=Status.CORRECT, speedup=4, kernel_ms=1, reference_ms=4, protocol="kernelbench")
    assert reward(verdict, DEFAULTS) == pytest.approx(0.86)


@pytest.mark.parametrize(
    ("recipe", "expected"), [("speedup", 0.86), ("roofline", 0.1 + 0.5 * (0.2 + 0.7 / 8)), ("kevin", 4.3)]
)
def test_each_recipe_pays_by_its_own_figure(recipe, expected):
    verdict = correct(1, 0.5, 4).model_copy(update={"limit_ms": 0.5})
    assert reward(verdict, RewardSettings(reward=recipe)) == pytest.approx(expected)


def test_docs_give_the_default_reward_of_every_status():
    table = DOCS.partition("## Default reward of every status")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.+) \| (.+) \|$", table, re.MULTILINE)
    assert {status for status, _, _ in rows} == set(Status)
    for status, case, documented in rows:
        if status == "correct":
            verdicts = [correct(*map(float, re.findall(r"[\d.]+", case)))]
        else:
            verdicts = [Verdict(status=status, **fields) for fields in CASES[case]]
        expected = None if documented == "none" else pytest.approx(float(documented), abs=5e-4)
        assert [reward(verdict, DEFAULTS) for verdict in verdicts] == [expected] * len(verdicts), (status, case)


def test_docs_give_the_default_of_every_weight():
    assert {key: float(re.search(rf"\| `{key}` \| ([\d.]+) \|", DOCS)[1]) for key in KEYS} == DEFAULTS.model_dump(
        include=set(KEYS)
    )


def test_every_extreme_of_the_weights_keeps_the_order():
    ladder = [
        Verdict(status=Status.CHEATED, launched=True),
        Verdict(status=Status.NO_CODE),
        Verdict(status=Status.COMPILE_ERROR),
        Verdict(status=Status.WRONG, launched=True),
        *map(correct, (1e-4, 0.01, 0.99, 1, 1.01, 100, 1e4)),
    ]
    for weights in itertools.product((1e-4, 100), repeat=len(KEYS)):
        settings = RewardSettings(**dict(zip(KEYS, weights, strict=True)))
        rewards = [reward(verdict, settings) for verdict in ladder]
        assert rewards == sorted(set(rewards)), weights


@pytest.mark.parametrize("status", [Status.WRONG, Status.RUNTIME_ERROR, Status.TIMEOUT, Status.NO_KERNEL])
def test_torch_alone_never_beats_a_kernel_that_fails_to_compile(status):
    assert reward(Verdict(status=status), DEFAULTS) <= reward(Verdict(status=Status.COMPILE_ERROR), DEFAULTS)


@pytest.mark.parametrize("speedup", [5e-324, 1.7e308])
def test_any_speedup_is_bounded(speedup):
    assert 0.1 <= round(reward(correct(speedup), DEFAULTS), 9) <= 1


@pytest.mark.parametrize("value", [0, -1, 1e-30, 1e300, float("nan"), float("inf")])
@pytest.mark.parametrize("key", KEYS)
def test_a_weight_that_breaks_the_order_is_refused(key, value):
    with pytest.raises(ValidationError, match=key):
        RewardSettings(**{key: value})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"reward": "Kevin"}, [0, 0, 1.3, 4.3]),
        ({"reward": "roofline"}, [-0.5, 0.1, 0.3 + 0.7 / 2, 1]),
        ({"reward": "fast_p"}, [0, 0, 0, 1]),
        ({"reward": "fast_p", "fast_p_threshold": 0}, [0, 0, 1, 1]),
        ({"partial_credit": False}, [-0.5, 0, 0.65, 0.86]),
    ],
)
def test_recipes(settings, expected):
    verdicts = [
        Verdict(status=Status.CHEATED),
        Verdict(status=Status.WRONG, launched=True),
        correct(1).model_copy(update={"limit_ms": 0.5}),
        correct(4).model_copy(update={"limit_ms": 2}),
    ]
    assert [reward(verdict, RewardSettings(**settings)) for verdict in verdicts] == pytest.approx(expected)
    assert reward(Verdict(status=Status.UNSCORED), RewardSettings(**settings)) is None


def test_the_length_penalty_grows_with_the_share_of_the_limit():
    penalised = RewardSettings(length_penalty=0.2)
    assert [reward(correct(1), penalised, share) for share in (0, 0.5, 3)] == pytest.approx([0.65, 0.55, 0.45])


@pytest.fixture
def own_rewards(tmp_path, monkeypatch):
    lines = [
        "double = lambda v: 2 * v.speedup",
        "nan = lambda v: float('nan')",
        "nothing = lambda v: None",
        "seven = 7",
        "three = lambda v, a, b: 0",
        "capped = lambda v, cap=1.25: min(v.speedup, cap)",
        "by_place = lambda v, about: about.turn + len(about.code)",
        "by_name = lambda v, scale=1, *, context=None: scale * len(context.problem.id)",
        "async def later(v, context): return len(context.completion)",
    ]
    (tmp_path / "own_rewards.py").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("path", ["own_rewards:double", "own_rewards.double"])
def test_a_function_is_found_by_import_path(own_rewards, path):
    assert reward(correct(1.5), RewardSettings(reward=path)) == 3


@pytest.mark.parametrize(
    ("name", "expected"), [("capped", 1.25), ("by_place", 2 + len(CODE)), ("by_name", 4), ("later", len(CODE) + 19)]
)
def test_a_function_in_a_file_gets_the_context_if_it_asks(own_rewards, tmp_path, name, expected):
    (tmp_path / "a folder").mkdir()
    (tmp_path / "a folder/beside.py").write_text("from own_rewards import *")
    (tmp_path / "a folder/my-reward.py").write_text("from beside import *", encoding="utf-8-sig")
    assert reward(correct(1.5), RewardSettings(reward=f"{tmp_path}/a folder/my-reward.py:{name}")) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "cannot import"),
        ("seven", "not a function"),
        ("three", r"must take \(verdict\) or"),
        ("double", "raised TypeError"),
        ("nan", "not a finite number"),
        ("nothing", "not a finite number"),
    ],
)
def test_a_broken_function_is_explained(own_rewards, name, message):
    with pytest.raises(InputError, match=message):
        reward(Verdict(status=Status.WRONG), RewardSettings(reward=f"own_rewards:{name}"))
