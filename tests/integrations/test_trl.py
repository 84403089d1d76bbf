import pytest

from kernelbench_env import BlockingGrader
from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.integrations.trl import make_dataset, make_reward
from kernelbench_env.problems import load_problems
from kernelbench_env.verdict import Status, Verdict

pytestmark = pytest.mark.slow

A, B, C = (problem.id for problem in load_problems("starter")[:3])


def test_rewards_keep_their_order_and_unscored_samples_get_their_siblings_mean(fake_scorer):
    fake_scorer.untrainable = {C}
    batch = [(A, "correct 1"), (B, "unscored"), (A, "unscored"), (C, "correct"), (A, "no_code")]
    chats = [[{"role": "assistant", "content": text}] for _, text in batch]
    with BlockingGrader(problems="starter", eval_fraction=0) as grader:
        for completions in (chats, [text for _, text in batch]):
            rewards = make_reward(grader)(completions=completions, problem=[problem for problem, _ in batch])
            assert rewards == pytest.approx([0.65, None, 0.325, None, 0])
        assert C not in make_dataset(grader)["problem"]
        with pytest.raises(InputError, match="`problem` column"):
            make_reward(grader)(completions=chats)


def test_several_processes_must_share_a_scorer(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="kernelbench-env scorer"):
        make_reward(BlockingGrader())


def test_a_grpo_step_learns_from_the_rewards(fake_scorer, tmp_path):
    trl = pytest.importorskip("trl")
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    verdicts = [
        Verdict(status=Status.CORRECT, speedup=1, kernel_ms=1, reference_ms=1),
        Verdict(status=Status.UNSCORED),
        Verdict(status=Status.NO_CODE),
        Verdict(status=Status.NO_CODE),
    ]

    async def score(problem, completion):  # a random model writes no kernels
        return verdicts.pop(0)

    fake_scorer.score = score
    (tmp_path / "task.jinja").write_text("Speed up {{ problem.name }}.")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    before = model.lm_head.weight.detach().clone()
    arguments = trl.GRPOConfig(
        output_dir=str(tmp_path / "out"),
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=6,
        learning_rate=0.01,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    with BlockingGrader(problems="starter", prompts=tmp_path) as grader:
        trainer = trl.GRPOTrainer(
            model, make_reward(grader), arguments, train_dataset=make_dataset(grader), processing_class=tokenizer
        )
        trainer.train()

    log = trainer.state.log_history[0]
    assert log["rewards/kernel_reward/mean"] == pytest.approx(0.65 / 3)
    assert (log["kernel/correct"], log["kernel/unscored"]) == (0.25, 0.25)
    advantages = list(trainer._logs["advantages"])
    assert advantages[0] > 0 > advantages[2] and advantages[1] == pytest.approx(0, abs=1e-5)
    assert not torch.equal(before, model.lm_head.weight)
