"""Which configurations are compiled, with loops in the compiler's place."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kernelbench_env.languages.autotuning import fits

# It forks and waits for any child, so it gets a process of its own.
SCRIPT = """import json, sys, time
from kernelbench_env.languages import autotuning

def compiler(seconds):
    def call():
        while time.process_time() < seconds:
            pass
        return [1.0 / seconds]
    return call

autotuning.COMPILE_SECONDS, autotuning.LATER_TRY_SECONDS, autotuning.MOST_AT_ONCE = 1, (2, 3), 1
print(json.dumps(autotuning._outcomes([compiler(seconds) for seconds in json.loads(sys.argv[1])])))
"""


@pytest.mark.parametrize(
    ("cpu_seconds", "outcomes"),
    [
        ([1.4, 0.01, 0], ["too slow", "compiled", "failed"]),
        ([99, 0, 1.4, 1.4], ["too slow", "failed", "compiled", "too slow"]),
        ([2.4, 2.4], ["compiled", "too slow"]),
        ([99, 99, 1.4], ["too slow"] * 3),
    ],
)
def test_slow_configurations_get_longer_only_until_one_has_compiled(cpu_seconds, outcomes):
    said = subprocess.check_output([sys.executable, "-c", SCRIPT, json.dumps(cpu_seconds)])
    assert json.loads(said) == outcomes


@pytest.mark.parametrize(
    ("kib", "columns", "expected"), [(227, 512, True), (227, None, True), (228, 0, False), (1, 1024, False)]
)
def test_a_tile_must_fit_both_shared_and_tensor_memory(kib, columns, expected):
    assert fits(SimpleNamespace(shared=kib << 10, tmem_size=columns), "10.0") is expected
