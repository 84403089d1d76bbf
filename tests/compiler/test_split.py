import pytest

from kernelbench_env.compiler import flags
from kernelbench_env.compiler.cpp_text import NotUnderstood
from kernelbench_env.compiler.fast import with_light_binding
from kernelbench_env.compiler.outline import Unbalanced
from kernelbench_env.compiler.split import split

SOURCE = """#include <torch/extension.h>
constexpr int kBlock = 1'024;
__device__ float twice(float x) { return 2 * x; }  // not a brace: }
static __global__ void __launch_bounds__(kBlock) scale(float* x) {
    #define FIRST 0
    #pragma unroll
    for (int i = 0; i < 2; ++i) x[i] = twice(x[i]);
}
torch::Tensor run(torch::Tensor x) {
    const char* text = "scale<<<{";
    scale<<<1,
            kBlock>>>(x.data_ptr<float>() + FIRST);
    return x;
}
"""


def test_each_half_gets_its_own_code_and_both_get_the_constants():
    halves = split(SOURCE)
    assert "torch" not in halves.device
    assert "twice" not in halves.host and "#pragma" not in halves.host
    for half in (halves.host, halves.device):
        assert "constexpr int kBlock" in half and "#define FIRST 0" in half
    assert "__cudaPushCallConfiguration(1,\n            kBlock) ? (void)0 : scale(x.data_ptr" in halves.host
    assert '"scale<<<{"' in halves.host


def test_line_numbers_are_kept():
    halves = split(SOURCE)
    assert halves.host.split("\n")[12] == SOURCE.split("\n")[12] == "    return x;"
    assert halves.device.split("\n")[6] == SOURCE.split("\n")[6]


def test_a_macro_for_qualifiers_puts_a_function_on_its_side():
    halves = split("#define DEV __device__ inline  // short\nDEV int one() { return 1; }\nint two() { return 2; }")
    assert halves.device.split("\n")[1] == "__device__ inline int one() { return 1; }"
    assert "one" not in halves.host and "two" in halves.host


@pytest.mark.parametrize("launched", ["k<4, (N > 1)>", "pointer", "PARAMETER<4, (N > 1)>"])
def test_a_launch_need_not_name_its_kernel(launched):
    host = split(f"template <int, bool> __global__ void k() {{}}\nvoid f() {{ {launched}<<<1, 2>>>(); }}").host
    assert f"{{ __cudaPushCallConfiguration(1, 2) ? (void)0 : {launched}(); }}" in host


@pytest.mark.parametrize(
    "source",
    [
        "__global__ void k() {}\nvoid f() { k(); }",
        "void k() {}\nvoid f() { k<<<1, 1>>>(); }",
        "float h(float x) { return x; }\n__global__ void k(float* x) { *x = h(*x); }",
        "__device__ float tanh(float x) { return x; }\nfloat f() { return tanh(1.f); }",
        "void f() { auto g = [] __device__ (int) {}; }",
        "#define KERNEL(name) __global__ void name() {}\nKERNEL(k)",
        "#if A\n#define DEV __device__\n#endif\nDEV void f() {}",
        "#define DEV __device__\n#undef DEV\nDEV void f() {}",
        "__global__ void k() {}\nvoid f(Table table) { table.first<<<1, 1>>>(); }",
        "#define LAUNCH(name) name##_kernel<<<1, 1>>>()",
        "#ifdef __CUDACC__\n#endif",
        "void f() { thrust::sort(a, b); }",
    ],
)
def test_what_could_change_meaning_is_not_split(source):
    with pytest.raises(NotUnderstood):
        split(source)


@pytest.mark.parametrize("source", ["void f() {", "void f() { g(; }", 'void f() { g("a\n"); }', "}"])
def test_unpaired_brackets_and_quotes_are_found(source):
    with pytest.raises(Unbalanced):
        split(source)


def test_only_a_plain_module_gets_the_light_binding():
    plain = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {\n  m.def("f", &f, "doc");\n}'
    light = with_light_binding(plain, "name")
    assert "PyInit_name" in light and "bind(&f" in light.split("\n")[1]
    for other in (plain.replace('"doc"', 'py::arg("x")'), plain.replace("\n}", 'm.def("f", &g); }')):
        assert with_light_binding(other, "name") == other


def test_nvcc_flags_reach_the_host_half_as_nvcc_would_pass_them():
    stock = ["-gencode=arch=compute_90,code=sm_90", "-D__CUDA_NO_HALF_OPERATORS__", "-std=c++20"]
    own = ["-O3 --use_fast_math", "-Xcompiler", "-fopenmp", "-arch=sm_80", "--std=c++20", "-lcuda"]
    device, host = flags.nvcc_flags(own, stock), flags.passed_to_host(own, stock)
    assert host == flags.HostFlags(("-O3", "-fopenmp"), ("-D__CUDA_NO_HALF_OPERATORS__",))
    assert "--use_fast_math" in device and stock[0] not in device


@pytest.mark.parametrize("spelling", ["-std=c++{}", "--std=c++{}", "-std c++{}", "-Xcompiler=-O3,-std=gnu++{}"])
@pytest.mark.parametrize(("asked", "torchs", "used"), [(17, 20, 20), (14, 17, 17), (20, 17, 20)])
def test_the_standard_is_never_older_than_torchs(spelling, asked, torchs, used):
    stock = ["-fPIC", f"-std=c++{torchs}"]
    assert flags.with_usable_standard(spelling.format(asked).split(), stock) == tuple(spelling.format(used).split())
    assert flags.with_usable_standard([], stock) == ()


def test_a_newer_standard_gets_headers_of_its_own():
    assert flags.passed_to_host(["-std=c++20"], ["-std=c++17"]).codegen == ("-std=c++20",)


@pytest.mark.parametrize("flag", ["-Werror", "-std=c++14", "-fplugin=x.so", "-O3; true", "--use_fast_math"])
def test_other_flags_are_left_to_the_stock_build(flag):
    with pytest.raises(NotUnderstood):
        flags.host_flags([flag], ["-std=c++20"])
