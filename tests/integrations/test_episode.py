import pytest

from kernelbench_env import BlockingGrader, ChatTokenizer, open_grader
from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import byte_tokenizer

RELU = "starter/relu"
ASK = [{"role": "user", "content": "Speed it up."}]
CHAT = ChatTokenizer.of(byte_tokenizer())


def ids(text):
    return CHAT.backend.encode(text)


def test_a_group_is_played_side_by_side_and_paid_together(fake_scorer):
    script = [("wrong Off by one.", "correct 2"), ("wrong", "correct 2.01"), ("correct 3", "unscored")]
    with BlockingGrader(max_turns=2, reward="kevin") as grader:
        episodes = [grader.episode(RELU) for _ in script]
        assert episodes[0].messages == grader.messages(RELU)
        for answers in zip(*script, strict=True):
            with pytest.raises(InputError, match="finished episodes"):
                grader.rewards(episodes)
            grader.run(episode.step(answer) for episode, answer in zip(episodes, answers, strict=True))
        first, second, lost = grader.rewards(episodes)
        with pytest.raises(InputError, match="is over"):
            grader.run([episodes[0].step("correct")])
    assert first == second == pytest.approx(0.4 * 2.305, abs=1e-3) and lost is None
    assert [turn.reward for turn in episodes[0].turns] == [0, 2.3]
    assert "Off by one." in episodes[0].turns[1].prompt.messages[-1]["content"]
    assert fake_scorer.most_at_once == 3


async def test_tokens_are_kept_as_sampled_and_the_budget_shows_a_cut(fake_scorer):
    async with open_grader(max_turns=3, max_token_length=8, ignore_cut_off=True, reward="kevin") as grader:
        episode = grader.episode(RELU, CHAT, messages=ASK)
        whole = await episode.step_tokens(ids("correct<|end|>"), [-1.0] * 8)
        cut = await episode.step_tokens(ids("wrong an"))
        assert "token limit" in episode.messages[-1]["content"]
        empty = await episode.step_tokens([])
    assert (whole.completion.text, whole.completion.logprobs, whole.reward) == ("correct", [-1] * 8, 1.3)
    assert (cut.completion.cut_off, cut.reward, empty.verdict.status, episode.done) == (True, None, "unscored", True)


async def test_one_sequence_keeps_every_token_and_ends_when_the_context_is_full(fake_scorer):
    async with open_grader(max_turns=9, max_token_length=20) as grader:
        episode = grader.episode(RELU, CHAT, messages=ASK, context_tokens=400, one_sequence=True)
        answers = [ids("<think>Hm.</think>"), ids("wrong<|end|>"), ids("correct<|end|>")]
        for answer in answers:
            await episode.step_tokens(answer, [-1.0] * len(answer))
    tokens, mask, logprobs = episode.sequence()
    assert episode.done and episode.turns[0].prompt.tokens + tokens == episode.turns[2].prompt.tokens + answers[2]
    assert [token for token, own in zip(tokens, mask, strict=True) if own] == [t for answer in answers for t in answer]
    assert logprobs == [-own for own in mask]
    # The turn that did not end itself is closed, and the other is not closed twice.
    assert "</think><|end|>\n<|user|>" in CHAT.decode(tokens) and "wrong<|end|>\n<|user|>" in CHAT.decode(tokens)


async def test_a_correct_answer_hears_when_it_is_clearly_slower_than_an_earlier_one(fake_scorer):
    async with open_grader(max_turns=9) as grader:
        episode, told = grader.episode(RELU), []
        for answer in ("correct 2", "correct 3", "wrong", "correct 2.99", "correct 1.5"):
            await episode.step(answer)
            told.append(episode.messages[-1]["content"])
    assert ["slower" in feedback for feedback in told] == [False] * 4 + [True]
    assert "slower than an earlier answer of yours, whose speedup was 3." in told[-1]


async def test_mistakes_are_named(fake_scorer):
    async with open_grader() as grader:
        with pytest.raises(InputError, match="fills the context"):
            grader.episode(RELU, CHAT, context_tokens=100)
        with pytest.raises(InputError, match="needs a tokenizer"):
            grader.episode(RELU, context_tokens=100)
        with pytest.raises(InputError, match=r"ChatTokenizer\.of"):
            grader.episode(RELU, CHAT.backend)
        with pytest.raises(InputError, match="given a tokenizer"):
            await grader.episode(RELU).step_tokens([1])
        with pytest.raises(InputError, match="got list"):
            await grader.episode(RELU).step([1])
