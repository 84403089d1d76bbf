"""The package as users get it: installed outside the checkout, with this environment's dependencies."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, flags, records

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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_from_an_installed_package(source, repository, tmp_path, cache_dir):
    package, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
        [package] = tmp_path.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    run(*pip, "--target", site, package)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    where = "from kernelbench_env.resources import data_folder; print(data_folder('prompts'))"
    assert run(sys.executable, "-c", where, **elsewhere).startswith(str(site))
    assert run(site / "bin" / "kernelbench-env", "--version", **elsewhere).strip()

    short = flags(cache_dir=cache_dir, devices="cpu", problems="starter/relu", total_steps=1)
    table = run(sys.executable, "-m", "kernelbench_env", "process", "--config", "quickstart", *short, **elsewhere)
    assert "example answers" in table
    [samples] = tmp_path.glob("runs/*/samples.jsonl")
    statuses = sorted(sample["verdict"]["status"] for sample in records(samples))
    assert statuses == ["compile_error", "correct", "correct", "wrong"]
