"""The real nvcc path. Building and importing need no GPU."""

from pathlib import Path

import pytest
import torch

from kernelbench_env.compiler.builder import BuildFailure, Built
from kernelbench_env.compiler.request import inline_request, load_built

FEATURES = Path(__file__).with_name("many_features.cu").read_text()
TUNED = Path(__file__).with_name("tuned_kernel.cu").read_text()
DECLARATIONS = "torch::Tensor run(torch::Tensor x); int blocks(int n);"
PLAIN = """
__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
torch::Tensor run(torch::Tensor x) {
    twice<<<1, 32>>>(x.data_ptr<float>());
    return x;
}
"""


@pytest.fixture
async def builder(builder):
    if builder.toolchain.cuda is None:
        pytest.skip(builder.toolchain.cuda_problem)
    await builder.start(cuda=True)
    return builder


@pytest.fixture
async def features(builder):
    request = inline_request("a", DECLARATIONS, FEATURES, functions=["run", "blocks"], extra_cuda_cflags=["-O3"])
    built = await builder.build(request, timeout=600)
    assert isinstance(built, Built), built
    return built, load_built(request, built.path, built.module_name)


async def test_templates_namespaces_and_macros_take_the_fast_path(features):
    built, module = features
    assert built.fast and any("cudaLaunchKernel" in name for name in built.imports)
    assert module.blocks(257) == 2
    with pytest.raises(RuntimeError, match="x must be on the GPU"):
        module.run(torch.ones(3))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
async def test_the_split_kernels_compute_the_right_values(features, dtype):
    x = torch.arange(300, device="cuda", dtype=dtype)
    assert torch.equal(features[1].run(x), 2 * x + 3)


@pytest.fixture
async def tuned(builder):
    """Its library is loaded only where there is a CUDA driver."""
    request = inline_request(
        "a",
        "",
        TUNED,
        extra_cflags=["-O3", "-std=c++17"],
        extra_cuda_cflags=["-O3", "-std=c++17", "-Xptxas", "-v"],
        extra_ldflags=["-lcuda"],
        extra_include_paths=["/no/such/toolkit/include"],
    )
    built = await builder.build(request, timeout=600)
    assert isinstance(built, Built), built
    return request, built


async def test_the_habits_of_tuned_kernels_take_the_fast_path(tuned):
    _, built = tuned
    library = built.path.read_bytes()
    assert built.fast and b"kbe_unnamed" in library  # which only the split puts there
    assert "cuDriverGetVersion" in built.imports and b"libcuda.so.1" in library


@pytest.mark.gpu
async def test_the_tuned_kernel_computes_the_right_values(tuned):
    request, built = tuned
    x = torch.arange(32, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(load_built(request, built.path, built.module_name).run(x.clone()), x + 15)


async def test_what_cannot_be_split_is_compiled_whole_with_its_include_paths(builder):
    folder = Path(torch.__file__).parent / "include/c10/macros"
    source = f"#include <Export.h>\n#ifndef __CUDACC__\n#error This is not nvcc.\n#endif\n{PLAIN}"
    request = inline_request(
        "a", "torch::Tensor run(torch::Tensor x);", source, functions="run", extra_include_paths=[folder]
    )
    built = await builder.build(request, timeout=600)
    assert isinstance(built, Built) and built.fast, built
    assert callable(load_built(request, built.path, built.module_name).run)


async def test_nvcc_judges_a_flag_that_we_do_not_know(builder):
    failure = await builder.build(inline_request("a", "", PLAIN, extra_cuda_cflags=["--no-such-flag"]), timeout=600)
    assert isinstance(failure, BuildFailure) and failure.fast and "--no-such-flag" in failure.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threadIdx.x", "blockIdx.w", "line 2: error: "),
        ("*= 2", "*= factor", 'line 2: error: identifier "factor" is undefined'),
        ("*= 2;", "= __float2half(1) + __float2half(2);", "line 2: error: no operator"),
        ("<float>", "<double>", "line 4: error: cannot convert 'double*' to 'float*'"),
        ("return x;\n}", "return x;", "line 3: error: this '{' is never closed"),
        ("run(torch::Tensor x)", "run(const torch::Tensor& x)", "error: undefined symbol: run"),
        ("torch::Tensor run", "static torch::Tensor run", "error: undefined symbol: run"),
    ],
)
async def test_broken_code_fails_on_the_fast_path(builder, old, new, message):
    code = PLAIN.replace(old, new)
    request = inline_request("a", "torch::Tensor run(torch::Tensor x);", code, functions="run")
    failure = await builder.build(request, timeout=600, source=f'source = """{code}"""')
    assert isinstance(failure, BuildFailure) and failure.fast
    assert failure.message.startswith(message)


async def test_operators_registered_in_the_cuda_source_take_the_fast_path(builder):
    source = f'#include <torch/library.h>\n{PLAIN}\nTORCH_LIBRARY(in_cuda, m) {{ m.def("run", &run); }}'
    request = inline_request("a", "", source, is_python_module=False)
    built = await builder.build(request, timeout=600)
    assert isinstance(built, Built) and built.fast, built
    load_built(request, built.path, built.module_name)
    assert "Tensor" in str(torch.ops.in_cuda.run.default._schema)


async def test_a_function_that_cpp_sources_does_not_declare_is_an_error(builder):
    failure = await builder.build(inline_request("a", "", PLAIN, functions="run"), timeout=600)
    assert isinstance(failure, BuildFailure) and "'run' was not declared" in failure.message
