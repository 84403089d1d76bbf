import pytest

from kernelbench_env import BlockingGrader
from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.integrations.trl import make_dataset, make_reward
from kernelbench_env.problems import load_problems
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status, Verdict

pytestmark = pytest.mark.slow

A, B, C = (problem.id for problem in load_problems("starter")[:3])
CODE = "class ModelNew(Model):\n    def forward(self, x):\n        return x\n"
BLOCK = f"```python\n{CODE}```\n"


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


@pytest.fixture
def graded(fake_scorer):
    """The code that a real scorer would find in each completion."""
    found = []

    async def score(problem, completion):
        found.append(extract_code(completion))
        return Verdict(status=Status.WRONG)

    fake_scorer.score = score
    return found


@pytest.mark.parametrize(
    ("options", "text", "code"),
    [
        ({}, f"[THINK]{BLOCK}No, that", None),
        ({}, f"[THINK]Easy.[/THINK]{CODE}<|end|>", CODE),
        ({}, f"{BLOCK}And so on", CODE),
        ({"think": True}, f"{BLOCK}No, that", None),
        ({"think": True}, f"{BLOCK}<|end|>", None),
        ({"think": True}, f"Easy.[/THINK]{BLOCK}<|end|>", CODE),
    ],
)
def test_the_tokenizer_shows_where_reasoning_ends(graded, options, text, code):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[THINK]", "[/THINK]"]})
    tokenizer.chat_template += "{% if think %}[THINK]{% endif %}"
    ids, chat = tokenizer.encode(text), [{"role": "user", "content": "Go."}]
    plain = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)
    with BlockingGrader(problems="starter") as grader:
        make_reward(grader, tokenizer, **options)(
            prompts=[chat, plain],
            completions=[tokenizer.decode(ids, skip_special_tokens=True)] * 2,
            completion_ids=[ids] * 2,
            problem=[A] * 2,
        )
    assert graded == [code] * 2


@pytest.mark.parametrize(
    ("message", "tokens", "code"),
    [
        ({"content": f"{BLOCK}No, that"}, 100, None),
        ({"content": BLOCK}, 99, CODE),
        ({"content": f"Easy.</think>{BLOCK}And so on"}, 100, CODE),
        ({"content": f"{BLOCK}And so on", "reasoning_content": "Easy."}, 100, CODE),
    ],
)
def test_without_a_tokenizer_what_was_cut_off_counts_only_after_reasoning(graded, message, tokens, code):
    with BlockingGrader(problems="starter", max_token_length=100) as grader:
        make_reward(grader)([[{"role": "assistant", **message}]], [A], [[0] * tokens])
    assert graded == [code]


def test_several_processes_must_share_a_scorer(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="kernelbench-env scorer"):
        make_reward(BlockingGrader())


def test_a_grpo_step_learns_from_the_rewards(fake_scorer, tmp_path):
    trl = pytest.importorskip("trl")
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    verdicts = [
        Verdict(status=Status.CORRECT, speedup=1, own_speedup=1, own_share=1, kernel_ms=1, reference_ms=1),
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
            model,
            make_reward(grader, tokenizer),
            arguments,
            train_dataset=make_dataset(grader),
            processing_class=tokenizer,
        )
        trainer.train()

    log = trainer.state.log_history[0]
    assert log["rewards/kernel_reward/mean"] == pytest.approx(0.65 / 3)
    assert (log["kernel/correct"], log["kernel/unscored"]) == (0.25, 0.25)
    advantages = list(trainer._logs["advantages"])
    assert advantages[0] > 0 > advantages[2] and advantages[1] == pytest.approx(0, abs=1e-5)
    assert not torch.equal(before, model.lm_head.weight)
