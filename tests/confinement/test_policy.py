import os
import sys
from pathlib import Path

import pytest

from kernelbench_env.confinement import Policy, environment
from kernelbench_env.confinement.host_paths import find_program


def test_json_round_trip(tmp_path):
    policy = Policy(tmp_path, (tmp_path / "a b",), gpu=True, memory_bytes=None, skip_layers=("uid",))
    assert Policy.from_json(policy.to_json()) == policy


def test_skipped_layers_are_read_on_the_trusted_side(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELBENCH_ENV_SKIP_LAYERS", "mounts, seccomp")
    text = Policy(tmp_path).to_json()
    monkeypatch.delenv("KERNELBENCH_ENV_SKIP_LAYERS")
    assert Policy.from_json(text).skip_layers == ("mounts", "seccomp")


def test_a_misspelt_layer_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELBENCH_ENV_SKIP_LAYERS", "secomp")
    with pytest.raises(ValueError, match="no layer named secomp"):
        Policy(tmp_path)


def test_environment_drops_secrets_and_keeps_the_toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
    monkeypatch.setenv("CXX", "g++")
    variables = environment(Policy(tmp_path))
    assert "not-a-real-key" not in str(variables)
    assert variables["CXX"] == "g++"
    assert variables["PATH"].split(os.pathsep)[0] == str(Path(sys.executable).parent)


@pytest.mark.parametrize("name", ["HOME", "TMPDIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH"])
def test_caches_are_in_the_folder(tmp_path, name):
    assert Path(environment(Policy(tmp_path))[name]).is_relative_to(tmp_path)


def test_gpus_are_hidden_unless_granted(tmp_path):
    assert environment(Policy(tmp_path))["CUDA_VISIBLE_DEVICES"] == ""
    assert "CUDA_VISIBLE_DEVICES" not in environment(Policy(tmp_path, gpu=True))


def test_working_directory_is_not_granted_through_a_search_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f".:{tmp_path}:")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path.parent))
    assert not any(tmp_path.is_relative_to(path) for path in Policy(tmp_path / "folder").toolchain)


def test_skipped_layers_reach_a_server_started_with_the_environment(tmp_path):
    variables = environment(Policy(tmp_path, skip_layers=("uid", "mounts")))
    assert variables["KERNELBENCH_ENV_SKIP_LAYERS"] == "uid,mounts"


def test_a_layer_of_packages_is_granted_but_a_project_on_the_path_is_not(tmp_path, monkeypatch):
    layer, project = tmp_path / "base/lib/python3/site-packages", tmp_path / "project"
    (layer / "any-1.dist-info").mkdir(parents=True)
    (project / "mine.egg-info").mkdir(parents=True)
    (program := tmp_path / "base/bin/only-in-the-layer").parent.mkdir()
    program.touch(0o755)
    monkeypatch.setattr(sys, "path", [*sys.path, str(layer), str(project)])
    monkeypatch.chdir(project)
    granted = Policy(tmp_path / "folder").toolchain
    assert layer in granted and not any(project.is_relative_to(path) for path in granted)
    assert find_program(program.name) == str(program)
