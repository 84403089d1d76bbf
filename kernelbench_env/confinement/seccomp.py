"""The seccomp layer. It is a denylist, since the closed CUDA driver's needs cannot be listed.

A filter sees numbers, not paths or process trees. Where another layer draws a line exactly, the filter leaves it to
that layer. Where none does, the filter draws a coarser one.
"""

import errno
import os

from .bpf import ALLOW, DENY, IGNORE, Rule, fail, install, when
from .privileges import forbid_new_privileges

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


def restrict(layers: set[str], gpu: bool, signals_fenced: bool) -> None:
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
