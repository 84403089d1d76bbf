import json

import pytest

from kernelbench_env.rollout.credit import credits
from kernelbench_env.rollout.prompts import next_conversation
from kernelbench_env.rollout.ties import tie_speeds
from kernelbench_env.settings import EnvSettings
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Hotspot, Verdict, Workload
from tests.support.commands import records


def timed(speedup, uncertainty=0.01, **fields):
    fields = {"own_speedup": speedup, "own_share": 1} | fields
    return Verdict(
        status="correct", speedup=speedup, kernel_ms=1 / speedup, reference_ms=1, uncertainty=uncertainty, **fields
    )


def feedback_message(verdict, **options):
    return next_conversation([], "", verdict, **options)[-1]["content"]


@pytest.fixture
def played(command, tmp_path, run_dir):
    """Plays these episodes as one rollout, and returns its groups."""

    def play(*episodes, **changes):
        lines = [
            json.dumps({"problem": "starter/relu", "rollout": "r", "episode": episode, "turn": turn, "text": text})
            for episode, texts in enumerate(episodes)
            for turn, text in enumerate(texts, start=1)
        ]
        (tmp_path / "saved.jsonl").write_text("\n".join(lines))
        shape = {"group_size": len(episodes), "max_turns": len(episodes[0])}
        status, _, err = command("process", replay=tmp_path / "saved.jsonl", **shape, **changes)
        assert status == 0, err
        return records(run_dir / "groups.jsonl")

    return play


def test_feedback_on_a_correct_kernel_has_its_costliest_steps_and_the_limit():
    hotspots = (Hotspot(name="mine", share=0.25), Hotspot(name="aten::mm", share=0.75))
    message = feedback_message(timed(2, limit_ms=0.1, hotspots=hotspots))
    assert "speedup of 2" in message
    assert "aten::mm (75%), mine (25%)" in message
    assert "20% of the hardware's limit." in message


def test_feedback_says_which_of_several_workloads_its_figures_are_of():
    workloads = [Workload(sizes={"rows": rows}, speedup=2, kernel_ms=0.5, reference_ms=1) for rows in (1, 64)]
    message = feedback_message(timed(2, limit_ms=0.1, hotspots=(Hotspot(name="mine", share=1),), workloads=workloads))
    assert "Where its time goes at the largest workload: mine (100%)." in message
    assert "20% of the hardware's limit, on average over the timed workloads." in message


def test_our_own_failure_is_not_shown_to_the_model():
    assert "/var/cache" not in feedback_message(Verdict(status="unscored", feedback="no space in /var/cache"))


def test_feedback_comes_from_the_prompts_folder(played, tmp_path, run_dir):
    (tmp_path / "feedback.jinja").write_text("It was {{ verdict.status }}. {{ verdict.feedback }}")
    played(["wrong at 3", "wrong"], ["unscored /var/cache", "wrong"], prompts=tmp_path)
    told = {sample["messages"][-1]["content"] for sample in records(run_dir / "samples.jsonl") if sample["turn"] == 2}
    assert told == {"It was wrong. at 3", "It was unscored."}
    assert feedback_message(timed(2), prompts=tmp_path) == "It was correct."


def test_the_model_sees_the_code_that_was_scored_without_its_reasoning():
    code = 'class ModelNew:\n    """```"""\n    def forward(self, x):\n        return x\n'
    completion = f"<think>private</think>Here it is.\n```python\n{code}```\nEnjoy."
    ask = [{"role": "user", "content": "task"}]
    task, answer, reply = next_conversation(ask, completion, Verdict(status="wrong", feedback="at index 3"))
    assert [task] == ask
    assert extract_code(answer["content"]) == code
    assert "private" not in answer["content"]
    assert "at index 3" in reply["content"]


def test_reasoning_that_was_cut_off_leaves_no_trace_but_advice():
    answer, reply = next_conversation([], "<think>and so on", Verdict(status="no_code"), cut_off=True)
    assert answer["content"] == "(no answer)"
    assert "token limit" in reply["content"]


def test_only_speeds_within_their_combined_errors_are_tied():
    wrong = Verdict(status="wrong")
    a, b, c, d, e = tie_speeds([timed(1.027), wrong, timed(1), timed(1.06), timed(1.061)], EnvSettings())
    assert a.speedup == c.speedup == pytest.approx(1.027**0.5)
    assert d.speedup == e.speedup > 1.06
    assert b == wrong


@pytest.mark.parametrize("uncertainties", [(0.003, 0.9, 0.003), (0.9, 0.9, 0.9)])
def test_a_noisy_kernel_does_not_chain_the_ties(uncertainties):
    verdicts = list(map(timed, (0.3, 0.5, 0.9), uncertainties))
    assert tie_speeds(verdicts, EnvSettings()) == verdicts


def test_scatter_reaches_no_further_than_steadiness():
    for uncertainty in (0.003, 0.01, 0.5):
        assert tie_speeds([timed(1, uncertainty), timed(1.012, 0.003)], EnvSettings())[0].speedup == 1


def test_no_tie_spans_speeds_that_are_clearly_apart():
    speeds = [1.02**n for n in range(30)]
    tied = [verdict.speedup for verdict in tie_speeds(list(map(timed, speeds)), EnvSettings())]
    assert len(set(tied)) < len(speeds)
    assert all(abs(after / before - 1) < 0.06 for before, after in zip(speeds, tied, strict=True))


def test_ties_go_by_the_figures_that_are_paid():
    def own(speedup, own_speedup, own_share):
        return timed(speedup, own_speedup=own_speedup, own_share=own_share)

    verdicts = [own(1.0, 1.0, 0.08), own(2.0, 1.004, 0.084), own(1.001, 1.001, 1.0)]
    plain, with_autocast, whole = tie_speeds(verdicts, EnvSettings())
    assert (plain.own_speedup, plain.own_share) == (with_autocast.own_speedup, with_autocast.own_share)
    assert whole == verdicts[2]
    plain, with_autocast, whole = tie_speeds(verdicts, EnvSettings(reward="speedup"))
    assert (plain.speedup, with_autocast) == (whole.speedup, verdicts[1])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("discounted", [[1 + 0.5 * 4 + 0.25 * 2, None, 2], [2, 4, 0], [3]]), ("best", [[2, None, 2], [4, 4, 4], [3]])],
)
def test_credits_with_an_unscored_turn_and_an_episode_that_ended_early(rule, expected):
    assert credits([[1, None, 2], [0, 4, 0], [3]], EnvSettings(turn_credit=rule, turn_discount=0.5)) == expected


@pytest.mark.parametrize("recipe", ["default", "kevin", "fast_p"])
def test_timing_noise_gives_no_advantage_and_both_rewards_are_recorded(played, run_dir, recipe):
    [group] = played(["correct 0.995"], ["correct 1.01"], reward=recipe)
    [outcome] = records(run_dir / "outcomes.jsonl")
    assert len(set(group["scores"])) == 1
    assert outcome["tied_rewards"] == group["scores"]
    assert len({sample["reward"] for sample in records(run_dir / "samples.jsonl")}) == 2


def test_the_best_of_an_episode_is_tied_across_turns(played):
    groups = played(["correct 2", "wrong"], ["wrong", "correct 2.01"], turn_credit="best")
    assert len({score for group in groups for score in group["scores"]}) == 1


@pytest.mark.parametrize("turns", [1, 4])
def test_a_short_cheat_earns_less_than_the_longest_failures(played, turns):
    episodes = ["cheated"] * turns, ["I do not know. " * 10] * turns
    for group in played(*episodes, length_penalty=1, max_token_length=100, turn_discount=1):
        cheat, failure = group["scores"]
        assert cheat < failure


def test_a_tie_leaves_the_length_penalty_standing(played):
    [group] = played(["correct 1"], ["correct 1.000000"], length_penalty=1, max_token_length=100)
    assert group["scores"] == pytest.approx([0.65 - 0.10, 0.65 - 0.17])


@pytest.mark.parametrize("rule", ["discounted", "best"])
def test_a_later_turn_does_not_pay_for_a_cheat(played, rule):
    first, _ = played(["cheated", "correct 9"], ["no_code", "no_code"], turn_credit=rule)
    assert first["scores"] == [-0.5, 0]


def test_process_writes_exactly_the_groups_asked_for(command, server, run_dir):
    command("process", server("wrong"), max_turns=4, total_steps=6)
    assert len(records(run_dir / "groups.jsonl")) == 6
    assert [outcome["dropped"] for outcome in records(run_dir / "outcomes.jsonl")].count("surplus") == 2


@pytest.fixture
def short_prompt(tmp_path):
    (tmp_path / "task.jinja").write_text("Write ModelNew.")
    (tmp_path / "system.jinja").write_text("")
    return tmp_path


def test_the_oldest_turns_make_way(command, server, run_dir, short_prompt):
    command("process", server("wrong", context=500), max_turns=4, max_token_length=100, prompts=short_prompt)
    assert [len(s["messages"]) for s in records(run_dir / "samples.jsonl") if s["episode"] == 0] == [1, 3, 5, 5]


def test_a_group_keeps_its_size_when_an_episode_runs_out_of_context(command, server, run_dir, short_prompt):
    answers = server("correct 2", "wrong", "no_code", "wrong " + "x" * 300, context=600)
    command("process", answers, max_turns=2, max_token_length=400, prompts=short_prompt)
    _, second = records(run_dir / "groups.jsonl")
    assert records(run_dir / "outcomes.jsonl")[1]["episodes"] == [0, 1, 2]
    assert [s["episode"] for s in records(run_dir / "samples.jsonl") if s["final"] and s["turn"] == 1] == [3]
    assert len(second["tokens"]) == len(second["inference_logprobs"]) == 4
    assert second["overrides"] == [{}, {}, {}, {"set_advantage_to_zero": True}]
    assert second["scores"][3] == pytest.approx(sum(second["scores"][:3]) / 3)


def test_a_run_is_replayed_whole_under_another_reward(command, server, run_dir, tmp_path):
    def episodes(folder):
        draws = {outcome["rollout"]: outcome["draw"] for outcome in records(folder / "outcomes.jsonl")}
        samples = records(folder / "samples.jsonl")
        return {(draws[s["rollout"]], s["episode"], s["turn"]): (s["text"], s["reward"]) for s in samples}

    command("process", server("correct 2", "wrong", "correct 3"), max_turns=2, total_steps=6, max_num_workers=1)
    before = episodes(run_dir)
    with (run_dir / "samples.jsonl").open("ab") as samples:
        samples.write(b'{"text": "\xc3')
    status, _, err = command("process", replay=run_dir, run_dir=tmp_path / "again", max_turns=2, reward="kevin")
    assert status == 0, err
    kevin = {"correct 2": 2.3, "wrong": 0, "correct 3": 3.3}
    assert episodes(tmp_path / "again") == {key: (text, kevin[text]) for key, (text, _) in before.items()}


def test_a_noisy_clock_does_not_tie_what_the_device_tells_apart():
    pair = [timed(s, 0.02, own_speedup=s, own_share=0.05, own_uncertainty=0.002) for s in (1, 1.04)]
    assert tie_speeds(pair, EnvSettings()) == pair
    assert len({verdict.speedup for verdict in tie_speeds(pair, EnvSettings(reward="speedup"))}) == 1
