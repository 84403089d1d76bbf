"""Applies the layers, in the order in which each still has the privileges it needs."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable

from . import checks, landlock, limits, linux, mounts, privileges, seccomp
from .policy import LAYERS, Policy, View


def confine(policy: Policy) -> tuple[str, ...]:
    """Confine this process and its descendants for good, move to the folder, and name the layers seen to work.

    The process must have one thread. Its environment, open descriptors and process group are left to the caller.
    """
    os.chdir(policy.folder)
    active: set[str] = set()
    if sys.platform == "linux":
        with privileges.keeping_parent_death_signal():
            active = _apply(policy)
    os.chdir(policy.folder)
    # A forked process may remember a temporary folder that is now out of reach.
    tempfile.tempdir = str(policy.folder)
    return tuple(name for name in LAYERS if name in active)


def _apply(policy: Policy) -> set[str]:
    view = View.of(policy)
    active: set[str] = set()

    def attempt(name: str, step: Callable[[], None]) -> None:
        if name not in policy.skip_layers:
            with contextlib.suppress(OSError):
                with checks.seen_to_work(name, policy):
                    step()
                active.add(name)

    own_users = _enter_user_namespace_if_needed(policy)
    attempt("mounts", lambda: mounts.enter(view, shared_memory_bytes=policy.file_bytes))
    own_root = "mounts" in active
    attempt("network", lambda: linux.unshare(linux.NETWORK))
    attempt("limits", lambda: limits.apply(policy))
    if not own_users:
        attempt("uid", lambda: privileges.drop_uid(view, own_root))
    if "uid" not in active:
        with contextlib.suppress(OSError):
            privileges.reclaim_folder(view.folder)
    if "limits" not in policy.skip_layers:  # even where the cap on memory has no effect
        with contextlib.suppress(OSError):
            limits.limit_processes(policy, counted_alone="uid" in active or (own_users and linux.version() >= (5, 14)))
    attempt("capabilities", privileges.drop_capabilities)
    attempt("landlock", lambda: landlock.restrict(view, own_root))
    signals_fenced = privileges.has_private_uid() or ("landlock" in active and landlock.scopes_signals())
    attempt("seccomp", lambda: seccomp.restrict(active, policy.gpu, signals_fenced, policy.chooses_cores))
    return active


def _enter_user_namespace_if_needed(policy: Policy) -> bool:
    wanted = {"mounts", "network"} - set(policy.skip_layers)
    if not wanted or privileges.can_make_namespaces():
        return False
    try:
        linux.enter_user_namespace()
    except OSError:
        return False
    return True
