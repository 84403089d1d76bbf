"""New namespaces. There is none for PIDs: entering one takes a fork, and CUDA failed to start in one."""

import os

from .kernel import call, write_setting

MOUNT = 0x00020000
IPC = 0x08000000
USER = 0x10000000
NETWORK = 0x40000000


def unshare(kinds: int) -> None:
    call("unshare", kinds)


def enter_user_namespace() -> None:
    """Gain the right to make the other namespaces, keeping the same uid and gid."""
    uid, gid = os.geteuid(), os.getegid()
    unshare(USER)
    # gVisor has no setgroups file, and does not need one.
    if os.path.exists("/proc/self/setgroups"):
        write_setting("/proc/self/setgroups", "deny")
    write_setting("/proc/self/uid_map", f"{uid} {uid} 1")
    write_setting("/proc/self/gid_map", f"{gid} {gid} 1")
