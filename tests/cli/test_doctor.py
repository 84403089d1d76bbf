import re

import pytest

from kernelbench_env import confinement
from kernelbench_env.cli import doctor
from tests.confinement.test_guards import GVISOR
from tests.support.commands import ROOT


@pytest.mark.parametrize(("version", "warned"), [("2.14.1+cu130", False), ("2.15.0", True), ("2.1.4", True)])
def test_an_untested_torch_gets_a_warning(command, monkeypatch, version, warned):
    monkeypatch.setattr(doctor, "_version", lambda package: version)
    status, output, _ = command("doctor", scorer="ray")
    assert status == 0 and ("tested only with torch" in output) == warned


def test_the_torch_that_was_last_tested_counts_as_tested():
    assert re.search(r"^torch==(\d+\.\d+)", (ROOT / "constraints.txt").read_text(), re.M)[1] == doctor.TESTED_ON_GPU


def test_it_finds_out_whether_keys_can_be_read(monkeypatch):
    if {"mounts", "landlock", "uid"} & set(confinement.active_layers()):
        assert doctor._environment_is_readable() == GVISOR
    monkeypatch.setenv("KERNELBENCH_ENV_SKIP_LAYERS", ",".join(confinement.LAYERS))
    assert doctor._environment_is_readable()
