"""Triton kernels are compiled for the GPU without one."""

import io
import os
import zipfile

import pytest

from kernelbench_env.compiler.builder import Builder
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine import preparation
from kernelbench_env.engine.machine import ForkServer
from kernelbench_env.engine.preparation import Preparer, Submission
from kernelbench_env.harness.messages import COMPILED_ARCHIVE, PROBE_SOURCE
from kernelbench_env.judge.runners import Rejected
from kernelbench_env.languages import BUNDLED
from kernelbench_env.runner.dry_run import pack_caches
from kernelbench_env.verdict import Status
from tests.support.kernels import MATMUL, SQUARE, TUNED_MATMUL

pytest.importorskip("triton")
GOOD = BUNDLED["triton"].canary()[1]
BROKEN = GOOD.replace("arange(0, 256)", "arange(0, 250)")


@pytest.fixture(scope="module")
async def prepare(cache_dir):
    builder, server = Builder(cache_dir, capability="9.0", workers=1, cache_bytes=10**10), ForkServer(BUNDLED["triton"])
    await builder.build_library(PROBE_SOURCE)

    async def prepare(code, problem=SQUARE, wanted=".cubin", depth="grade", **settings):
        submission = Submission(problem, code, depth)
        await Preparer(ScoringSettings(**settings), builder, lambda: server.socket, 1).prepare(submission)
        names = zipfile.ZipFile(io.BytesIO(submission.compiled)).namelist() if submission.compiled else []
        return [name for name in names if wanted in name]

    yield prepare
    server.close()


async def test_every_autotuning_configuration_is_compiled(prepare):
    tuned = "@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])\n@triton.jit"
    guarded = "assert x.is_cuda and x.device.type == 'cuda'; y = torch.empty(x.shape, device='cuda')"
    assert len(await prepare(GOOD.replace("@triton.jit", tuned).replace("y = torch.empty_like(x)", guarded))) == 2


async def test_an_import_that_may_need_the_gpu_fails_only_the_compile_tool(prepare):
    code = f"{GOOD}table = torch.ones(8, device='cuda')"
    assert await prepare(code) == []
    with pytest.raises(Rejected) as caught:
        await prepare(code, depth="compile")
    assert caught.value.status is Status.RUNTIME_ERROR and "without the GPU" in caught.value.feedback


async def test_intermediate_code_goes_to_the_device_only_if_the_submission_may_read_it(prepare):
    reads = GOOD.replace("square_plus_one[", "kernel = square_plus_one[").replace("return y", "kernel.asm['ptx']")
    assert [len(await prepare(code, wanted=".ptx")) for code in (GOOD, reads)] == [0, 1]


async def test_a_hopeless_configuration_is_dropped_and_the_rest_are_compiled(prepare):
    names = await prepare(TUNED_MATMUL.format(tiles=[(32, 32, 32), (256, 1024, 128), (32, 64, 32)]), MATMUL, "")
    assert [sum(part in name for name in names) for part in (".cubin", "dropped-")] == [2, 1]


async def test_no_configuration_is_dropped_for_one_that_the_device_could_not_launch(prepare):
    # The hook stands for a slow compile, in the process that has a limit on its time.
    hook = "from resource import *\ndef slow(args):\n    while args['M'] == 32 and 10 in getrlimit(RLIMIT_CPU): pass\n"
    tuned = TUNED_MATMUL.format(tiles=[(64, 64, 256), (32, 32, 32)])
    names = await prepare(hook + tuned.replace("K=k))", "K=k), num_warps=8, num_stages=4, pre_hook=slow)"), MATMUL, "")
    assert [sum(part in name for name in names) for part in (".cubin", "dropped-")] == [2, 0]


async def test_a_configuration_that_is_short_of_registers_is_not_compiled_again(prepare):
    # The hook runs in the scout itself, once the configurations have been tried side by side.
    hook = """import triton.backends.nvidia.compiler as backend
from resource import *
def no_more(args):
    if 10 not in getrlimit(RLIMIT_CPU): backend.CUDABackend.make_cubin = None
"""
    tuned = TUNED_MATMUL.format(tiles=[(32, 32, 32), (64, 256, 32)])
    tuned = tuned.replace("K=k))", "K=k), maxnreg=64 if n > 32 else None, pre_hook=no_more)")
    names = await prepare(hook + tuned, MATMUL, "")
    assert [sum(part in name for name in names) for part in (".cubin", "refused-")] == [1, 1]


async def test_an_error_in_an_autotuned_kernel_is_still_reported(prepare):
    with pytest.raises(Rejected, match="power of 2"):
        await prepare(TUNED_MATMUL.format(tiles=[(32, 32, 32), (32, 48, 32)]), MATMUL)


@pytest.mark.gpu
async def test_oversized_tiles_do_not_cost_a_kernel_its_verdict(gpu_scorer):
    fitting = [(64, 64, 32), (128, 64, 32), (64, 128, 32), (128, 128, 32), (128, 256, 32), (128, 128, 64), (32, 64, 64)]
    oversized = [(256, 1024, 128), (512, 512, 128), (256, 256, 128)]
    verdict = await gpu_scorer.score(MATMUL, TUNED_MATMUL.format(tiles=oversized + fitting))
    print(verdict.stage_seconds)
    assert verdict.status is Status.CORRECT, verdict.feedback


async def test_a_compile_error_needs_no_turn_on_the_device(prepare):
    with pytest.raises(Rejected, match="power of 2") as rejected:
        await prepare(BROKEN)
    assert rejected.value.status is Status.COMPILE_ERROR


async def test_code_that_needs_real_data_is_left_to_the_device(prepare):
    assert await prepare(GOOD.replace("y = torch.empty_like(x)", "y = x.new_empty(x.argmax().item())")) == []


TIMING = "event = torch.cuda.Event(enable_timing=True); event.record(); event.synchronize(); event.elapsed_time(event)"
GUESSED = [
    "x.sum().item()",
    "float(x[0])",
    "torch.cuda.get_device_name()",
    "x[:4].tolist()",
    "x[:4].cpu().numpy()",
    "assert torch.cuda.get_device_properties(x.device).multi_processor_count == 132",
    "with torch.autocast('cuda', torch.bfloat16): x.neg()",
    TIMING,
]
KNOWN = [
    "torch.cuda.synchronize()",
    "assert torch.tensor(x.shape).prod().item() == x.numel()",
    "assert torch.cuda.get_device_capability(torch.cuda.current_device()) == (9, 0)",
    "with torch.cuda.device(x.device): torch.empty(4, device=torch.cuda.current_device())",
    "with torch.cuda.stream(side := torch.cuda.Stream()): side.wait_stream(torch.cuda.current_stream())",
]


def before_launch(line, code=GOOD):
    return code.replace("y = torch.empty_like(x)", f"{line}\n        y = torch.empty_like(x)")


@pytest.mark.parametrize("line", GUESSED + KNOWN)
async def test_a_question_for_the_device_does_not_end_a_dry_run(prepare, line):
    assert len(await prepare(before_launch(line))) == 1


@pytest.mark.parametrize("line", GUESSED)
async def test_an_error_that_follows_a_guess_is_left_to_the_device(prepare, line):
    assert await prepare(before_launch(line, BROKEN)) == []


async def test_an_error_that_follows_exact_answers_is_final(prepare):
    with pytest.raises(Rejected, match="power of 2"):
        await prepare(before_launch("\n        ".join(KNOWN), BROKEN))


BUILD = "torch.utils.cpp_extension.load_inline('scaled', f'static_assert({scale} != 1);')"


async def test_a_failed_build_is_final_unless_it_follows_a_guess(prepare):
    assert await prepare(before_launch(f"scale = x.sum().item(); {BUILD}")) == []
    with pytest.raises(Rejected, match="static assertion"):
        await prepare(before_launch(f"scale = 1.0; {BUILD}"))


async def test_a_build_that_follows_a_guess_is_still_made_ahead(prepare):
    build = "torch.utils.cpp_extension.load_inline('one', 'int one() { return 1; }', functions='one')"
    assert len(await prepare(before_launch(f"x.sum().item(); {build}"))) == 1


async def test_a_submission_may_ask_about_the_device_as_it_is_imported(prepare):
    asks = """
DEVICE = triton.runtime.driver.active.get_active_torch_device()
PROGRAMS = torch.cuda.get_device_properties(DEVICE).multi_processor_count
def wait(event: torch.cuda.Event | None): pass
"""
    assert len(await prepare(GOOD.replace("empty_like(x)", "empty(x.shape, device=DEVICE)") + asks)) == 1


async def test_a_recurrent_layer_does_not_end_a_dry_run(prepare):
    assert len(await prepare(before_launch("torch.nn.LSTM(4, 4, 6).cuda()(x.view(-1, 1, 4))"))) == 1


async def test_torch_compile_is_off_as_it_is_on_the_device(prepare):
    assert len(await prepare(before_launch("assert torch.compile(len) is len"))) == 1


async def test_a_submission_may_make_the_gpu_its_default_device(prepare):
    code = GOOD.replace("empty_like(x)", "empty(x.shape)") + "torch.set_default_device('cuda')"
    assert len(await prepare(code)) == 1


async def test_a_library_is_not_told_that_there_is_a_gpu(prepare):
    assert await prepare(before_launch("eval('torch.cuda.get_device_capability()')")) == []


async def test_what_was_compiled_before_a_long_loop_is_kept(prepare, monkeypatch):
    monkeypatch.setattr(preparation, "DRY_RUN_SECONDS", 2.0)
    assert len(await prepare(GOOD.replace("return y", "while True: y = y + 1"))) == 1


async def test_inductors_helpers_are_imported_before_a_submission_asks_for_them(prepare):
    helpers = "import sys\nhelpers = sys.modules['torch._inductor.runtime.triton_helpers']\n"
    assert len(await prepare(helpers + GOOD.replace("x * x + 1", "helpers.maximum(x, 0)"))) == 1


NEEDS_HALF = """import torch, triton, triton.language as tl

@triton.jit
def kernel(source):
    tl.static_assert(source.dtype.element_ty == tl.float16)

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4, 4).half())

    def forward(self, x):
        {source}
        kernel[(1,)](source)
"""


async def test_a_kernel_is_compiled_for_the_flags_that_the_device_will_have(prepare):
    source = "source = x.half() if torch.backends.cuda.matmul.allow_tf32 else x"
    assert len(await prepare(NEEDS_HALF.format(source=source))) == 1


@pytest.mark.parametrize("settings", [{"protocol": "kernelbench"}, {"precision": "fp32"}])
async def test_a_dry_run_has_tf32_products_off_where_the_device_does(prepare, settings):
    source = "source = x if torch.backends.cuda.matmul.allow_tf32 else x.half()"
    assert len(await prepare(NEEDS_HALF.format(source=source), **settings)) == 1


async def test_half_weights_stay_half_as_they_do_on_the_device(prepare):
    assert len(await prepare(NEEDS_HALF.format(source="source = self.weight"))) == 1


@pytest.mark.parametrize(
    ("value", "compiled"),
    [
        ("x.view(256, 256) @ x.view(256, 256)", 1),
        ("torch.nn.functional.linear(x.view(-1, 4), self.weight).relu()", 1),
        ("torch.nn.functional.conv2d(x.view(1, 1, 256, 256), weight=x[:9].view(1, 1, 3, 3))", 1),
        ("x.half().softmax(0)", 0),  # in fp32, so the kernel's assertion fails
        ("torch.mv(x.view(256, 256), x[:256])", 0),  # in half on the device, so an error here would be false
    ],
)
async def test_under_autocast_kernels_are_compiled_but_errors_are_left_to_the_device(prepare, value, compiled):
    assert len(await prepare(NEEDS_HALF.format(source=f"with torch.autocast('cuda'): source = {value}"))) == compiled


def test_an_archive_that_was_cut_short_is_not_handed_on(tmp_path, monkeypatch):
    (tmp_path / "cache/hash").mkdir(parents=True)
    (tmp_path / "cache/hash/kernel.cubin").touch()
    os.utime(tmp_path / "cache/hash/kernel.cubin", (0, 0))  # which a zip file cannot hold
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(ValueError, match="1980"):
        pack_caches([BUNDLED["triton"]], tmp_path)
    assert not (tmp_path / COMPILED_ARCHIVE).exists()
