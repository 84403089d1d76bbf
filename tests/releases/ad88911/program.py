"""A user's program, written from the manual of commit ad88911. Later releases must run it as it stands: do not edit it.

python program.py CACHE_DIR
"""

import asyncio
import json
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from pydantic import Field

from kernelbench_env import BlockingGrader, KernelBenchEnvError, KernelLanguage, next_conversation, open_grader
from kernelbench_env.confinement import Policy, command, environment, private_folder, read_file, write_file
from kernelbench_env.env import KernelBenchEnv, KernelBenchEnvConfig
from kernelbench_env.integrations import trl, verl
from kernelbench_env.problems import load_problems

RELU = "starter/relu"


def short(verdict, context):
    return -len(context.code.splitlines()) * context.turn if verdict.status == "correct" else 0


class MyConfig(KernelBenchEnvConfig):
    bonus: float = Field(0.05, description="Added for a group's shortest correct answer.")


class MyEnv(KernelBenchEnv):
    env_config_cls = MyConfig

    async def collect_trajectories(self, item):
        groups, backlog = await super().collect_trajectories(item)
        for group in groups or []:
            samples = self.samples(group)
            correct = [row for row, sample in enumerate(samples) if sample.verdict.status == "correct"]
            if correct:
                group["scores"][min(correct, key=lambda row: len(samples[row].text))] += self.config.bonus
        return groups, backlog


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run(*words):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def ask(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.read().decode()


def own_client(url, texts):
    assert {"version", "rules", "device", "states", "metrics"} <= set(json.loads(ask(f"{url}/health")))
    [problem] = load_problems(RELU)
    body = {"problem": {"id": problem.id, "name": problem.name, "source": problem.source}}
    assert json.loads(ask(f"{url}/audit", body))["audit"]["trainable"]
    assert json.loads(ask(f"{url}/score", body | {"completion": texts["wrong"]}))["verdict"]["status"] == "wrong"
    task = {"task_id": "a", "reference_code": problem.source, "kernel_code": "No idea."}
    assert json.loads(ask(f"{url}/evaluate", task))["compiled"] is False
    assert json.loads(ask(f"{url}/status/a"))["status"] == "completed"
    assert "# TYPE" in ask(f"{url}/metrics")


def blocking(url, texts):
    with BlockingGrader(problems=RELU, scorer=url, max_token_length=8192) as grader:
        [problem] = grader.problems()
        assert grader.left_out == {}
        grade = grader.grade(problem, texts["correct"], tokens=10, turn=1)
        verdict = grade.verdict
        assert verdict.status == "correct" and grade.reward > 0.1 and verdict.launched
        assert min(verdict.speedup, verdict.own_speedup, verdict.own_share, verdict.limit_ms, verdict.kernel_ms) > 0
        messages = grader.messages(RELU)
        assert "Correct" in next_conversation(messages, texts["correct"], verdict, prompts=None)[-1]["content"]
        [row] = trl.make_dataset(grader)
        assert trl.make_reward(grader)(completions=["No idea."], problem=[row["problem"]]) == [0]
        verl.make_dataset(grader).to_parquet("train.parquet")
        [group] = grader.grade_groups([(RELU, [texts["wrong"], texts["compile_error"], "No idea."], None)])
        return [round(grade.reward, 6) for grade in group]


async def own_reward(url, texts):
    async with open_grader("quickstart", scorer=url, reward="program.py:short") as grader:
        good, bad = await grader.grade_group(RELU, [texts["correct"], texts["wrong"]], tokens=[5, 5])
        assert good.reward < bad.reward == 0


def commands(url):
    replay = ["--env.replay", "process", "--env.problems", RELU, "--env.group_size", "4", "--env.scorer", url]
    run(sys.executable, __file__, "process", *replay, "--env.run_dir", "mine", "--env.bonus", "10")
    assert json.loads(run("kernelbench-env", "inspect", "mine"))["ok"]
    run("kernelbench-env", "report", "mine", "--compare", "process")
    run("kernelbench-env", "export", "mine", "--format", "sft", "--min-own-speedup", "0.0001", "--no-reasoning")
    assert Path("mine/comparison.html").is_file()
    assert {"prompt", "completion", "problem", "speedup", "own_speedup"} <= set(lines("mine/export/sft.jsonl")[0])
    return sum(score > 10 for score in lines("mine/groups.jsonl")[0]["scores"])


def confined():
    with private_folder() as folder:
        policy = Policy(folder)
        write_file(folder, "in", b"42")
        subprocess.run(command(policy, ["cp", "in", "out"]), env=environment(policy), start_new_session=True)
        return read_file(folder, "out", max_bytes=10).decode()


def main(cache_dir):
    assert hasattr(KernelLanguage, "watch")
    try:
        BlockingGrader(no_such_setting=1)
    except KernelBenchEnvError as error:
        refusal = str(error)
    texts = {sample["verdict"]["status"]: sample["text"] for sample in lines("process/samples.jsonl")}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    settings = ["--env.devices", "cpu", "--env.cache_dir", cache_dir]
    with subprocess.Popen(["kernelbench-env", "scorer", "--kernelgym", "--port", str(port), *settings]) as service:
        try:
            while service.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            own_client(url, texts)
            asyncio.run(own_reward(url, texts))
            print(json.dumps([refusal, blocking(url, texts), commands(url), confined()]))
        finally:
            service.terminate()


if __name__ == "__main__":
    if sys.argv[1] == "process":
        MyEnv.cli()
    else:
        main(sys.argv[1])
