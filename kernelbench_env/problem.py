"""One problem in KernelBench's format."""

import hashlib

from pydantic import Field

from kernelbench_env.verdict import Record


class Problem(Record):
    id: str = Field(description="`1/19` for KernelBench, `starter/relu` for the starter pack, else the file's name.")
    name: str
    level: int | None = None
    source: str = Field(description="Python that defines `Model`, `get_inputs` and `get_init_inputs`.")

    @property
    def digest(self) -> str:
        """Keys caches and records, since the problem behind an id can change between dataset versions."""
        return hashlib.sha256(self.source.encode()).hexdigest()
