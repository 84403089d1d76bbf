"""Example completions for the quickstart. They were written for this package, and are not sampled from a policy."""

from pathlib import Path

from kernelbench_env.errors import InputError
from kernelbench_env.system.resources import read_text

KINDS = ("good", "slow", "wrong", "broken")


def example_answers(language: str) -> dict[str, list[str]]:
    """Completions by problem id, one of each of `KINDS` and in that order."""
    written = {path.parts[-3]: path.parents[1] for path in sorted(Path(__file__).parent.glob("*/*/good.md"))}
    if language not in written:
        raise InputError(f"There are no example answers in {language!r}, only in {', '.join(written)}.")
    folders = sorted(path for path in written[language].iterdir() if path.is_dir())
    return {f"starter/{folder.name}": [read_text(folder / f"{kind}.md") for kind in KINDS] for folder in folders}
