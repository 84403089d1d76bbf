"""What the server samples is what the trainer takes it for."""

import asyncio
import itertools
import logging

import pytest

from kernelbench_env.env import KernelBenchEnv
from kernelbench_env.inference.checks import WeightWatch
from kernelbench_env.inference.policy import Sampling
from kernelbench_env.inference.servers import InferenceServer
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.settings import EnvSettings, ServerSettings, load_config, split_flags
from tests.support.commands import records
from tests.support.inference import Generated
from tests.support.serving import serving, until

TOKENIZER = ChatTokenizer("bytes")
SAMPLING = Sampling(100, 1.0)


async def following(server, under_way=False, **settings):
    client = InferenceServer(ServerSettings(base_url=server.url, **settings), EnvSettings())
    await client.identify()
    await client.choose_api(TOKENIZER, SAMPLING)
    await client.follow(under_way)
    return client


async def answering(client, model=None):
    prompt = TOKENIZER.prompt("p", [{"role": "user", "content": "Hi"}])
    [completion] = await client.sample(prompt, 1, Sampling(100, 1.0, model=model))
    return completion.model


async def test_the_adapter_that_was_loaded_last_answers(server):
    vllm = server(context=4096)
    vllm.adapters["someone-elses"] = "/a"
    client = await following(vllm)
    assert await answering(client) == "test-model"
    vllm.adapters |= {"step_9": "/9", "step_10": "/10"}
    assert (await answering(client), vllm.answering) == ("step_10", "step_10")
    assert await answering(client, "step_9") == "step_9"
    vllm.adapters["step_9"] = "/again"
    assert await answering(client) == "step_9"
    del vllm.adapters["step_9"]
    assert await answering(client, "step_9") == "step_10"
    vllm.adapters.clear()
    assert await answering(client) == "test-model"


async def test_a_restart_in_mid_training_takes_up_the_newest_adapter(server):
    vllm = server(context=4096)
    vllm.adapters |= {"step_1": "/1", "step_2": "/2"}
    assert await answering(await following(vllm, under_way=True)) == "step_2"
    assert await answering(await following(vllm, under_way=True, follow_adapters=False)) == "test-model"
    named = await following(vllm, model_name="step_1")
    assert (await answering(named), named.models.base.context_tokens) == ("step_1", 4096)


async def test_an_adapter_that_is_unloaded_under_a_request_costs_no_group(server):
    vllm = server()
    client, respond = await following(vllm), vllm.respond
    vllm.adapters["step_1"] = "/1"

    def unloading(path, body, key):
        if body:
            vllm.adapters.clear()
        return respond(path, body, key)

    vllm.respond = unloading
    assert await answering(client) == "test-model"


@pytest.mark.parametrize(
    ("logprobs", "warnings"),
    [([-1.5], 2), ([-1.5, -1.52, -1.47], 2), ([-1.5 - n / 1e5 for n in range(25)], 0), ([0.0], 0)],
    ids=["frozen", "frozen with batching noise", "changing under one name", "cannot tell"],
)
async def test_weights_that_never_change_are_reported(server, caplog, logprobs, warnings):
    vllm = server()
    watch, values = WeightWatch(await following(vllm), EnvSettings()), itertools.cycle(logprobs)
    vllm.generate = lambda *request: [Generated([40], [next(values)], "length")]
    for step in range(1, 26):
        await watch.check(step)
    assert [record.levelno for record in caplog.records if "NOT CHANGING" in record.message] == [
        logging.ERROR
    ] * warnings


async def test_serve_records_who_answered_and_complains_of_frozen_weights(
    api, server, settings, fake_scorer, run_dir, caplog
):
    vllm = server("correct 2", "wrong")
    changes = {"rollout_server_url": api.url, "max_batches_offpolicy": 1, "steps_per_eval": 4}
    config = load_config(None, split_flags(settings(vllm, **changes))[0])
    api.register(batch_size=4)
    async with serving(KernelBenchEnv(config.env, config.servers)) as alive:
        await asyncio.to_thread(api.next_batch, alive)
        vllm.adapters["step_1"] = "/1"
        while "NOT CHANGING" not in caplog.text:
            await asyncio.to_thread(api.next_batch, alive)
        await until((run_dir / "evaluations.jsonl").exists, alive)
    models = [sample["model"] for sample in records(run_dir / "samples.jsonl")]
    assert (models[0], models[-1]) == ("test-model", "step_1")
    assert records(run_dir / "evaluations.jsonl")[0]["model"] == "step_1"


@pytest.mark.parametrize(
    ("changes", "processed", "cure"),
    [
        ({}, False, None),
        ({"temperature": 0.7}, False, "--logprobs-mode processed_logprobs"),
        ({"temperature": 0.7}, True, None),
        ({"top_p": 0.9, "top_k": 20}, True, "Pass --env.top_p 1 --env.top_k 0."),
        ({"top_k": -1}, False, None),
    ],
)
def test_logprobs_that_are_not_the_trainers_draw_a_warning(command, server, changes, processed, cure):
    vllm = server("wrong")
    vllm.processed_logprobs = processed
    status, _, err = command("process", vllm, **changes)
    assert status == 0
    assert cure in err if cure else "the trainer" not in err
    assert vllm.requests[-1]["top_k"] == changes.get("top_k", -1)


def test_serve_gives_the_same_warning(command, server, api, tmp_path):
    api.register(batch_size=6)
    vllm, options = server("wrong"), {"temperature": 0.7, "top_k": 5, "rollout_server_url": api.url}
    said = [command(name, vllm, run_dir=tmp_path / name, **options)[2] for name in ("process", "serve")]
    from_process, from_serve = ([line[9:] for line in err.splitlines() if "logprobs" in line] for err in said)
    assert (len(from_process), from_process) == (2, from_serve)
