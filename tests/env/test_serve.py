"""`serve` against the real Atropos API."""

import asyncio

import pytest

from kernelbench_env.env import KernelBenchEnv
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.settings import load_config, split_flags
from kernelbench_env.verdict import Status, Verdict
from tests.support.commands import records
from tests.support.serving import serving, until

pytestmark = pytest.mark.slow


@pytest.fixture
def make_env(api, settings, fake_scorer):
    def make(server, **changes):
        config = load_config(None, split_flags(settings(server, rollout_server_url=api.url, **changes))[0])
        return KernelBenchEnv(config.env, config.servers)

    return make


async def test_batches_fit_the_trainer_and_evaluation_runs(api, make_env, server, fake_scorer, run_dir, caplog):
    api.register(batch_size=8, max_token_len=8000)
    env = make_env(server("correct 2", "wrong", "unscored", "x" * 9000), steps_per_eval=1, include_messages=True)
    async with serving(env) as alive:
        batch = await asyncio.to_thread(api.next_batch, alive)
        await until((run_dir / "evaluations.jsonl").exists, alive)
    assert not fake_scorer.open
    assert "Raise the trainer's sequence limit" in caplog.text
    assert env.config.worker_timeout > env.config.build_timeout + env.config.run_timeout
    assert len(batch) == 2
    for group in batch:
        assert max(map(len, group["tokens"])) == 7999
        assert group["overrides"] == [{}, {}, {"set_advantage_to_zero": True}, {}]
        assert group["messages"][0][-1] == {"role": "assistant", "content": "correct 2"}
    assert sum(not outcome["dropped"] for outcome in records(run_dir / "outcomes.jsonl")) >= 2


async def test_a_group_past_worker_timeout_is_counted(api, make_env, server, run_dir):
    api.register(batch_size=4)
    async with serving(make_env(server("hang"), worker_timeout=1.5)) as alive:
        await until((run_dir / "outcomes.jsonl").exists, alive)
    assert records(run_dir / "outcomes.jsonl")[0]["dropped"] == "timed_out"


async def test_a_group_that_is_cancelled_while_being_sent_is_drawn_again(api, make_env, server, run_dir):
    api.register(batch_size=4)
    env = make_env(server("correct 2", "wrong"), problems="starter", eval_fraction=0, max_num_workers=1)
    send = env._api.send

    async def cancelled_once(groups):
        env._api.send = send
        env.workers.pop().cancel()  # as Atropos does when the queue is full
        await asyncio.sleep(60)

    env._api.send = cancelled_once
    async with serving(env) as alive:
        await asyncio.to_thread(api.next_batch, alive)
    first, second, *_ = records(run_dir / "outcomes.jsonl")
    assert (first["dropped"], second["problem"]) == ("cancelled", first["problem"])


async def test_losing_the_last_device_stops_serving(api, make_env, server, fake_scorer):
    api.register(batch_size=4)
    with pytest.raises(HostError, match="No device is left"):
        await make_env(server("no_device", "hang")).env_manager()
    assert (fake_scorer.open, fake_scorer.scoring) == (False, 0)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [({"batch_size": 6}, "must divide"), ({"batch_size": 4, "max_token_len": 100}, "fills the trainer's sequence")],
)
async def test_a_trainer_that_could_never_get_a_batch_is_refused(api, make_env, server, trainer, message):
    api.register(**trainer)
    with pytest.raises(InputError, match=message):
        await make_env(server("wrong")).env_manager()


async def test_a_missing_api_is_explained(api, make_env, server):
    api.__exit__()
    with pytest.raises(HostError, match="run-api"):
        await make_env(server("wrong")).env_manager()


async def test_serving_rides_out_restarts_and_resumes_its_curriculum(api, make_env, server, run_dir, caplog):
    def drawn():
        outcomes = records(run_dir / "outcomes.jsonl")
        return [outcome["problem"] for outcome in outcomes if outcome["dropped"] != "cancelled"]

    api.register(batch_size=4)
    inference = server("correct 2", "wrong")
    slow = {"problems": "starter", "eval_fraction": 0, "max_num_workers": 1, "max_batches_offpolicy": 2}
    async with serving(make_env(inference, **slow)) as alive:
        await asyncio.to_thread(api.next_batch, alive)
        api.__exit__()
        inference.__exit__()
        await until(lambda: "Waiting for the Atropos API" in caplog.text, alive)
        api.__enter__()
        await asyncio.to_thread(api.register, batch_size=8)
        inference.__enter__()
        assert len(await asyncio.to_thread(api.next_batch, alive)) == 2

    before = len(drawn())
    async with serving(make_env(inference, **slow)) as alive:
        while len(drawn()) <= before:
            await asyncio.to_thread(api.next_batch, alive)
    assert len(set(drawn())) == len(drawn())


async def test_an_evaluation_leaves_rollouts_in_flight_alone(api, make_env, server, fake_scorer, run_dir):
    api.register(batch_size=4)
    answers = server(*["hang"] * 4, *["correct 2", "wrong"] * 1000)
    async with serving(
        make_env(answers, steps_per_eval=1, eval_handling="STOP_TRAIN", max_num_workers=2, max_batches_offpolicy=1000)
    ) as alive:
        await until(lambda: api.call("/status")["queue_size"], alive)
        api.next_batch()
        await until((run_dir / "evaluations.jsonl").exists, alive)
        assert fake_scorer.scoring >= 4


@pytest.mark.usefixtures("one_thread")
async def test_a_real_model_feeds_a_step_of_the_example_trainer(api, make_env, fake_scorer, monkeypatch, tmp_path):
    import torch
    from example_trainer.config import TrainingConfig
    from example_trainer.data import pad_data_to_good_offset
    from example_trainer.training import run_training_step
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.real_model import SMALL_MODEL, model_server

    async def score_by_length(problem, completion):
        """A model this small writes no kernel, and a group of equal rewards would give no gradient."""
        speedup = 1 + len(completion)
        return Verdict(status=Status.CORRECT, speedup=speedup, own_speedup=speedup, kernel_ms=1, reference_ms=1)

    monkeypatch.setattr(fake_scorer, "score", score_by_length)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    api.register(batch_size=2, max_token_len=4096)
    # The trainer's backward pass over the bundled prompt takes minutes on a CPU.
    (tmp_path / "task.jinja").write_text("Write a fast kernel for {{ problem.name }}.")
    small = {"group_size": 2, "max_token_length": 16, "max_batches_offpolicy": 1, "prompts": tmp_path}
    with model_server(model, AutoTokenizer.from_pretrained(SMALL_MODEL)) as server:
        env = make_env(server, tokenizer_name="null", **small)
        async with serving(env) as alive:
            await until(lambda: api.call("/status")["queue_size"], alive)

    *tensors, logprobs = pad_data_to_good_offset({"batch": api.next_batch()}, batch_size=1)
    config = TrainingConfig(model_name=SMALL_MODEL, device="cpu", gradient_accumulation_steps=2)
    metrics = run_training_step(model, torch.optim.SGD(model.parameters()), *tensors, config, 0, logprobs)
    print(f"importance ratio {metrics['mean_ratio']:.7f}")
    assert metrics["mean_ratio"] == pytest.approx(1, abs=1e-3)
    assert metrics["grad_norm"] > 0


async def test_a_run_that_recorded_nothing_takes_new_settings(api, make_env, server, run_dir):
    api.register(batch_size=6, num_steps=1)
    inference = server("correct 2", "wrong")
    with pytest.raises(InputError, match="must divide"):
        await make_env(inference).env_manager()
    env = make_env(inference, group_size=2)
    await env.env_manager()
    assert "group_size: 2" in (run_dir / "settings.yaml").read_text()
    assert env.config.total_steps == -1  # so the same settings suit another trainer
    with pytest.raises(InputError, match="group_size was 2"):
        await make_env(inference, group_size=3).env_manager()
