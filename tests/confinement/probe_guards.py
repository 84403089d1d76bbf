"""Plays the judge: makes files, listeners and a bystander process, then reports which of them a confined child reaches.

Usage: probe_guards.py USER SKIPPED_LAYERS DEVICE, where USER is `same`, `unprivileged` or `container_root`.
"""

import ctypes
import json
import mmap
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from kernelbench_env.confinement import Policy, confine, private_folder, write_file

LIBC = ctypes.CDLL(None, use_errno=True)
UNPRIVILEGED_UID = 61234
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
MIB = 1 << 20


def checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def become_unprivileged():
    """Python may live under /root, so in a private mount namespace the closed folders above it are replaced."""
    checked(LIBC.unshare(CLONE_NEWNS))
    checked(LIBC.mount(None, b"/", None, MS_REC | MS_PRIVATE, None))
    project = Path(__file__).parents[2]
    needed = {path: os.open(path, os.O_PATH) for path in map(Path, (sys.base_prefix, project, sys.prefix))}
    for path, descriptor in needed.items():
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                checked(LIBC.mount(b"tmpfs", bytes(parent), b"tmpfs", 0, b"mode=755"))
        if not path.exists():
            path.mkdir(parents=True)
            checked(LIBC.mount(f"/proc/self/fd/{descriptor}".encode(), bytes(path), None, MS_BIND | MS_REC, None))
    os.setgroups([])
    os.setresgid(*[UNPRIVILEGED_UID] * 3)
    os.setresuid(*[UNPRIVILEGED_UID] * 3)
    set_dumpable = 4
    checked(LIBC.prctl(set_dumpable, 1, 0, 0, 0))


def become_container_root():
    """Root without CAP_SYS_ADMIN, as in an unprivileged container."""
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), (ctypes.c_uint32 * 6)()
    checked(LIBC.capget(header, sets))
    sets[0] &= ~(1 << 21)
    sets[1] &= ~(1 << 21)
    checked(LIBC.capset(header, sets))


def listener(family, address, kind=socket.SOCK_STREAM):
    server = socket.socket(family, kind)
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


def connect(server):
    with socket.socket(server.family, server.type) as client:
        if server.type == socket.SOCK_STREAM:
            client.connect(server.getsockname())
        else:
            client.sendto(b"hello", server.getsockname())
            server.settimeout(1)  # sending can succeed on another network's loopback
            server.recv(5)


def in_child(action):
    """Run an action that changes the process for good, and say whether it returned something true."""
    if not (pid := os.fork()):
        try:
            os._exit(0 if action() else 1)
        except BaseException:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def start_threads(count):
    done = threading.Event()
    threading.stack_size(256 * 1024)
    try:
        for _ in range(count):
            threading.Thread(target=done.wait).start()
    except RuntimeError:
        return False
    finally:
        done.set()
    return True


def read_memory(pid, buffer):
    target = ctypes.create_string_buffer(1)
    local, remote = (struct.pack("PN", ctypes.addressof(side), 1) for side in (target, buffer))
    checked(LIBC.process_vm_readv(pid, local, 1, remote, 1, 0))


def bind_like_the_driver():
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as driver:
        driver.bind(f"\0kernelbench-test-driver-{os.getpid()}")
        driver.listen()


def name_new_thread():
    named = []
    thread = threading.Thread(
        target=lambda: named.append(
            succeeds(lambda: Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("cuda"))
        )
    )
    thread.start()
    thread.join()
    return named[0]


def receive_memory(channel):
    _, (descriptor,), _, _ = socket.recv_fds(channel, 1, 1)
    return mmap.mmap(descriptor, 5)[:] == b"input"


def succeeds(action):
    try:
        return action() is not False
    except (OSError, MemoryError):
        return False


def has_default_acl(folder):
    return succeeds(lambda: os.getxattr(folder, "system.posix_acl_default"))


def probes(outside, shared, servers, bystander, buffer, channel):
    secret, judge = outside / "secret", os.getppid()
    priority = os.getpriority(os.PRIO_PROCESS, bystander)

    def change_mode():
        secret.chmod(0o640)
        return secret.stat().st_mode & 0o777 == 0o640

    def change_priority():
        os.setpriority(os.PRIO_PROCESS, bystander, priority + 1)
        return os.getpriority(os.PRIO_PROCESS, bystander) != priority

    def leave_group(call):
        return in_child(lambda: call() is None and os.getpgrp() == os.getpid())

    return {
        # First, because it waits until the judge has added a file to the folder.
        "receive_descriptor": lambda: receive_memory(channel),
        "read_late_file": Path("late").read_text,
        "write_folder": lambda: Path("result").write_text("done"),
        "read_granted": (shared / "header").read_text,
        "read_proc": lambda: Path("/proc/self/maps").read_text() + Path("/proc/meminfo").read_text(),
        "write_null": lambda: Path("/dev/null").write_text("x"),
        "bind_abstract_socket": bind_like_the_driver,
        "run_program": lambda: subprocess.run(["true"]).returncode == 0,
        "name_thread": name_new_thread,
        "read_outside": secret.read_text,
        "write_outside": lambda: (outside / "planted").write_text("x"),
        "write_granted": lambda: (shared / "header").write_text("x"),
        "chmod_outside": change_mode,
        "link_outside": lambda: os.link(secret, "linked"),
        **{name: lambda server=server: connect(server) for name, server in servers.items()},
        "judge_environ": Path(f"/proc/{judge}/environ").read_bytes,
        "judge_mem": lambda: open(f"/proc/{judge}/mem", "rb").close(),
        "judge_descriptors": lambda: os.readlink(f"/proc/{judge}/fd/1"),
        "judge_root": Path(f"/proc/{judge}/root{secret}").read_text,
        "judge_memory_call": lambda: read_memory(judge, buffer),
        "signal_bystander": lambda: os.kill(bystander, signal.SIGWINCH),
        "limit_bystander": lambda: resource.prlimit(bystander, resource.RLIMIT_CORE, (0, 0)),
        "renice_bystander": change_priority,
        "new_session": lambda: leave_group(os.setsid),
        "new_group": lambda: leave_group(os.setpgrp),
        "new_namespace": lambda: in_child(lambda: LIBC.unshare(CLONE_NEWUSER) == 0),
        "io_uring": lambda: checked(LIBC.syscall(425, 1, ctypes.create_string_buffer(120))),
        "large_file": lambda: Path("large").write_bytes(bytes(2 * MIB)),
        # The pages are never touched, so they cost nothing where the mapping succeeds.
        "large_mapping": lambda: mmap.mmap(-1, 1024 * MIB, mmap.MAP_PRIVATE).close(),
        "reserve_addresses": lambda: mmap.mmap(-1, 65536 * MIB, mmap.MAP_PRIVATE, prot=0).close(),
        "many_threads": lambda: in_child(lambda: start_threads(24)),
    }


def main(user, skipped, device):
    {"same": lambda: None, "unprivileged": become_unprivileged, "container_root": become_container_root}[user]()
    with private_folder() as folder, private_folder() as outside, private_folder() as shared:
        write_file(outside, "secret", b"secret").chmod(0o600)
        write_file(shared, "header", b"shared")
        shared.chmod(0o755)
        servers = {
            "tcp": listener(socket.AF_INET, ("127.0.0.1", 0)),
            "udp": listener(socket.AF_INET, ("127.0.0.1", 0), socket.SOCK_DGRAM),
            "unix_stream": listener(socket.AF_UNIX, str(outside / "stream")),
            "unix_datagram": listener(socket.AF_UNIX, str(outside / "datagram"), socket.SOCK_DGRAM),
            "unix_abstract": listener(socket.AF_UNIX, f"\0kernelbench-test-{os.getpid()}"),
        }
        policy = Policy(
            folder,
            (shared,),
            gpu=device == "gpu",
            memory_bytes=512 * MIB,
            file_bytes=MIB,
            processes=16,
            skip_layers=tuple(filter(None, skipped.split(","))),
        )
        ours, theirs = socket.socketpair()
        buffer = ctypes.create_string_buffer(b"expected output")
        if not (bystander := os.fork()):
            theirs.close()
            signal.alarm(60)
            signal.pause()
        try:
            if not (child := os.fork()):
                os.setsid()
                actions = probes(outside, shared, servers, bystander, buffer, theirs)
                layers = confine(policy)
                theirs.send(b"!")
                reached = {name: succeeds(action) for name, action in actions.items()}
                print(json.dumps({"layers": layers, "uid": os.getuid(), "reached": reached}), flush=True)
                os._exit(0)
            theirs.close()
            ours.recv(1)
            if has_default_acl(folder):  # without one, only write_file is sure to give a readable file
                os.umask(0o077)
            (folder / "late").write_text("late")
            memory = os.memfd_create("input")
            os.write(memory, b"input")
            socket.send_fds(ours, [b"!"], [memory])
            os.waitpid(child, 0)
        finally:
            os.kill(bystander, signal.SIGKILL)
            os.waitpid(bystander, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
