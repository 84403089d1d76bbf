"""Real tools, run through the launcher."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_env.confinement import Policy, active_layers, command, environment, private_folder
from kernelbench_env.confinement.host_paths import PACKAGE

pytestmark = pytest.mark.slow

either_file_layer = pytest.mark.parametrize("skipped", [(), ("mounts",)], ids=["all", "without_mounts"])


@pytest.fixture
def folder():
    with private_folder() as path:
        yield path


def run(policy, *argv):
    return subprocess.run(
        command(policy, argv), env=environment(policy), capture_output=True, text=True, start_new_session=True
    )


def output(policy, *argv):
    result = run(policy, *argv)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def require(*layers):
    if not set(layers) & set(active_layers()):
        pytest.skip(f"this host lacks {' and '.join(layers)}")


@either_file_layer
def test_torch_and_this_package_import(folder, skipped):
    code = "import getpass, kernelbench_env, torch; print(getpass.getuser(), int(torch.ones(64, 64).sum()))"
    assert output(Policy(folder, skip_layers=skipped), sys.executable, "-c", code) == "sandbox 4096"


@either_file_layer
def test_ninja_builds_a_library_that_loads(folder, skipped):
    policy = Policy(folder, skip_layers=skipped)
    (folder / "answer.cpp").write_text('#include <cstdint>\nextern "C" int32_t answer() { return 42; }')
    (folder / "build.ninja").write_text(
        "rule cxx\n  command = g++ -shared -fPIC $in -o $out\nbuild out/answer.so: cxx answer.cpp\n"
    )
    (folder / "out").mkdir()
    output(policy, "ninja")
    assert output(policy, sys.executable, "-c", "import ctypes; print(ctypes.CDLL('out/answer.so').answer())") == "42"


@either_file_layer
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles(folder, skipped):
    (folder / "fill.cu").write_text("__global__ void fill(float* x) { x[threadIdx.x] = 1; }")
    output(Policy(folder, skip_layers=skipped), "nvcc", "-ptx", "fill.cu")
    assert ".entry" in (folder / "fill.ptx").read_text()


@pytest.mark.parametrize("gpu", [False, True])
def test_fork_of_a_warm_process_computes_and_imports(folder, gpu):
    code = f"""
import os, pathlib, tempfile, torch
from kernelbench_env.confinement import Policy, confine
tempfile.gettempdir()
if pid := os.fork():
    raise SystemExit(os.waitpid(pid, 0)[1] != 0)
confine(Policy(pathlib.Path({str(folder)!r}), gpu={gpu}))
import kernelbench_env.errors, torch.utils.cpp_extension
with tempfile.TemporaryFile():
    print(int((torch.ones(256, 256) @ torch.ones(256, 256))[0, 0]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(Policy(folder))) == b"256\n"


@either_file_layer
def test_checkout_is_unreadable_even_on_the_python_path(folder, skipped, monkeypatch):
    require("landlock", *{"mounts"} - set(skipped))
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE.parent))
    assert run(Policy(folder, skip_layers=skipped), "cat", __file__).returncode == 1


def test_python_path_and_linked_readable_paths_work(folder, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/extra.py").write_text("print(open(__file__.replace('site/extra.py', 'link')).read())")
    (tmp_path / "header").write_text("found")
    (tmp_path / "link").symlink_to("site/../header")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    policy = Policy(folder, (tmp_path / "link", tmp_path / "missing"))
    assert output(policy, sys.executable, "-c", "import extra") == "found"


def test_a_readable_path_closed_to_other_users_is_still_readable(folder):
    output(Policy(folder), "mkdir", "-m", "700", "earlier")
    with private_folder() as closed:
        (closed / "header").write_text("found")
        output(Policy(folder, (closed,)), "cp", closed / "header", "earlier")
    assert output(Policy(folder), "cat", "earlier/header") == "found"


def test_a_readable_parent_does_not_make_the_folder_read_only(tmp_path):
    (tmp_path / "inner").mkdir()
    tmp_path.chmod(0o755)
    output(Policy(tmp_path / "inner", (tmp_path,)), "touch", "result")
    assert (tmp_path / "inner/result").exists()


def test_hard_links_keep_their_owner(folder):
    with private_folder() as cache:
        (cache / "library").write_text("cached")
        os.link(cache / "library", folder / "library")
        assert output(Policy(folder), "cat", "library") == "cached"
        assert (cache / "library").stat().st_uid == os.getuid()


def test_shared_memory_is_private(folder):
    require("mounts")
    name = Path("/dev/shm", folder.name)
    output(Policy(folder), "touch", name)
    assert not name.exists()


def test_read_only_mounts_work_without_mount_setattr(folder, tmp_path):
    require("mounts")
    (tmp_path / "header").write_text("found")
    code = f"""
import importlib.util
import os
from kernelbench_env.confinement import Policy, confine, mounts
mounts._MOUNT_SETATTR = 9999
print("mounts" in confine(Policy({str(folder)!r}, ({str(tmp_path)!r},))), end=" ")
print(all(os.statvfs(path).f_flag & os.ST_RDONLY for path in ({str(tmp_path)!r}, "/usr/bin", "/sys")))
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"True True\n"


def test_parent_death_signal_survives(folder):
    code = f"""
import ctypes
from kernelbench_env.confinement import Policy, confine
libc, signal = ctypes.CDLL(None), ctypes.c_int()
libc.prctl(1, 9, 0, 0, 0)
confine(Policy({str(folder)!r}))
libc.prctl(2, ctypes.byref(signal), 0, 0, 0)
print(signal.value)
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"9\n"


def test_killing_the_group_reaches_a_child_that_asked_to_leave_it(folder):
    require("seccomp")
    policy = Policy(folder)
    argv = command(policy, ["sh", "-c", "setsid sh -c 'echo started; sleep 20; echo survived' & wait"])
    with subprocess.Popen(argv, env=environment(policy), stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"started\n"
        os.killpg(process.pid, signal.SIGKILL)
        assert process.stdout.read() == b""


def test_a_confined_process_can_launch_a_confined_command(folder):
    policy = Policy(folder)
    assert output(policy, *command(policy, ["echo", "nested"])) == "nested"


def test_missing_program_is_reported_plainly(folder):
    result = run(Policy(folder), "no-such-compiler")
    assert result.returncode == 127
    assert result.stderr.startswith("cannot run no-such-compiler")


TRITON_SCRIPT = """
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 16), 1.0)

source = triton.compiler.ASTSource(fill, {"x": "*fp32"})
print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"][1:4].decode())
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_triton_compiles_under_a_gpu_policy(folder):
    (folder / "fill.py").write_text(TRITON_SCRIPT)
    assert output(Policy(folder, gpu=True), sys.executable, "fill.py") == "ELF"
