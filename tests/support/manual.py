"""The code that the manual shows."""

import re
import shlex

from tests.support.commands import ROOT


def blocks(page: str, holding: str = "") -> list[str]:
    found = re.findall(r"^```\w*\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in found if holding in block]


def commands(page: str, beginning: str) -> list[list[str]]:
    """As words, without the variables before a command or the `&` after it."""
    lines = "".join(blocks(page)).replace("\\\n", " ").splitlines()
    bare = (re.sub(r"^([A-Z_]+=\S+ )+| &$", "", line) for line in lines)
    return [shlex.split(line, comments=True) for line in bare if line.startswith(beginning)]
