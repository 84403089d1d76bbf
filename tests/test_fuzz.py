"""No text crashes or hangs a parser of ours. `tests/support/fuzz.py` has the inputs and the caps."""

import subprocess
import sys

import pytest

from tests.support.commands import ROOT


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\nThe input: {done.stdout.splitlines()[-1:]}"
    return done.stdout


@pytest.mark.parametrize(
    ("target", "count"), [("answer", 1500), ("cpp", 750), ("cpp_in_our_process", 500), ("reply", 10_000)]
)
def test_hostile_text_is_read_within_the_caps(target, count):
    assert run("-m", "tests.support.fuzz", target, "1", str(count)).count("\n") == count


@pytest.mark.parametrize(
    "source",
    [
        "'__global__ void k() {}' * 8000",
        "'alignas(1)' * 19_000 + 'int a;'",
        "'struct ' + 'a ' * 45_000 + '{}' * 45_000",
        "'__global__ void k() {} void f() {' + 'k<' * 60_000 + '>' * 60_000 + '; }'",
        "'__global__ void k() {} void f() {' + 'k<<<' * 45_000 + '}'",
        "'__global__ void ' + 'alignas(' * 20_000 + ')' * 20_000 + 'k() {}'",
    ],
)
def test_sources_that_invite_quadratic_work_are_split_within_the_caps(source):
    run("-c", f"from tests.support import fuzz; fuzz.capped(fuzz.cpp, {source})")
