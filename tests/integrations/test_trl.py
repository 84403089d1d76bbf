import pytest

from kernelbench_env import BlockingGrader
from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.integrations.trl import make_dataset, make_reward, make_rollout
from kernelbench_env.problems import load_problems
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status, Verdict
from tests.support.tools import call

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


def test_code_in_a_tools_result_is_not_graded(graded):
    tokenizer = byte_tokenizer()
    said = [("assistant", "Look it up."), ("tool", BLOCK), ("assistant", "There it is.")]
    messages = [{"role": role, "content": content} for role, content in said]
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    with BlockingGrader(problems="starter") as grader:
        make_reward(grader, tokenizer)([messages], [A], [ids], prompts=[[{"role": "user", "content": "Go."}]])
    assert graded == [None]


def test_several_processes_must_share_a_scorer(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="kernelbench-env scorer"):
        make_reward(BlockingGrader())


@pytest.fixture
def grpo(fake_scorer, tmp_path, one_thread):
    """Makes a trainer of a tiny random model. That writes no kernels, so each answer gets the next of `results`."""
    trl = pytest.importorskip("trl")
    from transformers import LlamaConfig, LlamaForCausalLM

    (tmp_path / "task.jinja").write_text("Speed up {{ problem.name }}.")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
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

    def make(grader, results, **options):
        score, results = fake_scorer.score, iter(results)
        fake_scorer.score = lambda problem, completion: score(problem, next(results))
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
        reward, dataset = make_reward(grader, tokenizer), make_dataset(grader)
        return trl.GRPOTrainer(model, reward, arguments, train_dataset=dataset, processing_class=tokenizer, **options)

    return make


def test_a_grpo_step_plays_two_turns_and_trains_only_what_was_sampled(grpo, fake_scorer, tmp_path):
    results = ["wrong Off by one.", "wrong", "wrong", "wrong", "correct 2", "correct 2.01", "wrong", "unscored"]
    with BlockingGrader(
        problems="starter", prompts=tmp_path, max_turns=2, max_token_length=6, reward="kevin"
    ) as grader:
        trainer = grpo(grader, results, rollout_func=make_rollout(grader, make_dataset(grader)))
        sample, turns, loss, batches = trainer._generate_single_turn, [], trainer._compute_loss, []
        trainer._generate_single_turn = lambda asked, *rest: turns.append((asked, sample(asked, *rest))) or turns[-1][1]
        trainer._compute_loss = lambda model, inputs: batches.append(inputs) or loss(model, inputs)
        trainer.train()

    (_, (firsts, *_)), (asked, (seconds, *_)) = turns
    [batch] = batches
    rows = zip(
        batch["prompt_ids"],
        batch["completion_ids"],
        batch["completion_mask"].bool(),
        batch["tool_mask"].bool(),
        strict=True,
    )
    trained = [(prompt.tolist() + ids[real].tolist(), ids[real & own].tolist()) for prompt, ids, real, own in rows]
    sampled = [(prompt + second, first + second) for prompt, first, second in zip(asked, firsts, seconds, strict=True)]
    assert sorted(trained) == sorted(sampled)
    assert "<|end|>\n<|user|>\nYour solution's output is wrong.\nOff by one." in trainer.processing_class.decode(
        asked[0]
    )
    first, tied, wrong, unscored = trainer._logs["advantages"]
    assert first == tied > 0 > wrong and unscored == pytest.approx(0, abs=1e-5)
    assert trainer.state.log_history[0]["kernel/correct"] == 0.25 and fake_scorer.most_at_once == 4


def test_a_rollout_answers_tool_calls_and_masks_their_results(grpo, tmp_path):
    with BlockingGrader(problems="starter", prompts=tmp_path, tools=True, max_token_length=6) as grader:
        trainer, dataset = grpo(grader, ["wrong"]), make_dataset(grader)
        ids = [trainer.processing_class.encode(f"{text}<|end|>") for text in (call("none", ""), "Here.")]
        replies = iter(ids)
        trainer._generate_single_turn = lambda *_: ([next(replies)], None, None)
        played = make_rollout(grader, dataset)([dataset[0]["prompt"]], trainer)
        [tokens], [mask] = played["completion_ids"], played["env_mask"]
        assert [token for token, own in zip(tokens, mask, strict=True) if own] == ids[0] + ids[1]
        assert "no tool named none" in trainer.processing_class.decode(tokens)
        with pytest.raises(InputError, match="rollout_func"):
            make_reward(grader)(["correct"], [A])


def test_a_rollouts_mistakes_are_named(grpo, tmp_path):
    with BlockingGrader(problems="starter", prompts=tmp_path) as grader:
        dataset, trainer = make_dataset(grader), grpo(grader, [])
        with pytest.raises(InputError, match="each of the trainer's datasets"):
            make_rollout(grader)([dataset[0]["prompt"]], trainer)
        with pytest.raises(InputError, match="max_completion_length"):
            make_rollout(grader, dataset)([dataset[0]["prompt"]], trainer)
        with pytest.raises(InputError, match="the same prompt"):
            make_rollout(grader, dataset, [dataset[0] | {"problem": "other"}])


def test_a_grpo_step_learns_from_the_rewards(grpo, tmp_path):
    import torch

    with BlockingGrader(problems="starter", prompts=tmp_path) as grader:
        trainer = grpo(grader, ["correct", "unscored", "no_code", "no_code"])
        before = trainer.model.lm_head.weight.detach().clone()
        trainer.train()

    log = trainer.state.log_history[0]
    assert log["rewards/kernel_reward/mean"] == pytest.approx(0.65 / 3)
    assert (log["kernel/correct"], log["kernel/unscored"]) == (0.25, 0.25)
    advantages = list(trainer._logs["advantages"])
    assert advantages[0] > 0 > advantages[2] and advantages[1] == pytest.approx(0, abs=1e-5)
    assert not torch.equal(before, trainer.model.lm_head.weight)
