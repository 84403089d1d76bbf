"""One problem in KernelBench's format."""

import hashlib
import re
from pathlib import Path

from pydantic import Field

from kernelbench_env.verdict import Record

MOST_WORKLOADS = 1000
STORED_TENSORS = "STORED_TENSORS"
"""A source's last line may give this name a dict of base64 texts. Without a parenthesis, it can hide no code."""
_STORED_LINE = re.compile(rf"{STORED_TENSORS} = \{{[\w+/=:,' ]*\}}\n?")


class Problem(Record):
    id: str = Field(description="`1/19` for KernelBench, `starter/relu` for the starter pack, else the file's name.")
    name: str
    level: int | None = None
    source: str = Field(description="Python that defines `Model`, `get_inputs` and `get_init_inputs`.")

    @property
    def shown(self) -> str:
        """The source as a model reads it: without the bytes of stored tensors."""
        start = self.source.rfind("\n", 0, -1) + 1
        if _STORED_LINE.fullmatch(self.source, start):
            return f"{self.source[:start]}{STORED_TENSORS} = {{...}}  # not shown\n"
        return self.source

    @property
    def digest(self) -> str:
        """Keys caches and records, since the problem behind an id can change between dataset versions."""
        return hashlib.sha256(self.source.encode()).hexdigest()

    def save(self, path: str | Path) -> None:
        """Writes a file that the `problems` setting can name."""
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.source, encoding="utf-8")
