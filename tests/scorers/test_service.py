"""The real service, as a process of its own."""

import asyncio
import json
import re
import signal
import sys
from subprocess import PIPE

import aiohttp
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kernelbench_env.scorers import open_scorer
from tests.scorers.contract import GOOD, PROBLEM, BackEnd, Contract, kill, settings_for, until
from tests.support.commands import flags

TOKEN = "a-token-for-tests"
PROGRAM = (sys.executable, "-m", "kernelbench_env")


@pytest.fixture(scope="module")
async def service(cache_dir, tmp_path_factory):
    log = tmp_path_factory.mktemp("service") / "log"
    settings = flags(devices="cpu", cache_dir=cache_dir, run_timeout=3600, problems="starter")
    arguments = ("scorer", "--port", "0", "--openenv", *settings)
    with pytest.MonkeyPatch.context() as patch, log.open("w") as file:
        patch.setenv("KERNELBENCH_ENV_TOKEN", TOKEN)
        process = await asyncio.create_subprocess_exec(*PROGRAM, *arguments, stdout=file, stderr=file)
        try:
            await until(lambda: "Listening" in log.read_text() or process.returncode is not None)
            assert process.returncode is None, log.read_text()
            yield psutil.Process(process.pid), re.search(r"http://127.0.0.1:\d+", log.read_text())[0]
        finally:
            if process.returncode is None:
                process.terminate()
            await process.wait()
    assert process.returncode == 128 + signal.SIGTERM
    assert TOKEN not in log.read_text() and "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
async def back_end(service, cache_dir):
    process, url = service

    def kill_judge():
        kill(child for child in process.children() if "kernelbench_env.engine.judge_process" in child.cmdline())

    async with open_scorer(settings_for(cache_dir, scorer=url)) as scorer:
        yield BackEnd(scorer, process, kill_judge)


class TestService(Contract):
    async def test_the_score_command_uses_it(self, service, tmp_path):
        (tmp_path / "problem.py").write_text(PROBLEM.source)
        (tmp_path / "answer.py").write_text(GOOD)
        arguments = ("score", "problem.py", "answer.py", "--json", "--env.scorer", service[1])
        process = await asyncio.create_subprocess_exec(*PROGRAM, *arguments, cwd=tmp_path, stdout=PIPE)
        output, _ = await process.communicate()
        assert (process.returncode, json.loads(output)["status"]) == (0, "correct")

    async def test_openenv_is_served_beside_it_behind_the_token(self, service):
        url = f"{service[1]}/openenv/ws"
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError):
                await session.ws_connect(url)
            async with session.ws_connect(url, headers={"Authorization": f"Bearer {TOKEN}"}) as episode:
                await episode.send_json({"type": "reset", "data": {"problem": "starter/relu"}})
                assert (await episode.receive_json())["data"]["observation"]["problem"] == "starter/relu"

    async def test_prometheus_can_read_its_metrics(self, service, back_end):
        await back_end.scorer.score(PROBLEM, GOOD)
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False) as client:
            families = text_string_to_metric_families((await client.get(f"{service[1]}/metrics")).text)
        values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
        assert values["kernelbench_verdicts_total", "correct"] >= 1
        assert values["kernelbench_device_state", "cpu", "idle"] == 1
        assert values["kernelbench_scorer_build_requests",] >= 1
