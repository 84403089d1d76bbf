"""The manual's recipe through verl's own config, dataset, worker and queue. Skipped unless verl is installed.

Only the sampler is ours: it repeats a wrong answer, and then a good one.
"""

import asyncio
import importlib.util
import time
from pathlib import Path

import pytest

from kernelbench_env import BlockingGrader
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.integrations.verl import make_dataset
from tests.scorers import ray_cluster
from tests.scorers.test_service_rules import serving
from tests.support.manual import blocks, commands

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl and TransferQueue")

ROOT = Path(__file__).parents[2]


@pytest.fixture
def ray(monkeypatch):
    for name, value in ray_cluster.LOOPBACK_ONLY.items():
        monkeypatch.setenv(name, value)
    import ray

    with ray_cluster.two_nodes() as cluster:
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        yield ray
        ray.shutdown()


def composed(flags):
    import hydra

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", flags)


def manuals_flags():
    """For the agent loop, and those that replace its last two for a reward function."""
    [command], [replacement] = commands("other-trainers", "python -m verl."), commands("other-trainers", "reward.")
    return command[3:], command[3:-2] + replacement


@pytest.mark.parametrize("flags", manuals_flags(), ids=["loop", "function"])
def test_verl_accepts_the_manuals_command(flags):
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import validate_config

    config = composed(flags)
    validate_config(config, need_reference_policy(config), need_critic(config))
    data, model = config.data, config.actor_rollout_ref
    assert model.rollout.n > 1  # or GRPO has no groups
    assert model.actor.ppo_max_token_len_per_gpu >= data.max_prompt_length + data.max_response_length


def recipe(url, folder):
    """verl's config, with the manual's flags and the manual's file of agent loops."""
    [loops] = blocks("other-trainers", "_target_")
    (folder / "agents.yaml").write_text(loops.replace("http://127.0.0.1:8400", url).replace("turns: 4", "turns: 2"))
    changes = [
        *(flag.replace("agents.yaml", str(folder / "agents.yaml")) for flag in manuals_flags()[0]),
        f"actor_rollout_ref.model.path={folder}",
        "actor_rollout_ref.rollout.n=2",
        "actor_rollout_ref.rollout.calculate_log_probs=true",
        "data.max_prompt_length=20000",  # a token is a byte here
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    return composed(changes)


def play(ray, url, folder, tokenizer):
    import transfer_queue
    from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
    from verl.utils import tensordict_utils
    from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
    from verl.workers.rollout.llm_server import GlobalRequestLoadBalancer, LLMServerClient
    from verl.workers.rollout.replica import TokenOutput

    examples = ROOT / "kernelbench_env/examples/cpp/relu"
    answers = [tokenizer.encode((examples / f"{name}.md").read_text() + "<|end|>") for name in ("wrong", "good")]

    @ray.remote(num_cpus=0)
    class Sampler:
        def generate(self, prompt_ids, **_):
            tokens = answers[tokenizer.decode(prompt_ids).count("<|assistant|>") - 1]
            return TokenOutput(token_ids=tokens, log_probs=[-0.5] * len(tokens), stop_reason="completed")

    config = recipe(url, folder)
    with BlockingGrader(problems="starter/relu", eval_fraction=0, scorer=url) as grader:
        make_dataset(grader).to_parquet(folder / "train.parquet")
    batch = collate_fn([RLHFDataset(str(folder / "train.parquet"), tokenizer, config.data)[0]])
    batch = tensordict_utils.get_tensordict(batch | {"uid": ["group"]}, {"global_steps": 1})

    transfer_queue.init(config.transfer_queue)
    client = LLMServerClient(config, ray.remote(GlobalRequestLoadBalancer).remote({"only": Sampler.remote()}))
    worker = AgentLoopWorkerTQ.remote(config, client)
    ray.get(worker.generate_sequences.remote(batch))
    while (status := transfer_queue.kv_list("train").get("train", {}).get("group", {}).get("status")) != "finished":
        assert status != "failure"
        time.sleep(0.2)
    keys = [f"group_{episode}_{turn}" for episode in range(2) for turn in range(2)]
    return answers, transfer_queue.kv_batch_get(keys=keys, partition_id="train")


async def test_verl_plays_two_turns(ray, scorer, tmp_path):
    from transformers import LlamaConfig

    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path)
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    async with serving(scorer) as http:
        answers, rows = await asyncio.to_thread(play, ray, str(http.base_url), tmp_path, tokenizer)

    assert [row.tolist() for row in rows["responses"]] == answers * 2
    assert [row.sum() for row in rows["rollout_log_probs"]] == [-0.5 * len(answer) for answer in answers * 2]
    assert "differs" in tokenizer.decode(rows["prompts"][1]).rpartition("<|user|>")[2]
    [reward] = {row.sum().item() for row in rows["rm_scores"]}
    assert reward > 0.1
