"""The package as users get it: installed outside the checkout, with this environment's dependencies."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, flags, records

pytestmark = pytest.mark.slow

SHIPPED = ["kernelbench_env", "prompts", "configs", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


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


def test_the_quickstart_runs_from_an_installed_wheel(site, tmp_path, cache_dir):
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    where = "from kernelbench_env.resources import data_folder; print(data_folder('prompts'))"
    assert run(sys.executable, "-c", where, **elsewhere).startswith(str(site))

    one_answer = flags(cache_dir=cache_dir, devices="cpu", problems="starter/relu", total_steps=1, group_size=1)
    table = run(site / "bin" / "kernelbench-env", "process", "--config", "quickstart", *one_answer, **elsewhere)
    assert "example answers" in table
    [folder] = tmp_path.glob("runs/*")
    assert [sample["verdict"]["status"] for sample in records(folder / "samples.jsonl")] == ["correct"]
    assert (folder / "report.html").is_file()


def test_installing_from_git_gives_the_wheels_files(site, repository, tmp_path):
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "site")
    assert files(from_git) == files(site)
    assert (from_git / "bin" / "kernelbench-env").is_file()
