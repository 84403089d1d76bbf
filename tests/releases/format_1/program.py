"""A user's program, written against release 0.1.0. Later releases must run it as it stands: do not edit it.

python program.py CACHE_DIR
"""

import asyncio
import json
import subprocess
import sys

from kernelbench_env.sandbox.confinement import (
    LAYERS,
    Policy,
    active_layers,
    command,
    confine,
    environment,
    private_folder,
    read_file,
    write_file,
)

from kernelbench_env import BlockingGrader, Grade, Grader, KernelBenchEnvError, next_conversation, open_grader
from kernelbench_env.config import ScoringSettings
from kernelbench_env.env import KernelBenchEnv, KernelBenchEnvConfig
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.integrations import trl, verl
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problems
from kernelbench_env.scorers import open_scorer
from kernelbench_env.settings import Config, EnvSettings, ServerSettings, load_config, split_flags
from kernelbench_env.verdict import (
    MAX_FEEDBACK_CHARS,
    Audit,
    Baseline,
    DeviceInfo,
    Hotspot,
    Language,
    Precision,
    Protocol,
    Status,
    Verdict,
)


def capped(verdict):
    return min(verdict.speedup or 0, 0.001)


def answers():
    with open("process/samples.jsonl") as lines:
        return {sample["verdict"]["status"]: sample["text"] for sample in map(json.loads, lines)}


def records():
    language: Language = "cpp"
    protocol: Protocol = "kernelbench"
    precision: Precision = "fp32"
    baseline: Baseline = "eager"
    config = load_config("quickstart", split_flags(["--env.language", language, "--openai.timeout", "5"])[0])
    assert isinstance(config, Config) and config.env.scoring().language == "cpp" and config.servers[0].timeout == 5
    assert Config(EnvSettings(protocol=protocol), [ServerSettings()]).without_secrets()["env"]["protocol"] == protocol
    verdict = Verdict(status="wrong", feedback="x" * 9999, precision=precision, baseline=baseline)
    assert len(verdict.feedback) == MAX_FEEDBACK_CHARS and Hotspot(name="relu", share=1).share == 1
    env = KernelBenchEnv(KernelBenchEnvConfig(group_size=2), KernelBenchEnv.config_init()[1])
    assert (env.name, env.config.group_size) == ("kernelbench", 2)
    assert issubclass(HostError, KernelBenchEnvError)
    try:
        load_problems("no/such/problem")
    except InputError as error:
        return str(error)


def confined():
    assert callable(confine) and set(active_layers()) <= set(LAYERS)
    with private_folder() as folder:
        policy = Policy(folder)
        write_file(folder, "in", b"42")
        subprocess.run(command(policy, ["cp", "in", "out"]), env=environment(policy), check=True)
        return read_file(folder, "out", max_bytes=10).decode()


async def scoring(settings, texts):
    [problem] = load_problems("starter/relu")
    assert isinstance(problem, Problem) and len(problem.digest) == 64
    async with open_scorer(ScoringSettings(**settings)) as scorer:
        assert isinstance(scorer.device, DeviceInfo) and scorer.device.language == "cpp"
        audit = await scorer.audit(problem)
        assert isinstance(audit, Audit) and audit.trainable
        assert (await scorer.score(problem, texts["wrong"])).status is Status.WRONG
        assert scorer.metrics()["verdicts"] == 1 and list(scorer.device_states()) == ["cpu"]
        grader = Grader(scorer, EnvSettings(problems="starter/relu", reward="program:capped", **settings))
        grade = await grader.grade(problem, texts["correct"], tokens=10)
        assert isinstance(grade, Grade) and grade.reward == 0.001
    async with open_grader("quickstart", prompts="prompts", **settings) as grader:
        messages = grader.messages("starter/relu")
        grades = await grader.grade_group("starter/relu", [texts["compile_error"], "No idea."], [5, 5])
        following = next_conversation(messages, texts["compile_error"], grades[0].verdict)
        assert "does not compile" in following[-1]["content"] and len(following) == len(messages) + 2
        return [grade.reward for grade in grades]


def trainers(settings, texts):
    with BlockingGrader(problems="starter/relu", **settings) as grader:
        [row] = trl.make_dataset(grader)
        assert verl.make_dataset(grader, held_out=True)[0]["extra_info"]["problem"] == row["problem"]
        assert callable(verl.compute_score) and grader.left_out == {}
        return trl.make_reward(grader)(completions=[texts["wrong"], "No idea."], problem=[row["problem"]] * 2)


if __name__ == "__main__":
    settings = {"devices": "cpu", "cache_dir": sys.argv[1]}
    results = [records(), confined(), asyncio.run(scoring(settings, answers())), trainers(settings, answers())]
    print(json.dumps(results))
