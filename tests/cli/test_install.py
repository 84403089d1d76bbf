"""The package as users get it: installed outside the checkout, with this environment's dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.commands import ROOT, flags, records

pytestmark = pytest.mark.slow

SHIPPED = ["kernelbench_env", "prompts", "configs", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]
SHIPPED += ["kernelbench_verifiers"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that the test sees uncommitted changes and needs no .git here."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return folder


def install(package, site):
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    run(*pip, "--target", site, package)
    return site


def files(site):
    package = site / "kernelbench_env"
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def site(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    [wheel] = folder.glob("*.whl")
    return install(wheel, folder / "site")


@pytest.fixture
def python(site, tmp_path):
    """A layered environment, which reaches the package and its dependencies only through a `.pth` file."""
    venv.create(tmp_path / "venv", symlinks=True)
    [top] = tmp_path.glob("venv/lib/*/site-packages")
    (top / "layers.pth").write_text(f"{site}\n{sysconfig.get_path('purelib')}\n")
    return tmp_path / "venv/bin/python"


def test_the_wheel_has_the_package_that_verifiers_looks_for(site):
    assert (site / "kernelbench_verifiers/__init__.py").is_file()


def test_the_quickstart_runs_from_a_wheel_in_a_layered_environment(site, python, tmp_path, cache_dir):
    variables = {"PYTHONPATH": "", "PATH": "/usr/bin:/bin", "HF_HUB_OFFLINE": "1"}
    elsewhere = {"cwd": tmp_path, "env": os.environ | variables}
    where = "from kernelbench_env.system.resources import data_folder; print(data_folder('prompts'))"
    assert run(python, "-c", where, **elsewhere).startswith(str(site))

    one_answer = flags(cache_dir=cache_dir, devices="cpu", problems="starter/relu", total_steps=1, group_size=1)
    table = run(python, site / "bin/kernelbench-env", "process", "--config", "quickstart", *one_answer, **elsewhere)
    assert "example answers" in table
    [folder] = tmp_path.glob("runs/*")
    assert [sample["verdict"]["status"] for sample in records(folder / "samples.jsonl")] == ["correct"]
    assert (folder / "report.html").is_file()


def test_installing_from_git_gives_the_wheels_files(site, repository, tmp_path):
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "site")
    assert files(from_git) == files(site)
    assert (from_git / "bin" / "kernelbench-env").is_file()


@pytest.mark.parametrize(("gpu", "newest", "pinned"), [(True, "", True), (True, "1", False), (False, "", False)])
def test_the_script_installs_the_tested_versions_where_there_is_a_gpu(tmp_path, gpu, newest, pinned):
    for name in ("scripts/install", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name, body in (("python", 'echo "$*" >> calls'), ("nvidia-smi", f"exit {int(not gpu)}")):
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    for _ in range(2):
        run(tmp_path / "scripts/install", env=os.environ | {"PATH": f"{programs}:/usr/bin:/bin", "NEWEST": newest})
    [call] = [line for line in (tmp_path / "calls").read_text().splitlines() if "pip install" in line]
    assert ("--constraint constraints.txt" in call) == pinned
