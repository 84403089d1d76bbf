"""The logic of each `modal run` entry point, with real processes and a folder for the volume."""

import asyncio
import gzip
import json
import os
import socket
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kernelbench_env.cli import modal_jobs, modal_run
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine import devices
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.scorers import wire
from kernelbench_env.scorers.modal import deployment, worker
from tests.scorers.contract import PROBLEM, until
from tests.support.processes import alive

pytestmark = pytest.mark.slow

# Stands for kernelbench-env: notes how it was started, and then does as EXIT says.
ENVIRONMENT = """echo "$CUDA_VISIBLE_DEVICES $$ $*" > "$OUTPUT_DIR/draft"; mv "$OUTPUT_DIR/draft" "$OUTPUT_DIR/started"
[ -n "$EXIT" ] && exit $EXIT; exec sleep 600"""
AWAIT_ENVIRONMENT = 'until [ -e "$OUTPUT_DIR/started" ]; do sleep 0.05; done'


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(modal_jobs, "PROGRAM", ("bash", "-c", ENVIRONMENT, "kernelbench-env"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run(job, volume, commit=lambda: None):
    return modal_jobs.run_job(modal_jobs.ModalJob.model_validate(job.model_dump()), volume, commit)


@pytest.mark.parametrize(("asked", "name"), [("h100", "H100!"), ("A100:2", "A100-40GB:2"), ("L4", "L4"), ("cpu", None)])
def test_gpu_types_are_pinned(asked, name):
    assert deployment.pinned(asked) == name


def test_job_splits_the_gpus_and_starts_the_environment_after_the_servers(tmp_path, environment):
    api, inference = free_port(), free_port()
    serve = f"serve --env.rollout_server_url 127.0.0.1:{api} --openai.base_url 127.0.0.1:{inference}/v1"
    trainer = f"""set -e; {sys.executable} -c 'import socket; socket.create_connection(("127.0.0.1", {api}))'
        sleep 0.3; [ ! -e "$OUTPUT_DIR/started" ]
        {sys.executable} -m http.server -b 127.0.0.1 {inference} & echo $CUDA_VISIBLE_DEVICES $! > "$OUTPUT_DIR/trainer"
        {AWAIT_ENVIRONMENT}"""
    assert run(modal_run.plan_job(trainer, "H100:4", serve, scoring_gpus=1, name="split"), tmp_path) == 0
    trainer_gpus, server = (tmp_path / "split/output/trainer").read_text().split()
    scoring_gpus, process, *arguments = (tmp_path / "split/output/started").read_text().split()
    assert (trainer_gpus, scoring_gpus) == ("0,1,2", "3")
    assert arguments == [*serve.split(), "--env.run_dir", str(tmp_path / "split/run")]
    assert not alive(int(server)) and not alive(int(process))


def test_job_waits_for_a_scorer_service_before_its_client(tmp_path, monkeypatch):
    monkeypatch.setattr(modal_jobs, "PROGRAM", (sys.executable, "-m", "tests.support.fake_scorer"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.delenv("KERNELBENCH_ENV_TOKEN", raising=False)
    port = free_port()
    command = f"exec 3<>/dev/tcp/127.0.0.1/{port}"
    assert run(modal_run.plan_job(command, "cpu", f"scorer --port {port}", scoring_gpus=1), tmp_path) == 0


def test_job_ends_when_the_environment_fails(tmp_path, environment, monkeypatch):
    monkeypatch.setenv("EXIT", "2")
    assert run(modal_jobs.ModalJob(name="failing", command="sleep 600", environment=("serve",)), tmp_path) == 2


def test_a_plain_job_has_its_files_its_compile_step_and_its_nsys_report(tmp_path, monkeypatch):
    files = tmp_path / "files"
    (files / ".git").mkdir(parents=True)
    (files / "main.cpp").write_text("int main() { return 5; }")
    nsys = tmp_path / "nsys"
    nsys.write_text('#!/bin/bash\n[ "$1 $2" = "profile --output" ] && touch "$3.nsys-rep" && exec "${@:4}"\n')
    nsys.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    options = {"scoring_gpus": 1, "name": "plain", "files": str(files), "nsys": True}
    job = modal_run.plan_job("[ ! -e .git ] && ./a.out", "cpu", compile="g++ main.cpp", **options)
    assert run(job, tmp_path) == 5
    assert len(list(tmp_path.glob("plain/output/*.nsys-rep"))) == 1
    assert run(job.model_copy(update={"compile": "exit 3"}), tmp_path) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "name"),
        ({"gpu": "H100:0"}, "GPU type"),
        ({"environment": "serve", "scoring_gpus": 2}, "--scoring-gpus"),
        ({"environment": "report"}, "--environment"),
        ({"environment": "serve --env.grup_size 2"}, "group_size"),
        ({"environment": "serve 'open"}, "Cannot split"),
        ({"files": "no/such/folder"}, "not a folder"),
    ],
)
def test_a_bad_job_is_refused_before_it_is_sent(options, message):
    with pytest.raises(InputError, match=message):
        modal_run.plan_job("true", **{"gpu": "H100", "scoring_gpus": 1} | options)


def test_train_scores_elsewhere_commits_as_it_goes_and_resumes(tmp_path, environment, monkeypatch):
    monkeypatch.setattr(modal_jobs, "COMMIT_SECONDS", 0.01)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "all")
    output = tmp_path / "long/output"
    trainer = f"""{AWAIT_ENVIRONMENT}; until [ -e "$OUTPUT_DIR/committed" ]; do sleep 0.05; done
        [ -e "$OUTPUT_DIR/checkpoint" ] || {{ touch "$OUTPUT_DIR/checkpoint"; kill -9 $$; }}"""
    job = modal_run.plan_job(trainer, "H100:2", "serve --env.replay examples", scoring_gpus=None, name="long")
    job = job.model_copy(update={"api_port": None})
    commits = []

    def commit():
        commits.append((output / "checkpoint").exists())
        (output / "committed").touch()

    assert run(job, tmp_path, commit) == 137
    assert (commits[0], commits[-1]) == (False, True)
    assert run(job, tmp_path, commit) == 0
    started = (output / "started").read_text()
    assert started.startswith("all ") and started.endswith(f"--env.scorer modal --env.run_dir {tmp_path}/long/run\n")


def test_train_without_a_command_runs_the_bundled_recipe(tmp_path, environment, monkeypatch):
    monkeypatch.setenv("EXIT", "7")
    job = modal_run.plan_job("", "H100:2", "train --train.lora_rank 8", scoring_gpus=None, name="whole")
    assert run(job, tmp_path) == 7
    started = (tmp_path / "whole/output/started").read_text()
    assert started.endswith(f"train --train.lora_rank 8 --env.scorer modal --env.run_dir {tmp_path}/whole/run\n")
    with pytest.raises(InputError, match="either your own trainer"):
        modal_run.plan_job("", "H100", "serve", scoring_gpus=None)


def test_gpu_tests_gives_their_status_and_refuses_to_skip_them(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.gpu\ndef test_good(): pass\n@pytest.mark.gpu\ndef test_bad(): 1 / 0\n"
        "def test_good_but_not_for_a_gpu(): 1 / 0\n"
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(devices, "visible_gpus", list)
    assert modal_run.in_container(modal_jobs.gpu_tests, tmp_path, ["-k", "good"]) == 1
    monkeypatch.setattr(devices, "visible_gpus", lambda: ["a GPU"])
    assert (modal_jobs.gpu_tests(tmp_path, ["-k", "good"]), modal_jobs.gpu_tests(tmp_path, [])) == (0, 1)


def test_inspect_finds_a_run_by_name_and_gives_the_commands_verdict(tmp_path, capfd):
    (tmp_path / "empty/run").mkdir(parents=True)
    with pytest.raises(InputError, match="It has: empty"):
        modal_jobs.inspect(tmp_path, "other", [])
    assert modal_jobs.inspect(tmp_path, "empty", []) != 0
    assert "run.json" in "".join(capfd.readouterr())


def test_score_prints_the_verdict_and_keeps_a_profile(tmp_path, fake_scorer, monkeypatch, capsys):
    def remote(*arguments):
        with ThreadPoolExecutor() as thread:
            return thread.submit(asyncio.run, modal_jobs.score(*arguments)).result()

    def score(completion):
        answer.write_text(completion)
        return modal_run.score(str(problem), str(answer), "cpu", "--env.precision fp32", True, remote, kept.__setitem__)

    problem, answer, kept = tmp_path / "problem.py", tmp_path / "answer.md", {}
    problem.write_text(PROBLEM.source)
    assert (score("wrong"), score("unscored"), kept) == (0, 1, {})
    with pytest.raises(HostError, match="No device"):
        score("no_device")
    capsys.readouterr()

    code = "class ModelNew(Model):\n    def forward(self, x):\n        return x.square() + 1\n"
    assert score(f"correct \n```python\n{code}```") == 0
    assert json.loads(capsys.readouterr().out)["reward"] > 0
    ((path, trace),) = kept.items()
    assert path.startswith("profiles/answer-")
    assert {"reference", "solution", "aten::square"} <= {
        e["name"] for e in json.loads(gzip.decompress(trace))["traceEvents"]
    }


async def test_the_web_endpoint_serves_its_rules_and_retires_a_failed_container(fake_scorer, monkeypatch):
    stopped = []

    class StopFetching:
        async def aio(self):
            stopped.append(True)

    monkeypatch.setattr("modal.experimental.stop_fetching_inputs", StopFetching())
    container = worker.Worker()
    await container.start(modal_run.worker_settings("--env.precision bf16", "H100"))
    transport = httpx.ASGITransport(container.web_app())
    async with httpx.AsyncClient(transport=transport, base_url="https://app.invalid") as http:
        assert (await http.get("/health")).json()["rules"]["precision"] == "bf16"
        response = await http.post("/score", json={"problem": PROBLEM.model_dump(), "completion": "no_device"})
        assert response.status_code == 502
    fake_scorer.device_states = lambda: {"cuda:0": "out of service"}
    await until(lambda: stopped)
    await container.close()
    assert not fake_scorer.open


@pytest.mark.parametrize("letter", ["\x01", "\U0001f600"])
async def test_a_reply_fits_a_spawned_call(fake_scorer, letter):
    import cbor2  # what Modal encodes with

    container = worker.Worker()
    await container.start("{}")
    request = wire.Request(problem=PROBLEM, completion=f"wrong {letter * 2000}")
    envelope = await container.answer(zlib.compress(request.model_dump_json().encode()))
    await container.close()
    assert len(cbor2.dumps(envelope)) <= 8192
    verdict = wire.read_reply(zlib.decompress(envelope["reply"])).verdict
    assert verdict.status == "wrong" and verdict.feedback.startswith(letter * 500)


def test_a_containers_settings_name_the_language_and_no_local_path():
    settings = ScoringSettings.model_validate_json(modal_run.worker_settings("--env.cache_dir here", "L4"))
    assert (settings.language, settings.cache_dir) == ("cuda", ScoringSettings().cache_dir)
