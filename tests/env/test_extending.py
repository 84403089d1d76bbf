"""Subclasses of the environment, and the manual's examples."""

import copy
import re
import subprocess
import sys

import pytest

from kernelbench_env import cli
from kernelbench_env.env import KernelBenchEnv, KernelBenchEnvConfig
from kernelbench_env.settings import load_config, split_flags
from tests.support.commands import ROOT, flags, records

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs/extending.md").read_text()
ANSWERS = ("correct 2", "wrong", "correct 1.00000", "no idea")


@pytest.fixture
def manual(tmp_path, monkeypatch):
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", MANUAL, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_class(fake_scorer, server, settings, monkeypatch, capsys):
    def run(kind, name="process", *arguments, answers=ANSWERS, **changes):
        monkeypatch.setattr(sys, "argv", ["my_env.py", name, *settings(server(*answers), **changes), *arguments])
        with pytest.raises(SystemExit) as ended:
            kind.cli()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def editing(edit):
    class Edited(KernelBenchEnv):
        async def collect_trajectories(self, item):
            groups, backlog = await super().collect_trajectories(item)
            return edit(self, groups), backlog

    return Edited


def test_the_manuals_subclass_and_reward_run_with_the_real_scorer(manual, cache_dir, run_dir):
    command = re.search(r"python (my_env\.py .*)", MANUAL)[1].split()
    reward = re.search(r"--env.reward (\S+)", MANUAL)[1]
    small = flags(cache_dir=cache_dir, devices="cpu", problems="starter/relu", total_steps=1, run_dir=run_dir)
    done = subprocess.run([sys.executable, *command, *small, "--env.reward", reward], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [group], [outcome] = records(run_dir / "groups.jsonl"), records(run_dir / "outcomes.jsonl")
    samples = sorted(records(run_dir / "samples.jsonl"), key=lambda sample: sample["episode"])
    correct = [sample for sample in samples if sample["verdict"]["status"] == "correct"]
    shortest = min(correct, key=lambda sample: len(sample["text"]))
    assert 0.02 < shortest["verdict"]["speedup"] - shortest["reward"] < 0.03
    bonuses = [score - tied for score, tied in zip(group["scores"], outcome["tied_rewards"], strict=True)]
    assert bonuses == pytest.approx([0.2 * (sample is shortest) for sample in samples])
    assert outcome["scores"] == group["scores"]
    assert "bonus: 0.2" in (run_dir / "settings.yaml").read_text()
    assert cli.main(["inspect", str(run_dir)]) == 0


def test_the_manuals_subclass_feeds_a_trainer_and_documents_its_setting(manual, run_class, api, monkeypatch):
    monkeypatch.syspath_prepend(".")
    from my_env import MyEnv

    api.register(batch_size=4, num_steps=1)
    assert run_class(MyEnv, "serve", rollout_server_url=api.url, bonus=5)[0] == 0
    assert [score > 5 for score in api.next_batch()[0]["scores"]] == [True, False, False, False]
    assert re.search(r"own:\n  --env.bonus \(default: 0.05\)\n +Added", run_class(MyEnv, "serve", "--help")[1])
    assert "Did you mean --env.bonus?" in run_class(MyEnv, "serve", "--bonus", "1")[1]


def test_config_init_gives_the_defaults_and_an_own_constructor_is_used(run_class, run_dir, tmp_path):
    from atroposlib.envs.base import APIServerConfig

    class Settings(KernelBenchEnvConfig):
        note: str = ""

    class Own(KernelBenchEnv):
        env_config_cls = Settings

        def __init__(self, config, server_configs, slurm=True, testing=False):
            super().__init__(config, server_configs, slurm, testing)
            seen.append((config.note, config.seed, config.total_steps, config.max_turns, server_configs[0].timeout))

        @classmethod
        def config_init(cls):
            return Settings(note="mine", seed=1, total_steps=1, max_turns=3), [APIServerConfig(timeout=77)]

    seen = []
    (tmp_path / "config.yaml").write_text("env: {seed: 2, max_turns: 2}")
    assert run_class(Own, "process", "--config", str(tmp_path / "config.yaml"), max_turns=1)[0] == 0
    assert seen == [("mine", 2, 1, 1, 77)]


@pytest.mark.parametrize("name", ["process", "serve"])
def test_a_rebuilt_and_reordered_group_is_recorded_as_it_was_sent(run_class, api, run_dir, name):
    def reverse(env, groups):
        rebuilt = {key: copy.deepcopy(groups[0][key])[::-1] for key in ("tokens", "masks", "scores")}
        assert [sample.text for sample in env.samples(rebuilt)] == list(ANSWERS[::-1])
        return rebuilt | {"scores": [1, 2, 3, 4]}

    api.register(batch_size=4, num_steps=1)
    status, said = run_class(editing(reverse), name, rollout_server_url=api.url, max_num_workers=1)
    assert status == 0, said
    outcome = records(run_dir / "outcomes.jsonl")[0]
    assert (outcome["dropped"], outcome["episodes"], outcome["scores"]) == (None, [3, 2, 1, 0], [1, 2, 3, 4])
    sent = api.next_batch() if name == "serve" else records(run_dir / "groups.jsonl")
    assert sent[0]["scores"] == [1, 2, 3, 4]


def test_groups_are_dropped_added_and_cut_short(run_class, run_dir):
    def edit(env, groups):
        second = groups[1]
        cut = {key: [row[:-1] for row in second[key]] for key in ("tokens", "masks", "inference_logprobs")}
        return [second, second | cut]

    assert run_class(editing(edit), max_turns=2, answers=("correct 2", "wrong"))[0] == 0
    outcomes = [(o["turn"], o["extra"], o["dropped"]) for o in records(run_dir / "outcomes.jsonl")]
    assert outcomes == [(1, 0, "filtered"), (2, 0, None), (1, 1, None)]
    assert cli.main(["inspect", str(run_dir)]) == 0


def test_a_subclass_may_have_items_of_its_own(run_class, api, run_dir):
    class Own(KernelBenchEnv):
        async def get_next_item(self):
            self.problem = await super().get_next_item()
            return 0

        async def collect_trajectories(self, item):
            groups, backlog = await super().collect_trajectories(self.problem)
            return groups * 2, backlog

    api.register(batch_size=4)
    for name in ("serve", "process"):
        assert run_class(Own, name, rollout_server_url=api.url, total_steps=2, run_dir=run_dir / name)[0] == 0
        outcomes = records(run_dir / name / "outcomes.jsonl")
        assert {(outcome["problem"], outcome["extra"]) for outcome in outcomes} == {("starter/relu", n) for n in (0, 1)}


def test_a_subclass_shares_the_runs_settings_and_servers(run_class, run_dir):
    class Settings(KernelBenchEnvConfig):
        bonus: float = 0

    class Own(KernelBenchEnv):
        env_config_cls = Settings

        async def setup(self):
            assert self.config.tokenizer_name == "bytes"
            self.config.group_size = 2
            await super().setup()
            assert self.server.servers[0].config.base_url in sys.argv
            answer = await self.server.completion(prompt=[40], n=1, max_tokens=9, temperature=1)
            assert answer.choices[0].text == "Hello."

    assert run_class(Own, total_steps=1)[0] == 0
    assert len(records(run_dir / "samples.jsonl")) == 2
    status, said = run_class(Own, total_steps=2, bonus=1)
    assert status == 2
    assert "env.bonus was 0.0, and is now 1.0" in said


def test_equal_scores_are_judged_after_the_subclass_has_had_its_say(run_class, run_dir):
    def edit(env, groups):
        return [groups[0] | {"scores": [0, 0, 0, next(steps)]}]

    steps = iter([0, 1])
    options = {"answers": ["wrong"], "ensure_scores_are_not_same": True, "total_steps": 1, "max_num_workers": 1}
    assert run_class(editing(edit), **options)[0] == 0
    assert [outcome["dropped"] for outcome in records(run_dir / "outcomes.jsonl")] == ["no_signal", None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [1, 2]}, "with 2 scores, not 4"),
        ({"scores": [1, 2, 3, float("nan")]}, "not all finite"),
        ({"masks": [[1]] * 4}, "masks are not as long"),
        ({"tokens": None}, "not a dict with tokens"),
    ],
)
def test_a_malformed_group_stops_the_run(run_class, change, message):
    status, said = run_class(editing(lambda env, groups: [groups[0] | change]))
    assert status == 2
    assert message in said


def test_an_exception_in_a_subclass_stops_serving(run_class, api):
    api.register(batch_size=4)
    with pytest.raises(ZeroDivisionError):
        run_class(editing(lambda env, groups: 1 / 0), "serve", rollout_server_url=api.url)


def test_no_override_is_silently_ignored(run_class, run_dir):
    class Own(KernelBenchEnv):
        async def setup(self):
            await super().setup()
            self.item = (await super().get_next_item()).model_copy(update={"id": "mine"})

        async def get_next_item(self):
            return self.item

        async def collect_trajectory(self, item): ...

    class Forgetful(KernelBenchEnv):
        async def setup(self): ...

    assert "needs --env.total_steps" in run_class(Own)[1]
    assert "must call `await super().setup()`" in run_class(Forgetful, "evaluate")[1]
    status, said = run_class(Own, total_steps=1)
    assert status == 0
    assert "`process` does not call Own.collect_trajectory" in said
    assert {sample["problem"] for sample in records(run_dir / "samples.jsonl")} == {"mine"}


async def test_a_program_can_call_the_hooks_by_itself(fake_scorer, api, server, settings, run_dir):
    config = load_config(None, split_flags(settings(server(*ANSWERS), rollout_server_url=api.url))[0])
    env = KernelBenchEnv(config.env, config.servers)
    async with env._stack:
        await env.setup()
        for _ in range(2):
            [group], _ = await env.collect_trajectories(await env.get_next_item())
            assert [sample.text for sample in env.samples(group)] == list(ANSWERS)
    assert len(records(run_dir / "outcomes.jsonl")) == 2
