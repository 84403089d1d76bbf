import os
import signal
import subprocess
import time

from kernelbench_env.system import programs
from kernelbench_env.system.programs import started


def test_a_zombie_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(programs, "STOP_SECONDS", 10_000)
    with started("sleep", ["sleep", "600"], os.environ) as program:
        unreaped = subprocess.Popen(["sleep", "600"], process_group=program.process.pid)
    assert (unreaped.wait(), program.status) == (-signal.SIGTERM, 143)


def test_what_ignores_the_request_to_stop_is_killed(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "STOP_SECONDS", 0.1)
    with started("sh", ["sh", "-c", "trap '' TERM; touch deaf; sleep 600"], os.environ, folder=tmp_path) as program:
        while not (tmp_path / "deaf").exists():
            time.sleep(0.01)
    assert program.status == 137


def test_a_signal_without_a_name_is_reported_and_tokens_are_not_logged(tmp_path):
    number, flags = signal.SIGRTMIN + 3, ["--hf-token", "secret", "--api_key=secret", "--max-tokens", "7"]
    with started("it", ["sh", "-c", f"kill -{number} $$", *flags], os.environ, log=tmp_path / "log") as program:
        program.process.wait()
    assert str(program.failure()).startswith(f"it was killed by signal {number}.")
    assert (tmp_path / "log").read_text().endswith(" --hf-token HIDDEN --api_key=HIDDEN --max-tokens 7\n")
