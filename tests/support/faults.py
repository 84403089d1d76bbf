import os
from pathlib import Path


def cut(path: Path, size: int) -> None:
    path.chmod(0o644)
    os.truncate(path, size)
