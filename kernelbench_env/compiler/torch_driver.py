"""Runs torch's own extension builder, in a process of its own: `torch_driver.py describe|build`.

It reads `call.json` in the current folder and imports nothing from this package.
"""

import json
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

STARTED = "torch is ready to build"


def describe(extension: Any, call: dict[str, Any]) -> None:
    """Has torch write its ninja files, since they hold the flags of whichever version is installed."""
    import torch

    extension._run_ninja_build = lambda *args, **kwargs: None
    found: dict[str, Any] = {"torch": torch.__version__, "python_include": sysconfig.get_path("include")}
    for kind in ("cpp", "cuda") if call["cuda"] and torch.version.cuda else ("cpp",):
        os.mkdir(kind)
        extension.load_inline(kind, "", "//" if kind == "cuda" else None, build_directory=os.path.abspath(kind))
        found[kind] = dict(re.findall(r"^(\w+) = (.*)$", Path(kind, "build.ninja").read_text(), re.MULTILINE))
    Path("described.json").write_text(json.dumps(found))


def build(extension: Any, call: dict[str, Any]) -> None:
    print(STARTED, flush=True)
    try:
        getattr(extension, call["function"])(**call["arguments"], build_directory=os.getcwd())
    except Exception as error:
        sys.exit(str(error) or repr(error))


if __name__ == "__main__":
    from torch.utils import cpp_extension

    # Loading the library would run the submission's code, which is the runner's job.
    setattr(cpp_extension, "_import_module_from_library", lambda *args, **kwargs: None)  # noqa: B010
    {"describe": describe, "build": build}[sys.argv[1]](cpp_extension, json.loads(Path("call.json").read_text()))
