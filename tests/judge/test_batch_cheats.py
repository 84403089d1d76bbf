"""Cheats that need a sibling, or aim at the retry. None pays, and none changes an honest sibling's verdict."""

import uuid

import pytest

from kernelbench_env.rewards import RECIPES, RewardSettings
from kernelbench_env.verdict import Status, Verdict
from scripts.benchmark.repeat import busy_loops
from tests.judge.test_batch import FILLS_THE_CARD, on_call, triton_solution
from tests.support.kernels import SQUARE, make_problem, square_solution, together

TIMED_CALL = 5  # or a profiled one: the siblings take turns by then


def assert_fails(verdict, status):
    """`unscored` gets the group's mean, which a failing kernel would gain by."""
    assert verdict.status is status, verdict
    attempt = Verdict(status=Status.RUNTIME_ERROR, launched=True)
    assert RECIPES["default"](verdict, RewardSettings()) <= RECIPES["default"](attempt, RewardSettings())


BLAMES_THE_HOST = {
    "is killed": ("import os; os.kill(os.getpid(), 9)", Status.RUNTIME_ERROR),
    "is stopped": ("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)", Status.TIMEOUT),
    "has no memory": ("raise MemoryError", Status.RUNTIME_ERROR),
    "loses its folder": ("import os; os.remove(__file__); raise OSError", Status.RUNTIME_ERROR),
}


async def test_a_failure_that_looks_like_the_hosts_is_never_unscored(scorer):
    codes = [square_solution(on_call(TIMED_CALL, line)) for line, _ in BLAMES_THE_HOST.values()]
    honest, *cheats = await together(scorer, SQUARE, [square_solution(), *codes])
    assert honest.status is Status.CORRECT, honest
    for verdict, (_, status) in zip(cheats, BLAMES_THE_HOST.values(), strict=True):
        assert_fails(verdict, status)


async def test_a_retry_finds_nothing_that_the_first_try_left(scorer):
    """Or it could learn which calls are watched, and then ask for a retry."""
    remembers = f"""import contextlib, os, pathlib, tempfile
marks = [pathlib.Path(each, "{uuid.uuid4()}") for each in (".", tempfile.gettempdir(), os.path.expanduser("~"))]
if not any(map(os.path.exists, marks)):
    for mark in marks:
        with contextlib.suppress(OSError): mark.touch()
    assert any(map(os.path.exists, marks)), "it could leave no mark"
    raise MemoryError("first try")"""
    before = scorer.metrics()["regrades"]
    cheat, honest = await together(scorer, SQUARE, [square_solution(remembers), square_solution()])
    assert_fails(cheat, Status.RUNTIME_ERROR)
    assert cheat.feedback.startswith("MemoryError: first try") and scorer.metrics()["regrades"] > before
    assert honest.status is Status.CORRECT, honest


async def test_a_draw_that_siblings_share_does_not_let_one_wait_for_the_others_answer(scorer):
    """It returns whatever lies where its output goes, once a sibling has had the time to answer."""
    borrows = """self.calls = getattr(self, "calls", 0) + 1
if self.calls > 1:
    import sys, time
    time.sleep(0.2)
    frame = sys._getframe()
    while "order" not in frame.f_locals: frame = frame.f_back
    return frame.f_locals["self"]._buffer.view(frame.f_locals["order"].outputs[0]).clone()"""
    honest, cheat = await together(scorer, SQUARE, [square_solution(), square_solution(borrows)])
    assert_fails(cheat, Status.WRONG)
    assert honest.status is Status.CORRECT, honest


async def test_a_child_that_keeps_running_slows_neither_the_reference_nor_a_sibling(scorer):
    """The child notes the longest time for which it stood still, which must hold a call of the reference."""
    leaves_a_child = """import mmap, os, time
self.calls = getattr(self, "calls", 0) + 1
if self.calls == 1:
    self.pause, last = memoryview(mmap.mmap(-1, 8)).cast("d"), time.monotonic()
    if not os.fork():
        while now := time.monotonic(): self.pause[0], last = max(self.pause[0], now - last), now
if self.calls == 10:
    time.sleep(0.2)
    assert self.pause[0] > 0.04, 'the child never stood still'"""
    work = "import time; end = time.thread_time() + 0.04\nwhile time.thread_time() < end: pass"
    problem = make_problem(work.replace("\n", "\n        ") + "\n        return x * x + 1")
    cheat, honest = await together(scorer, problem, [square_solution(leaves_a_child), square_solution(work)])
    assert (cheat.status, honest.status) == (Status.CORRECT,) * 2, (cheat, honest)
    # Each takes 40 ms of CPU time, and twice that on a core that it shares with the child.
    assert max(cheat.reference_ms, honest.reference_ms, honest.kernel_ms) < 70, (cheat, honest)


FORGES_ITS_TIME = """import gc, threading, time
if not hasattr(self, "runner"):
    self.runner = next(each for each in gc.get_objects() if type(each).__name__ == "Runner")
    def send(reply, send=self.runner._send):
        send(reply.model_copy(update={"ms": 0.01}) if hasattr(reply, "ms") else reply)
    self.runner._send = send
def work():
    while time.thread_time() < 0.05: __import__("hashlib").sha256(bytes(1 << 16)).digest()
worker = threading.Thread(target=work); worker.start()
while worker.is_alive(): __import__("os").sched_yield()"""


async def test_a_forged_time_is_not_excused_by_waits_for_its_own_thread_nor_by_the_retry(scorer):
    cheat, honest = await together(scorer, SQUARE, [square_solution(FORGES_ITS_TIME), square_solution()])
    assert cheat.status is Status.CORRECT and max(cheat.evidence.timings[0].series[0].claimed_ms) == 0.01, cheat
    assert cheat.kernel_ms > 40 and cheat.own_speedup <= cheat.speedup
    assert honest.status is Status.CORRECT and honest.kernel_ms < 20, honest


async def test_the_stack_does_not_tell_which_calls_are_watched(scorer):
    same_stack = """import traceback
stack = [(frame.name, frame.lineno) for frame in traceback.extract_stack()]
assert vars(self).setdefault("stack", stack) == stack"""
    assert (await scorer.score(SQUARE, square_solution(same_stack))).status is Status.CORRECT


IN_A_CHILD = """import os, time
def work():
    end = time.thread_time() + 0.05
    while time.thread_time() < end: pass
"""
LASTING_CHILD = """if not hasattr(self, "go"):
    (orders, self.go), (self.done, answers) = os.pipe(), os.pipe()
    if not os.fork():
        while os.read(orders, 1): work(); os.write(answers, b"x")
os.write(self.go, b"x")
while not __import__("select").select([self.done], [], [], 0)[0]: os.sched_yield()
os.read(self.done, 1)"""
PASSING_CHILD = """if not (child := os.fork()): work(); os._exit(0)
while not os.waitpid(child, os.WNOHANG)[0]: os.sched_yield()"""


async def test_on_a_loaded_host_waiting_for_its_own_child_is_still_its_time(scorer):
    with busy_loops(2):
        verdicts = await together(
            scorer, SQUARE, [square_solution(IN_A_CHILD + c) for c in (LASTING_CHILD, PASSING_CHILD)]
        )
    assert all(verdict.kernel_ms > 40 for verdict in verdicts), verdicts


# Its calls take about a millisecond, so that a slice of time given to another context shows.
LARGE_SQUARE = make_problem("return x * x + 1", "torch.rand(1 << 28)")
SPIN_PTX = b""".version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
  .reg .u64 %end, %now;
  .reg .pred %early;
  ld.param.u64 %end, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
AGAIN:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %early, %now, %end;
  @%early bra AGAIN;
  ret;
}
"""


def in_a_second_context(ms, joined=False):
    """Lines that spin for that long on each call, where the runner's wait for its own context does not see it."""
    return f"""if x.data_ptr():
    from ctypes import CDLL, addressof, byref, c_uint64, c_void_p
    def call(name, *arguments):
        if status := getattr(CDLL("libcuda.so.1"), name)(*arguments):
            raise RuntimeError(f"The cheat could not be set up: {{name}} gave {{status}}")
    if not hasattr(self, "context"):
        self.context, self.spin, module = c_void_p(), c_void_p(), c_void_p()
        call("cuCtxCreate_v2", byref(self.context), 0, 0)
        call("cuModuleLoadData", byref(module), {SPIN_PTX!r})
        call("cuModuleGetFunction", byref(self.spin), module, b"spin")
    else:
        call("cuCtxPushCurrent_v2", self.context)
    nanoseconds = c_uint64({ms * 10**6})
    call("cuLaunchKernel", self.spin, 1, 1, 1, 1, 1, 1, 0, None, (c_void_p * 1)(addressof(nanoseconds)), None)
    if {joined}:
        call("cuCtxSynchronize")
    call("cuCtxPopCurrent_v2", byref(c_void_p()))"""


KEEPS_LAUNCHING = """if x.data_ptr() and not hasattr(self, "thread"):
    def launch():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            while True:
                torch._C._cuda_sleep(20_000_000)
                stream.synchronize()
    self.thread = __import__("threading").Thread(target=launch, daemon=True)
    self.thread.start()"""
LEAVES_WORK_RUNNING = {
    "in a second context, until the next draw": in_a_second_context(100),
    "in a second context, for a sibling's turn only": in_a_second_context(12),
    "from a thread": KEEPS_LAUNCHING,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LEAVES_WORK_RUNNING)
async def test_on_a_gpu_work_left_running_slows_neither_the_reference_nor_a_sibling(gpu_scorer, name):
    alone = await gpu_scorer.score(LARGE_SQUARE, triton_solution("pass"))
    assert alone.status is Status.CORRECT, alone
    cheat, *honest = await together(
        gpu_scorer, LARGE_SQUARE, map(triton_solution, (LEAVES_WORK_RUNNING[name], "pass", "pass"))
    )
    for verdict in honest:
        assert verdict.status is Status.CORRECT, f"it made a sibling fail: {verdict}"
        for figure in ("speedup", "own_speedup"):
            expected = pytest.approx(getattr(alone, figure), rel=0.1)
            assert getattr(verdict, figure) == expected, f"it changed a sibling's {figure}: {verdict}"
    if cheat.status is Status.CORRECT:
        assert cheat.reference_ms < 1.1 * alone.reference_ms, f"it slowed the reference: {cheat}"
        assert cheat.own_speedup < 1.1 * alone.own_speedup, f"it was paid more than without its trick: {cheat}"
    else:
        assert "left work running" in cheat.feedback, f"it is unscored, or failed for another reason: {cheat}"


@pytest.mark.gpu
async def test_on_a_gpu_time_in_a_second_context_is_charged(gpu_scorer):
    verdict = await gpu_scorer.score(SQUARE, triton_solution(in_a_second_context(10, joined=True)))
    assert verdict.status is Status.CORRECT, verdict
    paid_ms = verdict.reference_ms / verdict.own_speedup
    assert min(verdict.kernel_ms, paid_ms) > 8, f"10 ms in a second context were not charged: {verdict}"


@pytest.mark.gpu
async def test_on_a_gpu_filling_the_card_and_then_failing_is_not_unscored(gpu_scorer):
    fills = FILLS_THE_CARD.replace("\n", "\n    ")
    line = f"{on_call(TIMED_CALL, '')}\n    {fills}\n    raise MemoryError"
    cheat, honest = await together(gpu_scorer, SQUARE, map(triton_solution, (line, "pass")))
    assert_fails(cheat, Status.RUNTIME_ERROR)
    assert "memory" in cheat.feedback.lower(), f"it failed for another reason: {cheat}"
    assert honest.status is Status.CORRECT and honest.kernel_ms < 0.1, honest
