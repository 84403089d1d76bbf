"""Turns can hold the same tokens: once the oldest turns are left out, a model that repeats itself meets one prompt."""

import copy

import pytest

from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.rollout.edits import reconciled, rows_of
from kernelbench_env.rollout.episode import Reply, Turn
from kernelbench_env.rollout.groups import Attempt, make_groups
from kernelbench_env.runs.records import Sample
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Verdict


async def played(*episodes):
    """From each episode's one token in each turn."""

    def attempt(episode, turn, token):
        place = {"rollout": "r", "problem": "p", "episode": episode, "turn": turn}
        sample = Sample(**place, text="", verdict=Verdict(status="wrong"), reward=token)
        reply = Reply(Prompt("p", [], [0]), Completion("", [token], None, False))
        return Attempt(Turn(None, *reply, 1, sample.verdict, token, replies=[reply]), sample)

    attempts = [[attempt(n, turn, token) for turn, token in enumerate(tokens, 1)] for n, tokens in enumerate(episodes)]
    return await make_groups(attempts, 0, EnvSettings(group_size=len(episodes)))


@pytest.mark.parametrize(
    ("copied", "second"), [(lambda data: data, [2, 2, 2]), (dict, [2, 2, 2]), (copy.deepcopy, [2, 3, 4])]
)
@pytest.mark.parametrize("kept", [[1, 2, 3], [3, 2, 1], [3]])
async def test_a_group_stays_with_its_own_turn(copied, second, kept):
    groups = await played([1, 1, 1], second)
    returned = {turn: copied(groups[turn - 1].data) for turn in kept}
    for turn, data in returned.items():
        assert [row.sample.turn for row in rows_of(data, groups)] == [turn, turn]
    assert [group.outcome for group in reconciled(groups, list(returned.values()), "p", 2)] == [
        (group if group.outcome.turn in kept else group.dropped("filtered")).outcome for group in groups
    ]


async def test_copies_of_equal_groups_claim_one_turn_each():
    groups = await played([1, 1], [2, 2])
    returned = copy.deepcopy([group.data for group in groups])
    assert [group.outcome for group in reconciled(groups, returned, "p", 2)] == [group.outcome for group in groups]


async def test_a_group_that_is_rewritten_in_place_keeps_its_turn():
    groups = await played([1, 3], [2, 4])
    groups[1].data["tokens"] = [[0, 8], [0, 9]]
    first, second = reconciled(groups, [groups[1].data], "p", 2)
    assert (first.outcome.dropped, second.outcome) == ("filtered", groups[1].outcome)
