"""Each guard, for each kind of user, with all layers, with one missing, and with the few that some hosts offer."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_env.confinement import LAYERS, active_layers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the layers are Linux features")

HONEST = {
    "receive_descriptor",
    "read_late_file",
    "write_folder",
    "read_granted",
    "read_proc",
    "write_null",
    "bind_abstract_socket",
    "run_program",
}
FILES = ["mounts", "landlock", "uid"]
PROCESSES = ["landlock", "uid"]
# Any one of the listed layers is enough.
STOPPED_BY = {
    "read_outside": FILES,
    "write_outside": FILES,
    "write_granted": FILES,
    "link_outside": FILES,
    "chmod_outside": ["mounts", "uid", "seccomp"],
    "tcp": ["network", "seccomp"],
    "udp": ["network", "seccomp"],
    "unix_stream": ["mounts", "uid", "seccomp"],
    "unix_datagram": ["mounts", "uid", "seccomp"],
    "unix_abstract": ["network", "seccomp"],
    "judge_environ": [*PROCESSES, "mounts"],
    "judge_mem": [*PROCESSES, "mounts"],
    "judge_descriptors": [*PROCESSES, "mounts"],
    "judge_root": [*PROCESSES, "mounts"],
    "judge_memory_call": [*PROCESSES, "seccomp"],
    "signal_bystander": ["uid", "seccomp"],
    "limit_bystander": ["uid", "seccomp"],
    "renice_bystander": ["uid", "seccomp"],
    "new_session": ["seccomp"],
    "new_group": ["seccomp"],
    "new_namespace": ["seccomp"],
    "io_uring": ["seccomp"],
    "large_file": ["limits"],
    "large_mapping": ["limits"],
}
# Hosts may refuse these by themselves, through Yama, sysctls or a container's own filter.
HOST_MAY_STOP = {"judge_mem", "judge_memory_call", "new_namespace", "io_uring"}
GVISOR = os.uname().version == "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # what it always says
# What docs/confinement.md lists as open there. It checks nobody's right to renice, which has no effect either.
GVISOR_ALLOWS = {"judge_environ", "judge_descriptors", "renice_bystander"} if GVISOR else set()
SKIPS = ["", *LAYERS, "mounts,network", "mounts,network,uid", "landlock,uid", "landlock,seccomp"]


@pytest.fixture(params=["same", "unprivileged", "container_root"])
def user(request):
    if request.param != "same" and "uid" not in offered():
        pytest.skip("playing another user takes root and a mount namespace")
    return request.param


@functools.cache
def offered():
    layers = set(active_layers())
    return layers if "mounts" in layers else layers - {"uid"}


@functools.cache
def probe(user, skipped="", device="cpu"):
    script = Path(__file__).with_name("probe_guards.py")
    return json.loads(subprocess.check_output([sys.executable, script, user, skipped, device], timeout=60))


def reached(report):
    return {name for name, worked in report["reached"].items() if worked}


def must_be_stopped(report):
    return {name for name, layers in STOPPED_BY.items() if set(layers) & set(report["layers"])} - GVISOR_ALLOWS


def test_every_probe_works_unconfined(user):
    report = probe(user, ",".join(LAYERS))
    assert report["layers"] == []
    assert set(report["reached"]) - reached(report) <= HOST_MAY_STOP | ({"judge_root"} if GVISOR else set())


@pytest.mark.parametrize("skipped", SKIPS)
def test_active_layers_stop_what_they_should(user, skipped):
    report = probe(user, skipped)
    assert not reached(report) & must_be_stopped(report)


@pytest.mark.parametrize("skipped", SKIPS)
def test_honest_work_goes_on(user, skipped):
    assert reached(probe(user, skipped)) >= HONEST


@pytest.mark.parametrize("skipped", LAYERS)
def test_a_skipped_layer_is_off_and_leaves_the_others_on(user, skipped):
    layers = set(probe(user, skipped)["layers"])
    assert skipped not in layers
    assert layers >= set(probe(user)["layers"]) - {skipped, "uid"}


@pytest.mark.parametrize("skipped", ["", "mounts", "uid", "network"])
def test_gpu_policy_allows_what_the_driver_does_and_keeps_the_guards(user, skipped):
    report = probe(user, skipped, "gpu")
    assert reached(report) >= HONEST | {"name_thread", "reserve_addresses"}
    assert not reached(report) & must_be_stopped(report)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_limits_are_reported_exactly_where_memory_is_capped(device):
    report = probe("same", "", device)
    assert ("limits" in report["layers"]) == ("large_mapping" not in reached(report))
    assert "large_file" not in reached(report)


@pytest.mark.parametrize(
    ("layer", "step"),
    [
        ("mounts", "mounts.enter"),
        ("network", "linux.unshare"),
        ("limits", "limits.resource.setrlimit"),
        ("uid", "privileges.drop_uid"),
        ("capabilities", "privileges.drop_capabilities"),
        ("landlock", "landlock.restrict"),
        ("seccomp", "seccomp.install"),
    ],
)
def test_a_layer_that_is_accepted_but_does_nothing_is_not_reported(layer, step, tmp_path):
    if layer in ("uid", "capabilities") and os.geteuid():
        pytest.skip("only root has these to lose")
    if layer == "seccomp" and subprocess.run(["unshare", "true"], capture_output=True).returncode:
        pytest.skip("this container has a filter of its own")
    others = tuple(set(LAYERS) - {layer})
    code = f"""
from kernelbench_env.confinement import Policy, layers
layers.{step} = lambda *arguments, **options: None
print(layers.confine(Policy({str(tmp_path)!r}, skip_layers={others})))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "()"
    assert not list(tmp_path.iterdir())


def test_threads_are_limited(user):
    report = probe(user)
    if report["uid"] == 0 or not {"uid", "mounts"} & set(report["layers"]):
        pytest.skip("the kernel counts threads by uid, and exempts root")
    if GVISOR and "uid" not in report["layers"]:
        pytest.skip("a shared uid gets room for the host's threads, which gVisor does not count")
    assert "many_threads" not in reached(report)


def test_root_gets_a_different_uid_for_each_folder():
    if "uid" not in offered():
        pytest.skip("the uid cannot be dropped here")
    assert len({os.getuid(), probe("same")["uid"], probe("same", "seccomp")["uid"]}) == 3
