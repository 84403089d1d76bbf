"""`train`, with the real Atropos API and the real trainer."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from kernelbench_env import cli
from kernelbench_env.cli import modal_jobs, modal_run, train
from kernelbench_env.engine.devices import Gpu
from kernelbench_env.errors import HostError
from kernelbench_env.settings import load_config, split_flags
from kernelbench_env.trainer.options import parse
from tests.support.commands import ROOT, flags, records
from tests.support.processes import alive, descendants
from tests.support.real_model import SMALL_MODEL
from tests.support.tiny_model import write_tiny_model

STEPS = 6
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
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
        tmp_path / "python", f'shift 3; exec {shlex.quote(sys.executable)} -m tests.support.vllm_stand_in "$@"'
    )


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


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
            "data_path_to_save_groups": run_dir.with_name("groups.jsonl"),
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
    on_the_cpu = os.environ | ON_THE_CPU | variables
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
    assert evaluated[-1] == (STEPS, f"step_{STEPS}", 4)
    assert evaluated[:-1] in ([], [(4, "step_4", 4)], [(5, "step_5", 4)])  # a tiny model's steps can outrun the polling
    answered = {sample["rollout"]: sample["model"] for sample in records(run_dir / "samples.jsonl")}
    groups = {answered[group["rollout"]]: group for group in records(run_dir.with_name("groups.jsonl"))}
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


def assert_they_end(processes):
    deadline = time.monotonic() + 60
    while left := [each for each in processes if alive(each.pid)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


@pytest.fixture
def run_dir(tmp_path):
    return modal_jobs.run_folder(tmp_path, "job")


@pytest.mark.usefixtures("one_thread")
def test_the_sampler_follows_the_trainer_through_a_kill_and_modals_restart(
    arguments, tiny_model, stand_in, run_dir, tmp_path, monkeypatch
):
    command = arguments(tiny_model, stand_in, scorer="modal")
    with launch("tests.support.fake_scorer", command) as process:
        assert any("Trained step 2: " in line for line in process.stderr)
        children = descendants(bool, psutil.Process(process.pid))
        process.kill()
    assert_they_end(children)

    monkeypatch.setattr(modal_jobs, "PROGRAM", (sys.executable, "-m", "tests.support.fake_scorer"))
    for name, value in (ON_THE_CPU | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)
    job = modal_run.plan_job("", "cpu", shlex.join(command), scoring_gpus=None, name="job")
    assert modal_jobs.run_job(job, tmp_path, commit=lambda: None) == 0

    assert_the_sampler_followed(tiny_model, run_dir)
    before, after = (run_dir / "logs/serve.log").read_text().split("Resuming after")
    assert "Sampling step_" in before and f"Trained step {STEPS}: " in after and "Trained step 2: " not in after
    steps = [records(run_dir / f"checkpoints/adapter_step_{n + 1}/step.json")[0]["figures"] for n in range(STEPS)]
    assert (steps[0]["ratio"], steps[0]["clipped_share"]) == pytest.approx((1, 0), abs=1e-4)
    # The curriculum went on counting, and the base model was never sampled again.
    draws = [each["draw"] for each in records(run_dir / "outcomes.jsonl") if each["dropped"] != "cancelled"]
    assert len(draws) == len(set(draws)) >= STEPS
    assert all(s["model"] != str(tiny_model) for s in records(run_dir / "samples.jsonl") if s["step"])
    assert "Uvicorn running" in (run_dir / "logs/api.log").read_text()
    checkpoint = re.search(r"--checkpoint ([\w/]+)", (ROOT / "docs/deployment.md").read_text())[1]
    assert cli.main(["inspect", str(run_dir), "--checkpoint", str(run_dir.parent / checkpoint)]) == 0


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
    # As in vLLM, the work is done by a child.
    return script(tmp_path / "python", f'{shlex.join([sys.executable, "-c", light])} "$@"; exit 9')


# Takes every batch before it trains on any, and goes from step 3 to the last while step 3 is evaluated.
HOARDING_TRAINER = """
import os, pathlib, sys, time, httpx
from kernelbench_env.trainer import batches, checkpoints, options
given = options.parse(sys.argv[1:])
saved = checkpoints.Checkpoints(given)
done = saved.last_step()

def load(step):
    url = f"http://127.0.0.1:{given.vllm_port}/v1/load_lora_adapter"
    httpx.post(url, json={"lora_name": f"step_{step}", "lora_path": str(step)})

if done:
    load(done)
source = batches.Batches(given, done)
for step in range(done + 1, 7):
    source.take()
    with saved.saving(step, {}) as folder:
        (folder / checkpoints.OPTIMIZER).touch()
if not done:
    load(3)
    while '"eval"' not in pathlib.Path(os.environ["RUN_DIR"], "samples.jsonl").read_text():
        time.sleep(0.05)
    load(6)
"""


@pytest.mark.usefixtures("no_gpus", "fake_scorer")
def test_evaluations_follow_the_adapters_and_the_last_is_finished_after_a_stop(
    arguments, light_vllm, tmp_path, run_dir, monkeypatch, capsys
):
    monkeypatch.setattr(train, "TRAINER", (sys.executable, "-c", HOARDING_TRAINER))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("RUN_DIR", str(run_dir))
    command = arguments("test-model", light_vllm, tokenizer_name="bytes", steps_per_eval=3, max_batches_offpolicy=5)
    command += ["--train.trainer_args", f"--save-path {tmp_path}/elsewhere"]
    for _ in range(2):
        assert cli.main(command) == 0
        evaluated = [(each["step"], each["model"]) for each in records(run_dir / "evaluations.jsonl")]
        assert evaluated == [(3, "step_3"), (6, "step_6")]
        samples = [(s["step"], s["model"]) for s in records(run_dir / "samples.jsonl") if s["phase"] == "eval"]
        assert samples == sorted(evaluated * 4)
        out, err = capsys.readouterr()
        assert "Evaluation at step 6 of step_6: " in err
        assert out == f"The trained adapter is in {tmp_path}/elsewhere/final_adapter\n"
        first, _ = (run_dir / "evaluations.jsonl").read_text().splitlines(keepends=True)
        (run_dir / "evaluations.jsonl").write_text(first)  # as a kill just before the end leaves it

    for change, message in [("--env.total_steps 5", "has had 6 steps"), (f"--env.run_dir {tmp_path}/b", "another run")]:
        assert cli.main([*command, *change.split()]) == 2
        assert message in capsys.readouterr().err


WITH_A_HUNG_TRAINER = """
import runpy, sys
from kernelbench_env.cli import train
train.TRAINER, train._SILENT_SECONDS = (sys.executable, "-c", "import signal; signal.pause()"), 1
runpy.run_module("tests.support.fake_scorer", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("--training-steps", signal.SIGKILL, 1, "error: the trainer was killed by SIGKILL"),
        ("--enable-lora", signal.SIGKILL, 1, "error: vLLM was killed by SIGKILL"),
        ("with_a_hung_trainer", signal.SIGTERM, 143, "Stopping on SIGTERM"),
        ("with_a_hung_trainer", signal.SIGKILL, -9, ""),
    ],
)
def test_whichever_ends_the_others_are_stopped(arguments, light_vllm, tmp_path, victim, number, status, message):
    (tmp_path / "with_a_hung_trainer.py").write_text(WITH_A_HUNG_TRAINER)
    command = arguments("test-model", light_vllm, tokenizer_name="bytes")
    with launch("with_a_hung_trainer", command, PYTHONPATH=f"{tmp_path}:{ROOT}") as process:
        try:
            assert any("Waiting for the trainer" in line for line in process.stderr)
            assert any("The trainer has written nothing" in line for line in process.stderr)
            everyone = [psutil.Process(process.pid), *descendants(bool, psutil.Process(process.pid))]
            next(each for each in everyone if victim in each.cmdline()).send_signal(number)
            said = process.stderr.read()
            process.wait()
        finally:
            process.kill()
    assert process.returncode == status
    assert message in said
    assert_they_end(everyone)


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
        ("--env.run_dir {earlier}", "cannot go on from it"),
        ("--train.trainer_args=--save-path={earlier}/checkpoints", "cannot go on from it"),
        ("--train.trainer_args=--optimizer=adafactor", "--optimizer is unknown"),
        ("--train.trainer_args=--clip-eps=nan", "expected a positive number"),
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


def test_a_model_without_tools_is_refused_before_anything_starts(arguments, tmp_path, run_dir, capsys):
    model = write_tiny_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert cli.main(arguments(model, script(tmp_path / "python", "exit 1"), tools=True)) == 2
    assert "has no tools" in capsys.readouterr().err and not run_dir.exists()


def test_a_card_that_vllm_leaves_too_little_of_is_refused(arguments, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(train, "visible_gpus", lambda: [Gpu("cuda:0", "GPU-0", "9.0", 0, 10 << 30)])
    assert cli.main([*arguments(tiny_model, "false"), "--train.vllm_args", "--gpu-memory-utilization 0.95"]) == 1
    said = capsys.readouterr().err
    assert "the trainer has 0.5 GiB" in said and "Starting vLLM" not in said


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


def test_the_settings_reach_the_trainer_and_vllm(tmp_path):
    line = "--env.total_steps 7 --env.batch_size 16 --train.lora_rank 20 --openai.model_name m"
    given = split_flags([*line.split(), "--train.trainer_args", "--lr 0.5", "--env.temperature", "0.7"])[0]
    config, shares = load_config(None, given), train.Shares([0], [0], "cuda:1")
    parsed = parse(train.trainer_flags(config, shares, tmp_path))
    assert (parsed.training_steps, parsed.samples_per_step, parsed.lora_r, parsed.lr) == (7, 16, 20, 0.5)
    vllm = json.dumps(train.vllm_command(config, shares, tmp_path))
    assert all(part in vllm for part in ('"--max-lora-rank", "32"', "processed_logprobs", "--gpu-memory-utilization"))


def test_the_manual_installs_the_tested_vllm():
    assert f"vllm=={train.TESTED_VLLM}" in (ROOT / "docs/training.md").read_text()
