"""The seccomp layer. It is a denylist, since the closed CUDA driver's needs cannot be listed.

A filter sees numbers, not paths or process trees. Where another layer draws a line exactly, the filter leaves it to
that layer. Where none does, the filter draws a coarser one.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

from .linux import prctl
from .privileges import forbid_new_privileges
from .syscalls import ARCHITECTURES, NUMBERS

Rule = list[bytes]  # a run of BPF instructions that always returns

_LOAD, _AND, _JUMP_EQUAL, _JUMP_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_X32_CALLS = 0x40000000
_SET_SECCOMP, _MODE_FILTER = 22, 2


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value & 0xFFFFFFFF)


def fail(code: int) -> Rule:
    return [_instruction(_RETURN, 0x00050000 | code)]


ALLOW = [_instruction(_RETURN, 0x7FFF0000)]
DENY = fail(errno.EPERM)
IGNORE = fail(0)
"""Reports success without doing anything."""


def when(argument: int, values: Iterable[int], then: Rule, otherwise: Rule, mask: int = -1) -> Rule:
    """Branch on an argument's low 32 bits, which is all that the kernel reads of an int."""
    choices = list(values)
    rule = [_instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument), _instruction(_AND, mask)]
    for index, value in enumerate(choices, start=1):
        rule.append(_instruction(_JUMP_EQUAL, value, if_true=len(choices) - index + len(otherwise)))
    return rule + otherwise + then


def assemble(rules: dict[str, Rule], machine: str) -> bytes:
    if machine not in ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no system call table for {machine}")
    column, architecture = ARCHITECTURES[machine]
    # The 32-bit and x32 interfaces number their calls differently, and would slip past every rule.
    program = [_instruction(_LOAD, _ARCHITECTURE_OFFSET), _instruction(_JUMP_EQUAL, architecture, if_true=1), *DENY]
    program += [_instruction(_LOAD, _NUMBER_OFFSET), _instruction(_JUMP_AT_LEAST, _X32_CALLS, if_false=1), *DENY]
    for name, rule in rules.items():
        if (number := NUMBERS[name][column]) is not None:
            program += [_instruction(_JUMP_EQUAL, number, if_false=len(rule)), *rule]
    return b"".join(program + ALLOW)


def install(rules: dict[str, Rule]) -> None:
    program = assemble(rules, os.uname().machine)
    buffer = ctypes.create_string_buffer(program)
    prctl(_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)))


_OTHER_PROCESSES = "ptrace process_vm_readv process_vm_writev process_madvise process_mrelease pidfd_getfd kcmp"
_NAMESPACES = (
    "unshare setns mount umount2 pivot_root chroot open_tree open_tree_attr move_mount fsopen fsmount fspick "
    "mount_setattr open_by_handle_at"
)
_KERNEL_FEATURES = (
    "io_uring_setup io_uring_enter io_uring_register bpf perf_event_open userfaultfd keyctl add_key request_key "
    "syslog mq_open mq_unlink mq_notify"
)
# Honest programs make these calls (ninja, OpenMP) and stop if they fail. Ignoring them keeps every descendant in the
# group that the caller stops and kills, and on the cores that the caller chose.
_GROUPS_AND_SCHEDULING = (
    "setsid setpgid sched_setaffinity sched_setscheduler sched_setparam sched_setattr setpriority ioprio_set"
)
_FILE_METADATA = (
    "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes utimensat futimesat setxattr "
    "lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat"
)
_SYSTEM_V = "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl"

_AF_UNIX, _SOCK_STREAM, _SOCK_SEQPACKET, _SOCKET_TYPE_MASK = 1, 1, 5, 0xF
_CLONE_NAMESPACES, _CLONE_PARENT = 0x7E020000, 0x8000
_F_SETOWN, _F_SETSIG, _F_SETOWN_EX = 8, 10, 15
_TIOCSPGRP, _TIOCSTI, _TIOCLINUX, _FIOSETOWN, _SIOCSPGRP = 0x5410, 0x5412, 0x541C, 0x8901, 0x8902


def restrict(layers: set[str], gpu: bool, signals_fenced: bool, chooses_cores: bool = False) -> None:
    rules = _each(f"{_OTHER_PROCESSES} {_NAMESPACES} {_KERNEL_FEATURES}", DENY) | _each(_GROUPS_AND_SCHEDULING, IGNORE)
    rules |= _each("prlimit64 move_pages migrate_pages", when(0, [0, os.getpid()], ALLOW, DENY))
    rules |= {
        "clone": when(0, [0], ALLOW, DENY, mask=_CLONE_NAMESPACES | _CLONE_PARENT),
        # Its flags are behind a pointer. ENOSYS makes the C library fall back to clone.
        "clone3": fail(errno.ENOSYS),
        # A timer can deliver SIGCONT, and so wake a process that the judge has stopped.
        "timer_create": DENY,
        # These have the kernel send a signal, or type into the user's terminal.
        "fcntl": when(1, [_F_SETOWN, _F_SETSIG, _F_SETOWN_EX], DENY, ALLOW),
        "ioctl": when(1, [_TIOCSPGRP, _TIOCSTI, _TIOCLINUX, _FIOSETOWN, _SIOCSPGRP], DENY, ALLOW),
    }
    rules |= _socket_rules(any_unix_socket=gpu and {"mounts", "network"} <= layers)
    if chooses_cores:
        rules["sched_setaffinity"] = when(0, [0], ALLOW, IGNORE)
    if not signals_fenced:
        rules |= _signal_rules()
    if not layers & {"mounts", "uid"}:
        # Landlock does not cover metadata, nor truncation before its third version.
        rules |= _each(_FILE_METADATA, IGNORE) | {"truncate": DENY}
        if not gpu:
            rules |= _each(_SYSTEM_V, DENY)
    forbid_new_privileges()
    install(rules)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _socket_rules(any_unix_socket: bool) -> dict[str, Rule]:
    """The CUDA driver binds a unix socket at start-up, and gets a free hand where the host's are out of sight."""
    if any_unix_socket:
        return _each("socket socketpair", when(0, [_AF_UNIX], ALLOW, DENY))
    # A datagram socket can send to any address without connecting.
    connected_only = when(1, [_SOCK_STREAM, _SOCK_SEQPACKET], ALLOW, DENY, mask=_SOCKET_TYPE_MASK)
    # ENOENT is what the driver sees when it looks for an MPS server and none runs.
    return _each("socket socketpair", when(0, [_AF_UNIX], connected_only, DENY)) | {"connect": fail(errno.ENOENT)}


def _signal_rules() -> dict[str, Rule]:
    pid = os.getpid()
    own_group = [0, -pid] if os.getpgrp() == pid else []
    rules = _each("tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", when(0, [pid], ALLOW, DENY))
    return rules | {"kill": when(0, [pid, *own_group], ALLOW, DENY), "pidfd_send_signal": DENY}
