"""How far a command has come."""

import time
from dataclasses import dataclass, field


@dataclass
class Progress:
    unit: str
    done: int = 0
    total: int | None = None
    _started: float = field(default_factory=time.monotonic, init=False)

    def __post_init__(self) -> None:
        self._resumed_at = self.done

    def seconds_left(self) -> float | None:
        """At the pace since this start, which what an earlier one did says nothing about."""
        if self.total is None or self.done <= self._resumed_at:
            return None
        return (time.monotonic() - self._started) * max(0, self.total - self.done) / (self.done - self._resumed_at)
