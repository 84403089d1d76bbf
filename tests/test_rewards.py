import itertools
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from kernelbench_env.rewards import RewardSettings, reward
from kernelbench_env.verdict import Status, Verdict

DOCS = (Path(__file__).parents[1] / "docs/rewards.md").read_text()
DEFAULTS = RewardSettings()
KEYS = list(RewardSettings.model_fields)
CASES = {
    "any": [{"launched": False}, {"launched": True}],
    "not launched": [{"launched": False}],
    "launched": [{"launched": True}, {"launched": True, "own_work": 0.01}],
    "launched, took over no work": [{"launched": True, "own_work": 0.0}],
}


def correct(speedup):
    return Verdict(status=Status.CORRECT, speedup=speedup, kernel_ms=1, reference_ms=speedup, launched=True)


def test_docs_give_the_default_reward_of_every_status():
    rows = [row for row in re.findall(r"^\| `(\w+)` \| (.+) \| (.+) \|$", DOCS, re.MULTILINE) if row[0] not in KEYS]
    assert {status for status, _, _ in rows} == set(Status)
    for status, case, documented in rows:
        if status == "correct":
            verdicts = [correct(float(case.removeprefix("speedup ")))]
        else:
            verdicts = [Verdict(status=status, **fields) for fields in CASES[case]]
        expected = None if documented == "none" else pytest.approx(float(documented), abs=5e-4)
        assert [reward(verdict, DEFAULTS) for verdict in verdicts] == [expected] * len(verdicts), (status, case)


def test_docs_give_the_default_of_every_weight():
    assert {key: float(re.search(rf"\| `{key}` \| ([\d.]+) \|", DOCS)[1]) for key in KEYS} == DEFAULTS.model_dump()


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
    assert 0.3 <= round(reward(correct(speedup), DEFAULTS), 9) <= 1


@pytest.mark.parametrize("value", [0, -1, 1e-30, 1e300, float("nan"), float("inf")])
@pytest.mark.parametrize("key", KEYS)
def test_a_weight_that_breaks_the_order_is_refused(key, value):
    with pytest.raises(ValidationError, match=key):
        RewardSettings(**{key: value})
