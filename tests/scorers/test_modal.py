"""The real SDK and `modal_deploy.py`, against the stand-in."""

import asyncio
import os
import re
import secrets
import sys
from subprocess import PIPE, STDOUT

import psutil
import pytest
from modal_proto import api_pb2 as api

from kernelbench_env.cli import modal_jobs
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.scorers import open_scorer, remote, wire
from kernelbench_env.verdict import Status
from tests.scorers.contract import GOOD, PROBLEM, BackEnd, Contract, fresh, settings_for, until
from tests.scorers.modal_stand_in import StandIn
from tests.support.commands import ROOT

RESULT = api.GenericResult


async def modal_cli(*arguments, **more):
    variables = {name: value for name, value in os.environ.items() if name != "MODAL_ALLOW_PICKLE"} | more
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "modal", *arguments, cwd=ROOT, env=variables, stdout=PIPE, stderr=STDOUT
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()


@pytest.fixture(scope="module")
async def stand_in(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("modal")
    (folder / "root/.cache").mkdir(parents=True)
    (folder / "root/.cache/kernelbench-env").symlink_to(cache_dir.absolute())  # what the image would hold
    async with StandIn(folder) as started:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (started.variables | {"MODAL_ALLOW_PICKLE": "1"}).items():
                patch.setenv(name, value)
            patch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
            status, output = await modal_cli("deploy", "modal_deploy.py", KERNELBENCH_ENV_SKIP_LAYERS="landlock")
            assert status == 0, output
            yield started


@pytest.fixture(scope="module")
async def back_end(stand_in, cache_dir):
    settings = settings_for(cache_dir, scorer="modal", gpu_type="a100", max_devices=3, timed_calls=9)
    async with open_scorer(settings) as scorer:
        yield BackEnd(scorer, psutil.Process(), stand_in.preempt)


class TestModal(Contract):
    async def test_the_client_pins_its_gpu_and_unpickles_nothing(self, back_end, stand_in):
        from modal.config import config

        options = next(pool.options for pool in stand_in.pools.values() if pool.task)
        assert options.resources.gpu_config.gpu_type == "A100-40GB"
        assert options.resources.milli_cpu == 8000
        assert not config.get("allow_pickle")

    async def test_timed_calls_reach_the_worker_and_its_evidence_comes_back(self, back_end):
        verdict = await back_end.scorer.score(PROBLEM, GOOD)
        assert sum(len(series.claimed_ms) for series in verdict.evidence.timings[0].series) == 9

    async def test_a_large_submission_needs_no_storage(self, back_end):
        large = f"{GOOD}\npadding = '{secrets.token_hex(20_000)}'\n"
        assert (await back_end.scorer.score(PROBLEM, large)).status is Status.CORRECT

    @pytest.mark.parametrize(
        ("failures", "status"),
        [
            ([RESULT.GENERIC_STATUS_INTERNAL_FAILURE] * 2 * remote.ATTEMPTS, Status.CORRECT),
            # Between tries, the client asks whether the scorer is there at all.
            (([RESULT.GENERIC_STATUS_INTERNAL_FAILURE, None] * remote.ATTEMPTS)[:-1], Status.UNSCORED),
            ([RESULT.GENERIC_STATUS_TIMEOUT, None, RESULT.GENERIC_STATUS_TIMEOUT], Status.UNSCORED),
        ],
    )
    async def test_failures_are_retried_and_then_unscored(self, back_end, stand_in, failures, status):
        stand_in.failures += failures
        assert (await back_end.scorer.score(PROBLEM, fresh())).status is status
        assert not stand_in.failures

    async def test_another_version_is_refused(self, back_end):
        with pytest.raises(InputError, match=r"the client 0\.0\.1"):
            await back_end.scorer._send(wire.Request(version="0.0.1"))

    async def test_a_worker_of_another_release_is_refused_by_name(self, back_end, monkeypatch):
        async def call(worker, payload):
            return {"version": "0.1.0", "container": "old", "reply": "{}"}

        monkeypatch.setattr(back_end.scorer, "_call", call)
        with pytest.raises(InputError, match=r"runs kernelbench-env 0\.1\.0"):
            await back_end.scorer.score(PROBLEM, fresh())

    async def test_another_lane_is_another_container(self, back_end):
        scorer = back_end.scorer
        before, second = set(scorer.device_states()), scorer._lanes._lanes[1]
        await scorer._greet(second)
        assert second.is_awake and len(set(scorer.device_states()) - before) == 1


async def test_workers_are_confined_pinned_and_have_their_headers(stand_in):
    worker = stand_in.definition("Worker.*")
    assert worker.autoscaler_settings.max_containers == 1  # for each lane
    assert worker.block_network and worker.untrusted and not worker.secret_ids and not worker.volume_mounts
    assert list(worker.method_definitions["answer"].supported_input_formats) == [api.DATA_FORMAT_CBOR]
    assert worker.resources.gpu_config.gpu_type == "H100!" and worker.max_concurrent_inputs > 1
    assert any("kernelbench-env doctor" in "".join(image.dockerfile_commands) for image in stand_in.images)
    assert any("--constraint /opt/source/" in "".join(image.dockerfile_commands) for image in stand_in.images)
    assert (stand_in.folder / "opt/source/constraints.txt").exists()
    scoring = stand_in.definition("run_score")
    assert scoring.block_network and scoring.untrusted and not scoring.volume_mounts
    assert stand_in.definition("Service.*").method_definitions["web"].webhook_config.requires_proxy_auth
    assert not stand_in.definition("run_inspect").resources.gpu_config.count


async def test_the_image_gets_the_data_files_and_the_tests_get_no_source(stand_in):
    assert (stand_in.folder / "opt/source/kernelbench_env/harness/probe.cpp").exists()
    assert {path.name for path in (stand_in.folder / "opt/checks").iterdir()} == {"tests", "pyproject.toml"}


async def test_the_gpu_tests_are_found_among_the_shipped_files(stand_in, monkeypatch, capfd):
    monkeypatch.setattr(modal_jobs.devices, "visible_gpus", lambda: ["a GPU"])
    status = await asyncio.to_thread(modal_jobs.gpu_tests, stand_in.folder / "opt/checks", ["--collect-only", "-q"])
    output = capfd.readouterr().out
    assert status == 0, output
    marked = [
        path for path in (ROOT / "tests").rglob("*.py") if re.search(r"^[^\"\n]*mark\.gpu", path.read_text(), re.M)
    ]
    assert marked and all(f"{path.relative_to(ROOT)}::" in output for path in marked)


async def test_containers_know_their_app_and_which_layers_to_skip(stand_in):
    commands = [command for image in stand_in.images for command in image.dockerfile_commands]
    assert {"ENV KERNELBENCH_ENV_MODAL_APP=kernelbench-env", "ENV KERNELBENCH_ENV_SKIP_LAYERS=landlock"} <= set(
        commands
    )


async def test_an_app_that_is_not_deployed_says_how(stand_in, cache_dir, monkeypatch):
    monkeypatch.setenv("KERNELBENCH_ENV_MODAL_APP", "another")
    with pytest.raises(HostError, match="modal deploy"):
        await open_scorer(settings_for(cache_dir, scorer="modal")).__aenter__()


async def test_a_container_without_a_working_gpu_is_retired(stand_in, cache_dir, monkeypatch):
    from kernelbench_env.engine.devices import visible_gpus

    if visible_gpus():
        pytest.skip("needs a host without a GPU")
    monkeypatch.setattr(remote, "ATTEMPTS_AT_START", 1)
    settings = settings_for(cache_dir, scorer="modal").model_copy(update={"devices": "auto"})
    with pytest.raises(HostError, match=r"was retired.*needs an NVIDIA GPU"):
        await open_scorer(settings).__aenter__()
    *_, container = stand_in.containers.values()
    await until(lambda: container.process.returncode is not None)
    assert container.process.returncode == 0


async def test_modal_run_gives_a_jobs_status_and_commits_its_output(stand_in):
    command = 'cat built > "$OUTPUT_DIR/result"; exit 7'
    arguments = ("--command", command, "--compile", "echo 42 > built", "--name", "plain", "--gpu", "l40s:2")
    status, output = await modal_cli("run", "modal_deploy.py::job", *arguments, "--secrets", "wandb")
    assert status == 7, output
    assert (stand_in.folder / "volume/plain/output/result").read_text() == "42\n" and stand_in.commits
    *_, container = stand_in.containers.values()
    gpu = container.pool.options.resources.gpu_config
    assert (gpu.gpu_type, gpu.count, list(container.pool.options.secret_ids)) == ("L40S", 2, ["st-wandb"])
