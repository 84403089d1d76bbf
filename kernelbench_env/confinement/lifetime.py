"""Keeps a confined command from outliving the process that started it."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

_SCRIPT = 'read line || { kill -s KILL -- "-$1"; [ -z "$2" ] || rm -rf -- "$2"; }'


@contextlib.contextmanager
def ending_with_us(group: int, folder: Path | None = None) -> Iterator[None]:
    """Kills the group and removes the folder if this process dies without the chance to.

    A shell sees that as the end of its input.
    """
    argv = ["/bin/sh", "-c", _SCRIPT, "sh", str(group), str(folder or "")]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, env={}, process_group=0) as watcher:
        try:
            yield
        finally:
            watcher.kill()
