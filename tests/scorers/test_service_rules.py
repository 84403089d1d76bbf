"""The service's guards and the client's failures, with a fake scorer behind a real server."""

import asyncio
import contextlib
import gc
import importlib.util
import logging
import resource
import socket
import sys
import weakref

import aiohttp
import httpx
import pytest
from fastapi import Request, WebSocket
from fastapi.responses import RedirectResponse

from kernelbench_env import __version__, cli
from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.scorers import open_scorer, remote
from kernelbench_env.scorers.service import queue
from kernelbench_env.scorers.service.app import MAX_REQUEST_BYTES, bind, create_app, serve
from kernelbench_env.verdict import Status, Verdict
from tests.scorers.contract import PROBLEM, fresh, until
from tests.support.commands import ROOT
from tests.support.fake_scorer import FakeScorer

BODY = {"problem": PROBLEM.model_dump(), "completion": "wrong"}
JSON = {"Content-Type": "application/json"}
UNSOUND_VALUES = (b"NaN", b'"\\ud800"', b'"\xff"', b"9" * 5000, b"[" * 100_000 + b"]" * 100_000)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.delenv("KERNELBENCH_ENV_TOKEN", raising=False)


@contextlib.asynccontextmanager
async def serving(scorer=None, port=0, token=None, settings=None, **options):
    app = create_app(scorer or FakeScorer(), settings or ScoringSettings(), token=token, **options)
    with bind("127.0.0.1", port, token) as listener:
        task = asyncio.create_task(serve(app, listener))
        await asyncio.sleep(0)
        try:
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False
            ) as http:
                yield http
        finally:
            task.cancel()
            await asyncio.wait([task])


def client(http, **settings):
    return open_scorer(ScoringSettings(scorer=str(http.base_url), **settings))


def complaints(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def test_the_token_guards_every_route_and_added_ones(monkeypatch):
    def add_routes(app):
        @app.websocket("/socket")
        async def greet(websocket: WebSocket):
            await websocket.accept()
            await websocket.send_text("hello")

    async with serving(token="right", add_routes=add_routes) as http, aiohttp.ClientSession() as session:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}):
            for method, route in (("GET", "/health"), ("GET", "/metrics"), ("POST", "/score"), ("POST", "/audit")):
                assert (await http.request(method, route, json=BODY, headers=headers)).status_code == 401
        with pytest.raises(aiohttp.WSServerHandshakeError):
            await session.ws_connect(f"{http.base_url}/socket")
        async with session.ws_connect(f"{http.base_url}/socket", headers={"Authorization": "Bearer right"}) as opened:
            assert await opened.receive_str() == "hello"

        monkeypatch.setenv("KERNELBENCH_ENV_TOKEN", "mistaken")
        with pytest.raises(HostError, match="KERNELBENCH_ENV_TOKEN") as refused:
            await client(http).__aenter__()
        assert "mistaken" not in str(refused.value)


async def test_without_a_token_web_pages_are_refused():
    async with serving() as http:
        assert (await http.post("/score", json=BODY)).json()["verdict"]["status"] == "wrong"
        for headers in ({"Origin": "https://page.invalid"}, {"Origin": "null"}, {"Host": "rebound.invalid"}):
            assert (await http.post("/score", json=BODY, headers=headers)).status_code == 403


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scorer", "--host", "0.0.0.0"], "only with a token"),
        (["scorer", "--host", ""], "only with a token"),
        (["scorer", "--port", "70000"], "--port"),
        (["scorer", "--max-queue", "0"], "--max-queue"),
        (["doctor", "--env.scorer", "slurm"], "expected local, modal, ray, or a URL"),
        (["audit", "--env.problems", "starter", "--env.scorer", "http://me:pw@127.0.0.1:1"], "takes no password"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    assert cli.main(arguments) == 2
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_explained(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["scorer", "--port", str(taken.getsockname()[1])]) == 1
    assert "Cannot listen" in capsys.readouterr().err


@pytest.mark.parametrize("extra", ["modal", "ray", "service"])
def test_a_missing_extra_gives_the_install_command(extra, monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert cli.main(["scorer"] if extra == "service" else ["doctor", "--env.scorer", extra]) == 1
    assert f"pip install 'kernelbench-env[{extra}]'" in "".join(capsys.readouterr())


async def test_bad_requests_are_refused():
    async def chunks():
        for _ in range(9):
            yield b" " * (MAX_REQUEST_BYTES // 8)

    async with serving() as http:
        for content in (b"", b"[]", b"{", b"\xff", b'{"problem": 1}', b'{"completion": "\\ud800"}', b"{}"):
            assert (await http.post("/score", content=content)).status_code == 422
        assert (await http.post("/score", json=BODY | {"protocol": "kernelbench"})).status_code == 422
        assert (await http.post("/score", json=BODY | {"version": "9", "new": 1})).status_code == 409
        assert (await http.post("/score", content=b" " * (MAX_REQUEST_BYTES + 1))).status_code == 413
        assert (await http.post("/score", content=chunks())).status_code == 413
        assert "kernelbench_open_requests 0.0" in (await http.get("/metrics")).text


async def test_no_route_is_given_unsound_json(caplog):
    async def echo(request: Request):
        return await request.json()

    async with serving(add_routes=lambda app: app.post("/added")(echo)) as http:
        for value in UNSOUND_VALUES:
            refusal = await http.post("/added", content=b'{"key": %s}' % value)
            assert refusal.status_code == 422 and "not valid JSON" in refusal.json()["detail"]
        assert (await http.post("/added", content=b'"\\ud83d\\ude00"')).json() == "\N{GRINNING FACE}"
    assert not complaints(caplog)


async def test_a_full_queue_holds_clients_back_until_one_leaves(caplog):
    scorer = FakeScorer()
    async with serving(scorer, max_queue=1) as http, client(http) as remote_scorer:
        hanging = asyncio.create_task(http.post("/score", json=BODY | {"completion": "hang"}, timeout=None))
        await until(lambda: scorer.scoring)
        assert (await http.post("/score", json=BODY)).status_code == 429
        waiting = asyncio.create_task(remote_scorer.score(PROBLEM, fresh()))
        while "turned_away_total 1.0" in (await http.get("/metrics")).text:
            await asyncio.sleep(0.01)
        await until(lambda: "Sending a request again" in caplog.text and "queue is full" in caplog.text)
        hanging.cancel()
        assert (await waiting).status is Status.NO_CODE  # the fake's word on real code
        assert scorer.most_at_once == 1
        assert "kernelbench_abandoned_total 1.0" in (await http.get("/metrics")).text


async def test_a_half_sent_request_loses_its_place_on_any_route(monkeypatch):
    monkeypatch.setattr(queue, "BODY_SECONDS", 0.5)
    async with serving(max_queue=2, add_routes=lambda app: app.post("/added")(lambda: "done")) as http:
        stalled = [await asyncio.open_connection("127.0.0.1", http.base_url.port) for _ in range(2)]
        for (_, writer), route in zip(stalled, ("score", "added"), strict=True):
            writer.write(f"POST /{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode())
        for reader, writer in stalled:
            refusal = await reader.read()  # to the end, so the service has hung up
            assert refusal.startswith(b"HTTP/1.1 408") and b"did not arrive within 0.5 s" in refusal
            writer.close()
        assert (await http.post("/added")).json() == "done"
        counts = (await http.get("/metrics")).text
        assert "open_requests 0.0" in counts and "abandoned_total 0.0" in counts


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
async def test_answered_requests_are_not_kept_in_memory(connection):
    alive = weakref.WeakSet()

    async def noted(request: Request):
        alive.add(request.state.place)

    async with serving(add_routes=lambda app: app.post("/added")(noted)) as http:
        for _ in range(20):
            assert (await http.post("/added", json=BODY, headers={"Connection": connection})).is_success
        gc.collect()
        assert len(alive) <= 2  # an open connection holds its last


async def test_only_connections_that_owe_headers_are_closed(monkeypatch):
    monkeypatch.setattr("kernelbench_env.scorers.service.app.IDLE_SECONDS", 1)
    scorer, half = FakeScorer(), b"GET /health HTTP/1.1\r\nHost: localhost\r\n"

    async def echo(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(await websocket.receive_text())

    async with (
        serving(scorer, add_routes=lambda app: app.websocket("/socket")(echo)) as http,
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{http.base_url}/socket") as quiet,
        asyncio.timeout(60),
    ):
        slow = asyncio.create_task(http.post("/score", json=BODY | {"completion": "hang"}, timeout=None))
        await until(lambda: scorer.scoring)
        silent, first, second = [await asyncio.open_connection("127.0.0.1", http.base_url.port) for _ in range(3)]
        first[1].write(half)
        second[1].write(half + b"\r\n")
        await second[0].readuntil(b"}}")
        second[1].write(half)
        for reader, writer in (silent, first, second):
            assert await reader.read() == b""
            writer.close()
        await quiet.send_str("still open")
        assert await quiet.receive_str() == "still open" and not slow.done()
        slow.cancel()


@pytest.mark.slow
async def test_a_service_out_of_file_descriptors_says_little_and_recovers():
    command = ["-m", "tests.support.fake_scorer", "scorer", "--port", "0"]
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stderr=asyncio.subprocess.PIPE, cwd=ROOT)
    try:
        await process.stderr.readuntil(b"Listening on http://127.0.0.1:")
        port = int(await process.stderr.readline())
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.ExitStack() as stalled:
            for _ in range(80):
                stalled.enter_context(socket.create_connection(("127.0.0.1", port)))
            await process.stderr.readuntil(b"Too many open files")
        log = asyncio.ensure_future(process.stderr.read())
        async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
            assert (await http.get(f"http://127.0.0.1:{port}/health")).status_code == 200
    finally:
        process.kill()
    assert (await log).count(b"Too many open files") < 100
    await process.wait()


async def test_siblings_reach_the_scorer_together():
    scorer, together = FakeScorer(), asyncio.Barrier(8)

    async def score(problem, completion, depth="grade"):
        await together.wait()
        return Verdict(status=Status.WRONG)

    scorer.score = score
    async with serving(scorer, max_queue=8) as http, client(http) as remote_scorer, asyncio.timeout(60):
        verdicts = await asyncio.gather(*(remote_scorer.score(PROBLEM, fresh()) for _ in range(8)))
    assert {verdict.status for verdict in verdicts} == {Status.WRONG}


@pytest.mark.parametrize(
    "rule", [{"protocol": "kernelbench"}, {"precision": "fp16"}, {"baseline": "compile"}, {"language": "triton"}]
)
async def test_a_client_with_other_rules_is_refused(rule):
    async with serving() as http:
        with pytest.raises(InputError, match="asks for {} {}".format(*next(iter(rule.items())))):
            await client(http, **rule).__aenter__()


async def test_a_service_may_take_more_timed_calls_than_asked_for_but_not_fewer():
    async with serving(settings=ScoringSettings(timed_calls=12)) as http:
        for enough in ({}, {"timed_calls": 12}):
            async with client(http, **enough) as scorer:
                assert (await scorer.score(PROBLEM, fresh())).status is Status.NO_CODE
        with pytest.raises(InputError, match="grades with timed_calls 12, but the client asks for timed_calls 18"):
            await client(http, timed_calls=18).__aenter__()
        assert (await http.post("/score", json=BODY | {"rules": {"timed_calls": 18}})).status_code == 409


async def test_a_service_of_another_release_is_refused_by_name():
    def add_routes(app):
        app.get("/old/health")(lambda: {"version": "0.1.0", "a_field": "of its own"})

    async with serving(add_routes=add_routes) as http:
        with pytest.raises(InputError, match=rf"runs kernelbench-env 0\.1\.0 and the client {__version__}"):
            await open_scorer(ScoringSettings(scorer=f"{http.base_url}/old")).__aenter__()


async def test_other_deadlines_are_pointed_out(caplog):
    async with serving() as http, client(http, run_timeout=5):
        assert "run_timeout 60" in caplog.text


async def test_a_service_that_goes_away_or_comes_back_changed(monkeypatch):
    async with contextlib.AsyncExitStack() as stack:
        async with serving() as http:
            scorer, port = await stack.enter_async_context(client(http)), http.base_url.port
        waiting = asyncio.gather(scorer.score(PROBLEM, fresh()), scorer.audit(PROBLEM))
        await asyncio.sleep(4 * remote.FIRST_WAIT_SECONDS * 2**remote.ATTEMPTS)  # longer than all the tries take
        async with serving(port=port):
            verdict, audit = await waiting
            assert verdict.status is Status.NO_CODE and audit.trainable

        async with serving(unused := FakeScorer(), port, settings=ScoringSettings(precision="fp32")):
            with pytest.raises(InputError, match="precision fp32"):
                await scorer.score(PROBLEM, fresh())
            assert unused.most_at_once == 0

        other = FakeScorer()
        other.device = other.device.model_copy(update={"name": "Another CPU"})
        async with serving(other, port):
            verdict = await scorer.score(PROBLEM, fresh())
            assert verdict.status is Status.UNSCORED and "Another CPU" in verdict.feedback

        monkeypatch.setattr(remote, "OUTAGE_SECONDS", 0)
        with pytest.raises(HostError, match="has not answered"):
            await scorer.score(PROBLEM, fresh())
    with pytest.raises(HostError, match="Cannot reach"):
        await client(http).__aenter__()


async def test_a_frozen_service_is_given_up_on_but_a_slow_verdict_is_not(monkeypatch, caplog):
    monkeypatch.setattr(remote, "QUIET_SECONDS", 0.2)
    frozen, checks = asyncio.Event(), []

    def add_routes(app):
        @app.middleware("http")
        async def freeze(request, following):
            checks.append(request.url.path)
            while frozen.is_set():
                await asyncio.sleep(0.01)
            return await following(request)

    fake = FakeScorer()
    fake.score = lambda *_: asyncio.Event().wait()
    async with serving(fake, add_routes=add_routes) as http, client(http) as scorer:
        scoring = asyncio.create_task(scorer.score(PROBLEM, fresh()))
        await until(lambda: checks.count("/health") > 3)
        assert not scoring.done() and checks.count("/score") == 1
        frozen.set()
        await until(lambda: "Waiting up to" in caplog.text)
        monkeypatch.setattr(remote, "OUTAGE_SECONDS", 0)
        with pytest.raises(HostError, match="has not answered"):
            await scoring
        frozen.clear()


async def test_a_service_with_no_device_left_stops_its_clients():
    class Failed(FakeScorer):
        async def score(self, problem, completion, depth="grade"):
            self.device_states = lambda: {"cpu": "out of service"}
            raise HostError("No scoring device is left in service.")

    async with serving(Failed()) as http, client(http) as scorer:
        with pytest.raises(HostError, match="No scoring device is left"):
            await scorer.score(PROBLEM, fresh())
        assert (await http.get("/health")).status_code == 503
        with pytest.raises(HostError, match="No device is left"):
            await client(http).__aenter__()


async def test_a_proxys_redirects_are_followed_only_on_its_own_host(monkeypatch):
    monkeypatch.setenv("KERNELBENCH_ENV_MODAL_KEY", "wk-test")
    keys, target = [], ["/health"]

    def add_routes(app):
        @app.get("/proxy/health")
        def later(request: Request):
            keys.append(request.headers.get("Modal-Key"))
            return RedirectResponse(target[0], 303)

    async with serving(add_routes=add_routes, behind_proxy=True) as http, serving() as elsewhere:
        settings = ScoringSettings(scorer=f"{http.base_url}/proxy")
        async with open_scorer(settings) as scorer:
            assert (scorer.device.name, keys) == ("Fake CPU", ["wk-test"])
        target[0] = f"{elsewhere.base_url}/health"
        with pytest.raises(HostError, match="303"):
            await open_scorer(settings).__aenter__()
