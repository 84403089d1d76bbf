"""A broken host is never the model's error."""

import asyncio
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from kernelbench_env.compiler import toolchain
from kernelbench_env.compiler.builder import Builder, BuildFailure
from kernelbench_env.compiler.request import inline_request
from kernelbench_env.compiler.workshop import BuildJob, workshop
from kernelbench_env.errors import HostError

CUDA_REQUEST = inline_request("a", "", "__global__ void k() {}")


def new_builder(folder):
    return Builder(folder, capability=None, workers=1, cache_bytes=1 << 30)


async def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-g++")
    with pytest.raises(HostError, match="no-such-g"):
        await new_builder(tmp_path).build(inline_request("a", ""), timeout=60)


async def test_a_wrong_cuda_home_is_the_hosts_fault(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(HostError, match="CUDA_HOME"):
        await new_builder(cache_dir).start(cuda=True)
    with pytest.raises(HostError, match="CUDA_HOME"):
        await new_builder(cache_dir).build(CUDA_REQUEST, timeout=60)


async def test_cuda_code_on_a_host_without_cuda_is_a_failure_that_says_so(cache_dir, monkeypatch):
    monkeypatch.setattr(toolchain, "_cuda_home", lambda job: None)
    failure = await new_builder(cache_dir).build(CUDA_REQUEST, timeout=60)
    assert isinstance(failure, BuildFailure) and "nvcc" in failure.message


async def test_the_toolkit_is_found_behind_a_wrapper_script(builder, tmp_path, monkeypatch):
    if builder.toolchain.cuda is None:
        pytest.skip("needs nvcc")
    wrapper = tmp_path / "bin/nvcc"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {builder.toolchain.nvcc} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert toolchain._cuda_home(BuildJob()) == builder.toolchain.cuda_home


async def test_an_unusable_cache_folder_is_the_hosts_fault(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HostError):
        await new_builder(tmp_path / "file").start(cuda=False)


def test_a_killed_compiler_is_the_hosts_fault():
    with workshop(BuildJob()) as shop, pytest.raises(HostError, match="killed"):
        shop.run(["sh", "-c", "kill -9 $$"])


def test_a_full_disk_is_the_hosts_fault_only_if_it_is_full(monkeypatch):
    command = ["sh", "-c", "echo No space left on device; exit 1"]
    with workshop(BuildJob()) as shop:
        assert not shop.run(command).ok
        monkeypatch.setattr("kernelbench_env.compiler.workshop.MIN_FREE_BYTES", shutil.disk_usage(shop.folder).total)
        with pytest.raises(HostError, match="full"):
            shop.run(command)


def test_compilers_end_when_their_owner_is_killed():
    script = "from kernelbench_env.compiler.workshop import *\nwith workshop(BuildJob()) as w: w.run(['sleep', '600'])"
    with subprocess.Popen([sys.executable, "-c", script]) as owner:
        while "sleep" not in [child.name() for child in psutil.Process(owner.pid).children(recursive=True)]:
            assert owner.poll() is None
            time.sleep(0.05)
        children = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    _, alive = psutil.wait_procs(children, timeout=30)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


async def test_the_builder_does_not_import_torch():
    script = "import sys, kernelbench_env.compiler.builder; sys.exit('torch' in sys.modules)"
    assert await (await asyncio.create_subprocess_exec(sys.executable, "-c", script)).wait() == 0
