"""`train`, with the real Atropos API and the real example trainer."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from kernelbench_env import cli
from kernelbench_env.cli import train
from kernelbench_env.engine.devices import Gpu
from kernelbench_env.errors import HostError
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.settings import load_config, split_flags
from tests.support.commands import ROOT, flags, records
from tests.support.processes import descendants
from tests.support.real_model import SMALL_MODEL

STEPS = 6
# A model this small writes no kernel, so the reward needs something else to tell its samples apart.
REWARD = """
def spaces(verdict, context):
    return context.completion.count(" ") + len(set(context.completion)) / 100
"""


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def stand_in(tmp_path):
    return script(
        tmp_path / "python", f'shift 2; exec {shlex.quote(sys.executable)} -m tests.support.vllm_stand_in "$@"'
    )


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes, **ends)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def arguments(tmp_path, run_dir, cache_dir):
    def make(model, python, **changes):
        (tmp_path / "reward.py").write_text(REWARD)
        (tmp_path / "task.jinja").write_text("Write a fast kernel for {{ problem.name }}.")
        (tmp_path / "system.jinja").write_text("")
        env = {
            "problems": "starter/relu",
            "devices": "cpu",
            "cache_dir": cache_dir,
            "run_dir": run_dir,
            "prompts": tmp_path,
            "reward": f"{tmp_path}/reward.py:spaces",
            "data_path_to_save_groups": tmp_path / "groups.jsonl",
            "total_steps": STEPS,
            "group_size": 4,
            "batch_size": 4,
            "max_token_length": 16,
            "max_batches_offpolicy": 1,
            "steps_per_eval": 4,
        }
        started = flags("train", vllm_python=python, sequence_length=512, learning_rate=0.002)
        return ["train", *flags(**env | changes), *started, *flags("openai", model_name=model)]

    return make


def launch(module, arguments, **variables):
    on_the_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=on_the_cpu, stderr=subprocess.PIPE, text=True)


def assert_the_sampler_followed(model_name, run_dir):
    """The logprobs that the server gave for one fixed prompt are the trained adapters', not the base's."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    def error(model, group):
        errors = []
        for tokens, mask, given in zip(group["tokens"], group["masks"], group["inference_logprobs"], strict=True):
            with torch.no_grad():
                logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
            errors += [abs(logprobs[n - 1, tokens[n]] - given[n]) for n in range(mask.count(-100), len(tokens))]
        return float(max(errors))

    def load(adapter=None):
        base = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        return PeftModel.from_pretrained(base, run_dir / f"checkpoints/adapter_{adapter}") if adapter else base

    assert (run_dir / f"checkpoints/adapter_step_{STEPS}").is_dir()
    assert (run_dir / "checkpoints/final_adapter").is_dir()
    evaluated = [(each["step"], each["model"], each["samples"]) for each in records(run_dir / "evaluations.jsonl")]
    print(f"evaluated: {evaluated}")
    assert evaluated[-1] == (STEPS, "final", 4)
    assert evaluated[:-1] in ([], [(4, "step_4", 4)], [(5, "step_5", 4)])  # a tiny model's steps can outrun the polling
    answered = {sample["rollout"]: sample["model"] for sample in records(run_dir / "samples.jsonl")}
    groups = {answered[group["rollout"]]: group for group in records(run_dir.with_name("groups.jsonl"))}
    groups.pop("final", None)
    assert len({tuple(group["tokens"][0][: group["masks"][0].count(-100)]) for group in groups.values()}) == 1
    base = load()
    assert error(base, groups.pop(str(model_name))) < 0.002
    assert len(groups) >= 2
    for adapter, group in groups.items():
        own, frozen = error(load(adapter), group), error(base, group)
        print(
            f"{adapter}: the sampler's logprobs are within {own:.5f} of the adapter's, and {frozen:.3f} of the base's"
        )
        assert own < 0.002 < 0.02 < frozen


@pytest.mark.usefixtures("one_thread")
def test_the_sampler_follows_the_trainer(arguments, tiny_model, stand_in, run_dir):
    with launch("tests.support.fake_scorer", arguments(tiny_model, stand_in)) as process:
        said = process.stderr.read()
    assert process.returncode == 0, said
    assert_the_sampler_followed(tiny_model, run_dir)
    assert "Sampling step_" in (run_dir / "logs/serve.log").read_text()
    assert f"Step {STEPS}/{STEPS}" in (run_dir / "logs/trainer.log").read_text()
    assert "Uvicorn running" in (run_dir / "logs/api.log").read_text()
    assert cli.main(["inspect", str(run_dir), "--checkpoint", str(run_dir / "checkpoints/final_adapter")]) == 0


@pytest.mark.skipif(not os.getenv("VLLM_PYTHON"), reason="set VLLM_PYTHON to a Python that has vLLM's CPU build")
@pytest.mark.timeout(3600)
def test_smollm2_trains_through_a_real_vllm(arguments, run_dir):
    small_host = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    exact = flags("train", vllm_args="--dtype float32 --enforce-eager")
    command = [*arguments(SMALL_MODEL, os.environ["VLLM_PYTHON"]), *exact]
    with launch("kernelbench_env", command, **small_host, **loopback) as process:
        said = process.stderr.read()
    print(said)
    assert process.returncode == 0
    assert "Confinement: " in said
    assert_the_sampler_followed(SMALL_MODEL, run_dir)


@pytest.fixture
def light_vllm(tmp_path):
    """Has no model, and so starts quickly."""
    light = """
import signal, sys
from kernelbench_env.inference.tokenizer import byte_tokenizer
from tests.support.inference import fake_vllm
answers = lambda prompt: ("a", "a b")
with fake_vllm(byte_tokenizer(), answers, port=int(sys.argv[sys.argv.index("--port") + 1])):
    signal.pause()  # tests.support.vllm_stand_in"""
    return script(tmp_path / "python", f'exec {shlex.join([sys.executable, "-c", light])} "$@"')


def write_trainer(folder, code):
    """Takes the example trainer's place when `folder` is on PYTHONPATH."""
    (folder / "example_trainer").mkdir()
    (folder / "example_trainer/__init__.py").touch()
    (folder / "example_trainer/grpo.py").write_text(code)


HOARDING_TRAINER = """
import os, pathlib, sys, time, httpx
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
api = httpx.Client(base_url=given["--atropos-url"])
names = dict.fromkeys(["wandb_group", "wandb_project", "checkpoint_dir"], "")
sizes = {"batch_size": 4, "max_token_len": 512, "starting_step": 0, "num_steps": 6, "save_checkpoint_interval": 6}
api.post("/register", json=names | sizes)
while api.get("/status").json()["current_step"] < 7:
    api.get("/batch")
    time.sleep(0.05)

def load(name):
    url = f"http://127.0.0.1:{given['--vllm-port']}/v1/load_lora_adapter"
    httpx.post(url, json={"lora_name": name, "lora_path": name})

load("step_3")
while not pathlib.Path(os.environ["RUN_DIR"], "evaluations.jsonl").exists():
    time.sleep(0.05)
load("step_6")
time.sleep(1)
pathlib.Path(given["--save-path"], "final_adapter").mkdir(parents=True)
load("final")
"""


@pytest.mark.usefixtures("no_gpus", "fake_scorer")
def test_evaluations_follow_the_adapters_and_not_the_batches_taken(
    arguments, light_vllm, tmp_path, run_dir, monkeypatch, capsys
):
    write_trainer(tmp_path, HOARDING_TRAINER)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    monkeypatch.setenv("RUN_DIR", str(run_dir))
    command = arguments("test-model", light_vllm, tokenizer_name="bytes", steps_per_eval=3)
    assert cli.main([*command, "--train.trainer_args", f"--save-path {tmp_path}/elsewhere"]) == 0
    evaluated = [(each["step"], each["model"]) for each in records(run_dir / "evaluations.jsonl")]
    assert evaluated == [(3, "step_3"), (6, "final")]
    assert {(s["step"], s["model"]) for s in records(run_dir / "samples.jsonl") if s["phase"] == "eval"} == {*evaluated}
    out, err = capsys.readouterr()
    assert "Evaluation at step 6 of final: " in err
    assert out == f"The trained adapter is in {tmp_path}/elsewhere/final_adapter\n"


@pytest.mark.usefixtures("no_gpus", "fake_scorer")
def test_a_trainer_that_ends_without_training_is_reported(arguments, light_vllm, tmp_path, monkeypatch, capsys):
    write_trainer(tmp_path, "print('usage: grpo')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    assert cli.main(arguments("test-model", light_vllm, tokenizer_name="bytes")) == 1
    out, err = capsys.readouterr()
    assert "error: the trainer ended with status 0, but did not save" in err
    assert "  usage: grpo\n" in err
    assert not out


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("example_trainer.grpo", signal.SIGKILL, 1, "error: the trainer was killed by SIGKILL"),
        ("tests.support.vllm_stand_in", signal.SIGKILL, 1, "error: vLLM was killed by SIGKILL"),
        ("tests.support.fake_scorer", signal.SIGTERM, 143, "Stopping on SIGTERM"),
        ("tests.support.fake_scorer", signal.SIGKILL, -9, ""),
    ],
)
def test_whichever_ends_the_others_are_stopped(arguments, light_vllm, tmp_path, victim, number, status, message):
    write_trainer(tmp_path, "import signal; signal.pause()")
    command = arguments("test-model", light_vllm, tokenizer_name="bytes")
    with launch("tests.support.fake_scorer", command, PYTHONPATH=str(tmp_path)) as process:
        try:
            assert any("Waiting for the trainer" in line for line in process.stderr)
            everyone = [psutil.Process(process.pid), *descendants(bool, psutil.Process(process.pid))]
            next(each for each in everyone if victim in " ".join(each.cmdline())).send_signal(number)
            said = process.stderr.read()
            process.wait()
        finally:
            process.kill()
    assert (process.returncode, len(everyone)) == (status, 4)
    assert message in said
    deadline = time.monotonic() + 60
    while descendants_alive := [each for each in everyone if each.is_running() and each.status() != "zombie"]:
        assert number == signal.SIGKILL and time.monotonic() < deadline, descendants_alive
        time.sleep(0.1)


@pytest.fixture
def no_gpus(monkeypatch):
    monkeypatch.setattr(train, "visible_gpus", list)


@pytest.mark.usefixtures("no_gpus")
def test_a_server_that_fails_to_start_is_named_with_its_last_lines(arguments, tmp_path, run_dir, capsys):
    assert cli.main(arguments("m", script(tmp_path / "python", "echo out of memory; exit 3"))) == 1
    said = capsys.readouterr().err
    assert "error: vLLM ended with status 3" in said
    assert said.endswith(f"  out of memory\nThe whole log is {run_dir}/logs/vllm.log\n")
    assert not descendants(lambda process: "atroposlib.api:app" in process.cmdline())


@pytest.mark.usefixtures("no_gpus")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("--env.batch_size 6", "must divide"),
        ("--env.problems nowhere", "Cannot find the problems"),
        ("--env.reward gone.py:f", "there is no file"),
        ("--env.replay old-run", "Use `serve`"),
        ("--openai.base_url http://elsewhere.invalid:9001", "starts its servers on this machine"),
        ("--env.rollout_server_url 127.0.0.1:{taken}", "cannot be used"),
        ("--train.vllm_python no/python", "is not a program"),
        ("--env.run_dir {earlier}", "would overwrite"),
        ("--train.trainer_args=--save-path={earlier}/checkpoints", "would overwrite"),
        ("--env.group_size 1", "would drop every group"),
        ("--env.prompts {earlier}", "'typo' is undefined"),
    ],
)
def test_a_mistake_shows_before_anything_starts(arguments, tmp_path, capsys, changes, message):
    (tmp_path / "earlier/checkpoints/adapter_step_1").mkdir(parents=True)
    (tmp_path / "earlier/task.jinja").write_text("Go. {{ typo if problem.id == 'starter/relu' }}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        changes = changes.format(taken=taken.getsockname()[1], earlier=tmp_path / "earlier")
        assert cli.main([*arguments("m", "false"), *changes.split()]) != 0
    said = capsys.readouterr().err
    assert message in said
    assert "Starting vLLM" not in said


def shared(count, line="", busy=()):
    gpus = [Gpu(f"cuda:{n}", f"GPU-{n}", "9.0", (70 << 30) * (n in busy)) for n in range(count)]
    shares = train.share_gpus(load_config(None, split_flags(line.split())[0]), gpus)
    return shares.sampling, shares.training, shares.scoring


def test_the_scorer_never_shares_a_gpu():
    assert shared(4) == ([0], [1], "cuda:2,cuda:3")
    assert shared(2) == ([0], [0], "cuda:1")
    assert shared(4, busy=[0]) == ([1], [2], "cuda:3")
    assert shared(4, "--train.sampling_gpus 2") == ([0, 1], [2], "cuda:3")
    assert shared(4, "--env.devices cuda:0") == ([1], [2], "cuda:0")
    assert shared(1, "--env.language cpp") == shared(1, "--env.scorer modal") == ([0], [0], "auto")
    for too_few in ((1, ""), (3, "--train.sampling_gpus 2"), (2, "--env.devices cuda:0,cuda:1")):
        with pytest.raises(HostError, match="Too few GPUs"):
            shared(*too_few)


def test_the_example_trainer_takes_every_flag_that_it_is_given(tmp_path):
    from example_trainer.cli import config_from_args, create_full_parser

    line = "--env.use_wandb true --env.total_steps 7 --env.batch_size 16 --train.lora_rank 20 --openai.model_name m"
    given = split_flags([*line.split(), "--train.trainer_args", "--lr 0.5", "--env.temperature", "0.7"])[0]
    config, shares = load_config(None, given), train.Shares([0], [0], "cuda:1")
    parsed = config_from_args(create_full_parser().parse_args(train.trainer_command(config, shares, tmp_path)[3:]))
    assert (parsed.training_steps, parsed.gradient_accumulation_steps, parsed.lora_r, parsed.lr) == (7, 16, 20, 0.5)
    vllm = json.dumps(train.vllm_command(config, shares, tmp_path))
    assert all(part in vllm for part in ('"--max-lora-rank", "32"', "processed_logprobs", "--gpu-memory-utilization"))


def test_the_manual_installs_the_tested_vllm():
    assert f"vllm=={train.TESTED_VLLM}" in (ROOT / "docs/training.md").read_text()
