"""KernelGYM's routes, used as its reward client uses them: submit, poll, then fetch."""

import asyncio

import httpx
import pytest

from kernelbench_env.integrations import kernelgym
from kernelbench_env.problems import load_problem
from kernelbench_env.settings import Config, EnvSettings
from kernelbench_env.system.resources import data_folder
from kernelbench_env.verdict import Hotspot, Status, Verdict
from tests.scorers.contract import until
from tests.scorers.test_service_rules import client, serving
from tests.support.fake_scorer import FakeScorer

RELU = load_problem("starter/relu").source


def gym(scorer=None, **options):
    scorer, config = scorer or FakeScorer(), Config(EnvSettings(), ())
    return serving(scorer, add_routes=lambda app: kernelgym.mount(app, scorer, config), **options)


def task(code, name="task", **more):
    ignored = {"backend": "triton", "num_perf_trials": 100, "timeout": 600, "is_valid": None}
    return {"task_id": name, "reference_code": RELU, "kernel_code": code} | ignored | more


async def evaluate(http, code, name="task", **more):
    answered = (await http.post("/evaluate", json=task(code, name, **more), timeout=600)).raise_for_status().json()
    status = (await http.get(f"/status/{name}")).json()
    assert (status["status"], status["error_message"]) == (answered["status"], answered["error_message"])
    assert (await http.get(f"/results/{name}")).json() == answered
    return answered


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("correct 2", ("completed", True, True, False, 2, None)),
        ("wrong", ("completed", True, False, False, 0, "CORRECTNESS_ERROR")),
        ("no_code", ("completed", False, False, False, 0, "VALIDATION_ERROR")),
        ("compile_error", ("completed", False, False, False, 0, "COMPILATION_ERROR")),
        ("runtime_error", ("completed", True, False, False, 0, "RUNTIME_ERROR")),
        ("timeout", ("completed", True, False, False, 0, "TIMEOUT_ERROR")),
        ("no_kernel", ("completed", True, False, True, 0, "CORRECTNESS_ERROR")),
        ("cheated", ("completed", True, False, True, 0, "CORRECTNESS_ERROR")),
        ("unscored", ("failed", None, None, None, None, "SYSTEM_ERROR")),
        ("no_device", ("failed", None, None, None, None, "SYSTEM_ERROR")),
    ],
)
async def test_only_our_own_failures_fail_the_task(code, expected):
    async with gym() as http:
        result = await evaluate(http, code)
    fields = ("status", "compiled", "correctness", "decoy_kernel", "speedup", "error_code")
    assert tuple(result[field] for field in fields) == expected


async def test_coverage_is_the_own_share():
    async def score(problem, completion, depth="grade"):
        left = (Hotspot(name="aten::mm", share=0.75),)
        times = {"speedup": 1, "kernel_ms": 2, "reference_ms": 2}
        return Verdict(status=Status.CORRECT, own_share=0.25, own_speedup=1, left_to_torch=left, **times)

    scorer = FakeScorer()
    scorer.score = score
    async with gym(scorer) as http:
        found = (await evaluate(http, "any"))["metadata"]
    assert found["custom_kernel_cuda_time_in_profiling_us"] == 500
    assert found["total_kernel_run_time_in_profiling_us"] == 2000
    assert (found["num_custom_kernels"], found["num_total_kernels"]) == (1, 2)


async def test_a_real_kernel_is_graded_under_another_class_name(scorer):
    solution = (data_folder("prompts") / "examples/cpp/solution.py").read_text().replace("ModelNew", "AddNew")
    problem = (data_folder("prompts") / "examples/cpp/problem.py").read_text().replace("Model", "Add")
    async with gym(scorer) as http:
        result = await evaluate(http, solution, reference_code=problem, entry_point="Add")
    assert result["correctness"], result
    assert result["speedup"] == pytest.approx(result["reference_runtime"] / result["kernel_runtime"])
    assert result["metadata"]["custom_kernel_cuda_time_in_profiling_us"] > 0


async def test_a_task_outlives_its_request_and_keeps_its_place_in_the_queue():
    scorer, release = FakeScorer(), asyncio.Event()
    plain = scorer.score

    async def score(problem, completion, depth="grade"):
        scorer.scoring += 1
        await release.wait()
        return await plain(problem, completion)

    scorer.score = score
    async with gym(scorer, max_queue=1) as http:
        request = asyncio.create_task(http.post("/evaluate", json=task("correct")))
        await until(lambda: scorer.scoring)
        request.cancel()
        await asyncio.wait([request])
        assert (await http.get("/status/task")).json()["status"] == "processing"
        for route in ("/evaluate", "/score"):
            assert (await http.post(route, json=task("wrong", "other"))).status_code == 429
        release.set()
        while (await http.get("/health")).json()["active_tasks"]:
            await asyncio.sleep(0.01)
        assert (await http.get("/results/task")).json()["correctness"]
        assert not (await evaluate(http, "wrong"))["correctness"]


async def test_the_oldest_results_make_way(monkeypatch):
    monkeypatch.setattr(kernelgym, "KEPT_RESULTS", 2)
    async with gym() as http:
        for name in ("a", "b", "a", "c/1"):
            await evaluate(http, "wrong", name)
        assert [(await http.get(f"/results/{name}")).status_code for name in ("a", "b", "c/1")] == [200, 404, 200]


async def test_bad_requests_are_refused_and_take_no_place():
    async with gym(max_queue=1) as http:
        for change in ({"task_id": ""}, {"reference_code": None}, {"entry_point": "a b"}, {"workflow": "other"}):
            response = await http.post("/evaluate", json=task("correct") | change)
            assert response.status_code == 422 and next(iter(change)) in response.text
        result = await evaluate(http, "correct", reference_backend="torch_compile")
        assert result["status"] == "failed" and "--env.baseline compile" in result["error_message"]


async def test_the_token_can_go_in_the_url():
    async with gym(token="se:cret") as http:
        for userinfo, status in (("", 401), ("any:wrong@", 401), ("any:se%3Acret@", 200)):
            async with httpx.AsyncClient(trust_env=False) as plain:
                url = f"http://{userinfo}127.0.0.1:{http.base_url.port}"
                assert (await plain.post(f"{url}/evaluate", json=task("wrong"))).status_code == status
                assert (await plain.get(f"{url}/results/task")).status_code == status
        assert (await http.get("/health", headers={"Authorization": b"Basic \xe9"})).status_code == 401


async def test_both_kinds_of_client_read_the_health():
    async with gym() as http, client(http) as ours:
        assert (await http.get("/health")).json()["status"] == "healthy"
        assert ours.device == FakeScorer.device
