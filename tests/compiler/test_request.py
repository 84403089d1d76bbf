import inspect

import pytest
from pydantic import ValidationError

from kernelbench_env.compiler.request import BuildRequest, files_request, inline_request


def test_the_arguments_are_torchs():
    from torch.utils import cpp_extension

    for ours, theirs in ((inline_request, cpp_extension.load_inline), (files_request, cpp_extension.load)):
        defaults = [[(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)]
        assert defaults[0] == defaults[1]


def test_a_request_survives_json():
    request = inline_request("a", ["int f();", "int g();"], "// é", functions={"f": "doc"}, extra_cflags=["-O3"])
    assert BuildRequest.model_validate_json(request.model_dump_json()) == request


def test_the_key_ignores_what_cannot_change_the_library():
    plain = inline_request("a", "int f();", functions=["f"])
    noisy = inline_request("b", ["int f();"], functions="f", extra_cflags=[""], verbose=True, build_directory="/x")
    assert (plain.key, plain.module_name) == (noisy.key, noisy.module_name)


@pytest.mark.parametrize("source", ["PYBIND11_MODULE(a, m) {}", "TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) {}"])
def test_the_name_counts_where_the_code_depends_on_it(source):
    assert inline_request("a", source).key != inline_request("b", source).key
    assert inline_request("a", source).module_name == "a"


@pytest.mark.parametrize(
    "change", [{"extra_cflags": ["-O3"]}, {"cuda_sources": "x"}, {"functions": "g"}, {"no_implicit_headers": True}]
)
def test_the_key_follows_sources_and_flags(change):
    assert inline_request("a", "int f();", **change).key != inline_request("a", "int f();").key


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": "../a"},
        {"name": "a\n"},
        {"functions": ("f",)},
        {"cpp_sources": None},
        {"cpp_sources": "x" * (2 << 20)},
        {"extra_cflags": [3]},
        {"extra_cflags": ["-O3\nrule x"]},
        {"extra_cuda_flags": []},
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises((TypeError, ValueError)):
        inline_request(**{"name": "a", "cpp_sources": "", **arguments})


@pytest.mark.parametrize("name", ["../x.cpp", "/x.cpp", "-x.cpp", ".hidden", ""])
def test_a_file_name_cannot_leave_its_folder(name):
    with pytest.raises(ValidationError):
        BuildRequest(name="a", sources=((name, ""),))


def test_load_takes_the_headers_that_its_sources_name(tmp_path):
    for name, text in {"k.cu": '#include "a.h"', "a.h": '#include "b.cuh"', "b.cuh": "", "other.h": ""}.items():
        (tmp_path / name).write_text(text)
    request = files_request("a", str(tmp_path / "k.cu"))
    assert list(request.files()) == ["k.cu", "a.h", "b.cuh"]
    assert request.with_cuda
