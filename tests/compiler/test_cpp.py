import asyncio
import ctypes

import psutil
import pytest
import torch

from kernelbench_env.compiler.builder import Builder, BuildFailure, Built
from kernelbench_env.compiler.request import files_request, inline_request, load_built
from tests.support.processes import descendants

FUNCTIONS = """
torch::Tensor scale(const torch::Tensor& x, double by) {
    TORCH_CHECK(by > 0, "by must be positive");
    auto y = torch::empty(x.sizes(), x.options().dtype(torch::kFloat32));
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "scale", [&] {
        for (long i = 0; i < x.numel(); ++i) y.data_ptr<float>()[i] = by * x.data_ptr<scalar_t>()[i];
    });
    return y;
}
int total(int a, bool b, std::vector<int64_t> c, at::IntArrayRef d) { return a + b + c.at(0) + d[0]; }
std::vector<torch::Tensor> pair(torch::Tensor x, c10::optional<torch::Tensor> y) { return {x, y ? *y : x + 1}; }
void fill(torch::Tensor& x, float value) { x.fill_(value); }
"""
NAMES = ["scale", "total", "pair", "fill"]
# Each assertion takes g++ seconds to evaluate.
ENDLESS = """constexpr long spin(long n) {
    for (long i = 0; i < 1000; ++i) for (long j = 0; j < 1000; ++j) n += j;
    return n;
}
"""
ENDLESS += "".join(f"static_assert(spin({n}));\n" for n in range(2000))


async def loaded(builder, request):
    built = await builder.build(request, timeout=600)
    assert isinstance(built, Built), built
    return built, load_built(request, built.path, built.module_name)


def outcome(function, *args, **kwargs):
    try:
        return repr(function(*args, **kwargs))
    except Exception as error:
        return type(error), str(error).split("\n")[0]


def compilers():
    return descendants(lambda child: child.name() == "cc1plus")


async def test_the_light_binding_behaves_as_pybind11_does(builder):
    light, ours = await loaded(builder, inline_request("a", FUNCTIONS, functions=NAMES))
    needs_everything = "torch::nn::LinearOptions options(1, 1);"
    full, theirs = await loaded(builder, inline_request("a", FUNCTIONS + needs_everything, functions=NAMES))
    assert light.fast and full.fast
    assert b"Invoked with types" in light.path.read_bytes()
    assert "Tensor" in theirs.scale.__doc__ and "Tensor" not in ours.scale.__doc__  # so these are the two bindings

    x = torch.arange(3.0)
    assert torch.equal(ours.scale(x, 2), 2 * x)
    calls = [
        ("scale", x.double(), 1.5),
        ("scale", torch.nn.Parameter(x), torch.tensor(2.0)),
        ("scale", x, -1),
        ("scale", x.int(), 1),
        ("scale", None, 1),
        ("scale", x),
        ("total", 1, True, (2,), x.shape),
        ("total", 1, 0, [2], [3]),
        ("total", 1.0, True, [2], [3]),
        ("total", 2**40, True, [2], [3]),
        ("total", 1, True, [], [3]),
        ("pair", x, None),
        ("pair", x, x),
        ("fill", x.clone(), 3),
    ]
    for name, *args in calls:
        assert outcome(getattr(ours, name), *args) == outcome(getattr(theirs, name), *args), (name, args)
    assert outcome(ours.scale, x, by=2) == outcome(theirs.scale, x, by=2)


async def test_two_extensions_of_one_name_each_run_their_own_code(builder):
    source = 'int f() { return N; }\nPYBIND11_MODULE(same, m) { m.def("f", &f); }'
    modules = [(await loaded(builder, inline_request("same", source.replace("N;", f"{n};"))))[1] for n in (1, 2)]
    assert [module.f() for module in modules] == [1, 2]


async def test_the_submissions_optimisation_flags_apply(builder):
    source = "bool f() { int n = 3; return __builtin_constant_p(n); }"
    for flags, optimised in (([""], False), (["-O3"], True)):
        built, module = await loaded(builder, inline_request("a", source, functions="f", extra_cflags=flags))
        assert built.fast and module.f() is optimised


async def test_a_library_of_operators_is_registered(builder):
    source = 'int64_t f() { return 7; }\nTORCH_LIBRARY(build_test, m) { m.def("f", &f); }'
    built, path = await loaded(builder, inline_request("a", source, is_python_module=False))
    assert path == str(built.path) and torch.ops.build_test.f() == 7


async def test_identical_requests_build_once_whatever_their_names(builder, fresh):
    requests = [inline_request(name, fresh + "int f() { return 1; }", functions="f") for name in "abc"]
    results = await asyncio.gather(*(builder.build(request, timeout=600) for request in requests[:2]))
    results.append(await builder.build(requests[2], timeout=600))
    assert [result.cached for result in results] == [False, True, True]
    assert len({result.path for result in results}) == 1
    assert results[0].cpu_seconds > 0 and builder.metrics()["build/cache_hit_share"] > 0


async def test_an_error_has_each_submissions_own_line_even_from_the_cache(builder, fresh):
    code = fresh + "int f() {\n    return misspelt_total;\n}"
    for blank_lines in (0, 5):
        python = "\n" * blank_lines + f'source = """{code}"""'
        failure = await builder.build(inline_request("a", code, functions="f"), timeout=600, source=python)
        assert isinstance(failure, BuildFailure) and failure.fast and failure.cached == bool(blank_lines)
        assert failure.message.startswith(f"line {blank_lines + 3}: error: 'misspelt_total' was not declared")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int f(int);", "undefined symbol: f"),
        ("int f(int) { return 0; } int f(float) { return 1; }", "wrap_pybind_function"),
        ("int f() { return int{1.5}; }", "narrowing"),
        ("int f() { return pow(1, 2, 3); }", "no matching function"),
        ("c10::IValue needs_the_full_header; int f() { return pow(1, 2, 3); }", "no matching function"),
        ("#include <no_such_header.h>", "no_such_header.h"),
        ("#error No space left on device", "No space left"),
    ],
)
async def test_what_stock_rejects_is_rejected(builder, source, message):
    failure = await builder.build(inline_request("a", source, functions="f"), timeout=600)
    assert isinstance(failure, BuildFailure) and failure.fast and message in failure.message


async def test_a_timeout_is_not_cached_and_leaves_no_compiler(builder):
    for _ in range(2):
        failure = await builder.build(inline_request("a", ENDLESS), timeout=1)
        assert failure.timed_out and not failure.cached
    assert not compilers()


async def test_the_build_stops_when_its_last_waiter_is_cancelled(builder):
    tasks = [asyncio.create_task(builder.build(inline_request("a", ENDLESS), timeout=600)) for _ in range(2)]
    while not (running := compilers()):
        assert not tasks[0].done()
        await asyncio.sleep(0.05)
    assert running[0].nice() == 19
    tasks[0].cancel()
    await asyncio.wait(tasks[:1])
    assert compilers() == running
    tasks[1].cancel()
    await asyncio.wait(tasks)
    _, alive = psutil.wait_procs(running, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert builder.metrics()["build/running"] == 0


async def test_the_stock_build_takes_files_and_needs_no_start(cache_dir, tmp_path, fresh):
    (tmp_path / "answer.h").write_text("#define ANSWER 42")
    (tmp_path / "a.cpp").write_text(f'{fresh}#include "answer.h"\nextern "C" int answer() {{ return ANSWER; }}')
    lazy = Builder(cache_dir, capability=None, workers=1, cache_bytes=1 << 30)
    built, path = await loaded(lazy, files_request("a", [str(tmp_path / "a.cpp")], is_python_module=False))
    assert not built.fast and ctypes.CDLL(path).answer() == 42


async def test_the_stock_build_raises_an_old_standard_to_torchs(builder):
    source = "#if __cplusplus < 201703\n#error Too old for torch.\n#endif"
    request = inline_request("a", source, no_implicit_headers=True, extra_cflags=["-std=c++14"])
    built = await builder.build(request, timeout=600)
    assert isinstance(built, Built) and not built.fast


async def test_the_stock_build_reports_errors_and_cannot_write_to_the_cache(builder, cache_dir, fresh):
    from kernelbench_env.confinement import active_layers

    target = cache_dir / "builds" / "written-by-a-compiler"
    code = fresh + "int f() { return nothing; }"
    request = inline_request("a", code, no_implicit_headers=True, extra_cflags=[f"$$(touch {target})"])
    failure = await builder.build(request, timeout=600, source=f'\n"""{code}"""')
    assert not failure.fast and failure.message.startswith("line 3: error: 'nothing' was not declared")
    written = target.exists()
    target.unlink(missing_ok=True)
    assert not (written and {"mounts", "landlock", "uid"} & set(active_layers()))


async def test_our_own_library_links_to_torch(builder):
    source = '#include <c10/core/GradMode.h>\nextern "C" int grad() { return c10::GradMode::is_enabled(); }'
    library = ctypes.CDLL(str(await builder.build_library(source)))
    with torch.no_grad():
        assert library.grad() == 0


async def test_a_library_may_not_be_linked_statically(builder):
    source = "bool free_of_locks(long size) { return __atomic_is_lock_free(size, 0); }"
    shared = inline_request("shared", source, functions="free_of_locks", extra_ldflags=["-latomic"])
    static = inline_request("static", source, extra_ldflags=["-l:libatomic.a"], no_implicit_headers=True)
    assert isinstance(await builder.build(shared, timeout=600), Built)
    assert "libatomic.a may not be linked statically" in (await builder.build(static, timeout=600)).message
