import contextlib
import os
import signal
import socket
import time

import psutil
import pytest

from kernelbench_env.compiler.builder import Builder
from kernelbench_env.engine.machine import ForkServer
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import PROBE_SOURCE, Interrupted, Load, Scout, Start
from kernelbench_env.judge.memory import Memory
from kernelbench_env.judge.runners import RunnerProcess
from kernelbench_env.judge.seats import Seats
from kernelbench_env.judge.spares import Spares
from kernelbench_env.languages import BUNDLED


@pytest.fixture(scope="module")
async def probe(cache_dir):
    with contextlib.closing(Builder(cache_dir, capability=None, workers=1, cache_bytes=10**10)) as builder:
        return str(await builder.build_library(PROBE_SOURCE))


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(ForkServer(BUNDLED["cpp"])) as server:
        yield server


@pytest.fixture
def three_spares(server):
    never, interrupt = socket.socketpair()
    with never, interrupt, contextlib.ExitStack() as stack:

        def start(probe):
            spares = Spares(server.socket, interrupt, None, Start("cpu", "strict", "tf32", probe), 3)
            stack.callback(lambda: [runner.close() for runner in spares._runners])
            spares.replenish()
            return spares

        yield start


def is_stopped(runner):
    return psutil.Process(runner._forked().pid).status() == psutil.STATUS_STOPPED


def test_no_spare_is_still_starting_on_a_quiet_device_and_all_go_on_afterwards(three_spares, probe):
    spares = three_spares(probe)
    with spares.quiet():
        waiting = list(spares._runners)
        assert len(waiting) == 3 and all(is_stopped(runner) or runner.has_replied for runner in waiting)
    for expected in waiting:
        with contextlib.closing(spares.take()) as runner:
            assert runner is expected and not is_stopped(runner)


def test_a_runner_can_be_frozen_while_it_starts_a_program(server):
    """As a spare does to ask Triton's assembler for its version."""
    never, interrupt = socket.socketpair()
    with never, interrupt, contextlib.closing(RunnerProcess(server.socket, interrupt)) as runner:
        runner.hand_over("import subprocess\nwhile True: subprocess.run(['true'])", ())
        runner.send(Scout(Load("", ()), target=None))
        for _ in range(300):
            time.sleep(0.002)
            runner.freeze()
            runner.wait_until_frozen()
            assert is_stopped(runner)
            runner.thaw()
        assert not runner.has_replied


def test_a_fork_server_that_does_not_answer_holds_up_neither_asking_for_spares_nor_a_cancelled_job(probe):
    (ours, silent), (cancel, interrupt) = socket.socketpair(type=socket.SOCK_SEQPACKET), socket.socketpair()
    spares = Spares(ours, interrupt, None, Start("cpu", "strict", "tf32", probe), 2)
    with ours, silent, cancel, interrupt:
        spares.replenish()
        cancel.send(b"x")
        with pytest.raises(Interrupted), spares.quiet():
            pass
        interrupt.recv(1)
        silent.close()
        with pytest.raises(HostError, match="Could not start a runner"):
            spares.take()


def test_spares_that_failed_to_start_are_replaced(three_spares, probe):
    spares = three_spares(probe)
    with spares.quiet():
        doomed = [runner._forked().pid for runner in spares._runners if not runner.has_replied]
        for pid in doomed:
            os.kill(pid, signal.SIGKILL)
    with contextlib.closing(spares.take()) as runner:
        assert doomed and runner._forked().pid not in doomed


def test_no_runner_is_still_ending_on_a_quiet_device(three_spares, probe):
    spares, ended = three_spares(probe), []
    first, second = spares.take(), spares.take()
    spares.retire(first, lambda: ended.append(first))
    assert not ended
    with spares.quiet():
        assert ended == [first] and not psutil.pid_exists(first._forked().pid)
        spares.retire(second)
        assert not psutil.pid_exists(second._forked().pid)


@pytest.mark.parametrize(("room", "count"), [(0, 1), (2, 2), (9, 3)])
def test_as_many_siblings_as_fit_get_a_buffer_of_their_own(three_spares, probe, monkeypatch, room, count):
    monkeypatch.setattr(Memory, "seats", lambda *_: room)
    seats = Seats(spares := three_spares(probe), Memory(gpu=False))
    assert len({buffer.descriptor for _, buffer in seats.fill(3, 1 << 20, 0)}) == count
    seats.clear()
    spares.await_ends()


def test_a_host_on_which_none_starts_is_reported(three_spares):
    with pytest.raises(HostError, match="before it was given a submission"):
        three_spares(__file__).take()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_runners_keep_off_a_judges_core_until_they_are_pinned_to_it(probe):
    cores, (never, interrupt) = os.sched_getaffinity(0), socket.socketpair()
    with never, interrupt, contextlib.closing(ForkServer(BUNDLED["cpp"])) as server:
        server.keep_off({min(cores)})
        with contextlib.closing(RunnerProcess(server.socket, interrupt)) as runner:
            assert os.sched_getaffinity(runner._forked().pid) == cores - {min(cores)}
            runner.pin(min(cores))
            assert os.sched_getaffinity(runner._forked().pid) == {min(cores)}
