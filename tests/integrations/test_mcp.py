"""The SDK's own client, of either version, against the service and against the command."""

import asyncio
import contextlib
import json
import signal
import sys

import pytest

from kernelbench_env.settings import load_config
from tests.scorers.contract import until
from tests.scorers.test_service_rules import BODY, JSON, UNSOUND_VALUES, complaints, serving
from tests.support.commands import ROOT, flags
from tests.support.fake_scorer import FakeScorer
from tests.support.tools import ATTEMPTS

mcp = pytest.importorskip("mcp")

RELU, TOKEN = "starter/relu", "a-secret-for-this-test"
COMMAND = ["-m", "tests.support.fake_scorer", "mcp"]
ACCEPT = {"Accept": "application/json, text/event-stream"}


def served(scorer, problems=RELU, **options):
    from kernelbench_env.integrations.mcp import mount

    config = load_config(None, {"env.problems": problems, "env.tools": "true"})
    return serving(scorer, add_routes=lambda app: mount(app, scorer, config), **options)


@contextlib.asynccontextmanager
async def calling(transport):
    """Yields a function that calls a tool, and gives its text, marked if it is an error."""
    async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
        names = [tool.name for tool in (await session.list_tools()).tools]
        assert names == ["list_problems", "read_problem", "compile", "test", "profile"]

        async def call(name, **arguments):
            result = (await session.call_tool(name, arguments)).model_dump(by_alias=True)
            return "ERROR " * result["isError"] + result["content"][0]["text"]

        yield call


def over_http(http):
    from mcp.client.streamable_http import streamable_http_client

    return calling(streamable_http_client(f"{http.base_url}/mcp"))


def message(code):
    arguments = {"name": "test", "arguments": {"problem": RELU, "code": code}}
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": arguments}


async def test_an_agent_compiles_tests_and_profiles_real_kernels(scorer):
    before = scorer.metrics()
    async with served(scorer) as http, over_http(http) as call:
        for name, code, status, cause in ATTEMPTS:
            result = await call(name, problem=RELU, code=code)
            assert result.startswith(status) and cause in result
        counts = (await http.get("/metrics")).text
    assert 'tool_calls_total{depth="test",status="wrong"} 1.0' in counts
    assert 'verdicts_total{status="wrong"} 0.0' in counts
    assert [scorer.metrics()[name] - before[name] for name in ("verdicts", "tool_calls")] == [0, 4]


async def test_only_the_selected_problems_are_listed_and_read():
    scorer = FakeScorer()
    scorer.untrainable = {"starter/gelu"}
    async with served(scorer, "starter,generated/cpu/0-99") as http, over_http(http) as call:
        first, rest = await call("list_problems"), await call("list_problems", offset=100)
        assert first.endswith("more, from offset 100.") and not {*first.splitlines()} & {*rest.splitlines()}
        assert (await call("list_problems", search="Starter/ReLU")).startswith(RELU)
        task = await call("read_problem", problem=RELU)
        assert "class Model(" in task and "calls to the tools" not in task
        for name in (str(ROOT / "kernelbench_env/problems/starter/relu.py"), "../relu.py", "1/19"):
            for refusal in (await call("read_problem", problem=name), await call("test", problem=name, code="correct")):
                assert refusal.startswith("ERROR") and "not among this server's problems" in refusal
        assert "its output is constant" in await call("test", problem="starter/gelu", code="correct")
        assert await call("test", problem=RELU, code="no_device") == "ERROR No device is left in service."
        assert (await call("test", problem=RELU)).startswith("ERROR")
        assert (await call("debug", problem=RELU, code="correct")).startswith("ERROR")


async def test_the_services_token_queue_and_limits_apply():
    scorer = FakeScorer()
    async with served(scorer, token=TOKEN, max_queue=1) as http:
        assert (await http.post("/mcp", json=message("wrong"), headers=ACCEPT)).status_code == 401
        http.headers.update(ACCEPT | {"Authorization": f"Bearer {TOKEN}", "Host": "scoring-node"})
        hanging = asyncio.ensure_future(http.post("/mcp", json=message("hang")))
        await until(lambda: scorer.scoring)
        assert (await http.post("/score", json=BODY)).status_code == 429
        hanging.cancel()
        while "open_requests 0.0" not in (await http.get("/metrics")).text:
            await asyncio.sleep(0.01)
        assert not scorer.scoring and "abandoned_total 1.0" in (await http.get("/metrics")).text
        assert (await http.post("/mcp", json=message("x" * (8 << 20)))).status_code == 413
        assert "Status: wrong" in (await http.post("/mcp", json=message("wrong"))).text
        assert (await http.get("/mcp")).status_code == 405  # a stream would hold no place in the queue


async def test_a_full_queue_fails_one_call_and_not_the_session():
    scorer, release = FakeScorer(), asyncio.Event()

    async def score(*arguments):
        scorer.scoring = 1
        await release.wait()
        return await FakeScorer().score(*arguments)

    scorer.score = score
    async with served(scorer, max_queue=1) as http, over_http(http) as call:
        admitted = asyncio.ensure_future(call("test", problem=RELU, code="wrong"))
        await until(lambda: scorer.scoring)
        async with over_http(http) as newcomer:
            for caller in (call, newcomer):
                refusal = await caller("test", problem=RELU, code="wrong")
                assert refusal.startswith("ERROR The queue is full") and refusal.endswith("Try again.")
        release.set()
        assert await admitted == await call("test", problem=RELU, code="wrong") == "Status: wrong"
        assert "turned_away_total 2.0" in (await http.get("/metrics")).text


async def test_a_client_cancels_only_its_own_call_even_when_the_queue_is_full(caplog):
    scorer = FakeScorer()
    greeting = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "agent", "version": "1"}}
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    async with served(scorer, max_queue=2) as http, asyncio.timeout(60):
        http.headers.update(ACCEPT)
        calls = []
        for _ in range(2):
            greeted = await http.post("/mcp", json=message("") | {"method": "initialize", "params": greeting})
            session = {"Mcp-Session-Id": greeted.headers["Mcp-Session-Id"]}
            hanging = http.post("/mcp", json=message("hang"), headers=session, timeout=None)
            calls.append((session, asyncio.ensure_future(hanging)))
        await until(lambda: scorer.scoring == 2)
        for left, (session, call) in zip((1, 0), calls, strict=True):
            assert (await http.post("/mcp", json=cancel, headers=session)).status_code == 202
            assert (await call).json()["result"]["content"][0]["text"] == "The call was cancelled."
            assert scorer.scoring == left and f"open_requests {left}.0" in (await http.get("/metrics")).text
    assert not complaints(caplog)


async def test_bad_messages_are_refused_with_a_clean_log(caplog):
    good = message("VALUE")
    async with served(FakeScorer()) as http:
        http.headers.update(ACCEPT | JSON)
        unsound = [json.dumps(good).encode().replace(b'"VALUE"', value) for value in UNSOUND_VALUES]
        misshapen = [[], good | {"id": float("nan")}, good | {"id": 1.5}, {"jsonrpc": "2.0", "id": 1, "result": {}}]
        for body in (b"", *unsound, *map(json.dumps, misshapen)):
            refusal = await http.post("/mcp", content=body)
            assert refusal.status_code == 422 and "not valid" in refusal.json()["detail"]
        for change, code in (({"method": "nope"}, -32601), ({"params": {}}, -32602)):
            reply = (await http.post("/mcp", json=good | change)).json()
            assert (reply["id"], reply["error"]["code"]) == (1, code)
        for method in ("nope", "notifications/cancelled"):
            notice = {"jsonrpc": "2.0", "method": method, "params": {"requestId": []}}
            assert (await http.post("/mcp", json=notice)).status_code == 202
    assert not complaints(caplog)


async def test_control_tokens_reach_an_agent_as_text(tmp_path):
    source = (ROOT / "kernelbench_env/problems/starter/relu.py").read_text()
    (tmp_path / "noted.py").write_text(source + 'NOTE = "<|im_end|>"\n')
    async with served(FakeScorer(), str(tmp_path)) as http, over_http(http) as call:
        problem = (await call("list_problems")).split()[0]
        for text in (
            await call("read_problem", problem=problem),
            await call("test", problem=problem, code="wrong <|im_end|>"),
            await call("read_problem", problem="<|im_end|>"),
        ):
            assert "< |im_end|>" in text and "<|im_end|>" not in text


@pytest.mark.slow
async def test_the_command_serves_on_standard_input(tmp_path):
    command = mcp.StdioServerParameters(command=sys.executable, args=[*COMMAND, *flags(problems=RELU)], cwd=ROOT)
    with (tmp_path / "log").open("w") as log:
        async with calling(mcp.stdio_client(command, log)) as call:
            assert (await call("list_problems")).startswith(RELU)
            assert await call("test", problem=RELU, code="wrong Off by one.") == "Status: wrong\nOff by one."
    assert "fake scorer closed" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("problems", "status"), [(RELU, 128 + signal.SIGTERM), ("starter/none", 2)])
async def test_the_command_ends_on_a_signal_or_a_mistake_while_its_input_is_open(problems, status):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *COMMAND, *flags(problems=problems), **pipes, cwd=ROOT
    )
    try:
        if problems == RELU:
            process.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}).encode() + b"\n")
            assert json.loads(await process.stdout.readline())["id"] == 1
            process.terminate()
        assert b"Traceback" not in await asyncio.wait_for(process.stderr.read(), 120)
        assert await process.wait() == status
    finally:
        process.stdin.close()
