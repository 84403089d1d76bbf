"""Example completions for the quickstart. They were written for this package, and are not sampled from a policy."""

from pathlib import Path
from typing import get_args

from kernelbench_env.errors import InputError
from kernelbench_env.resources import read_text
from kernelbench_env.verdict import Language

KINDS = ("good", "slow", "wrong", "broken")


def example_answers(language: Language) -> dict[str, list[str]]:
    """Completions by problem id, one of each of `KINDS` and in that order."""
    if language not in get_args(Language):
        raise InputError(f"There are no example answers in {language!r}, only in {', '.join(get_args(Language))}.")
    folders = sorted(path for path in (Path(__file__).parent / language).iterdir() if path.is_dir())
    return {f"starter/{folder.name}": [read_text(folder / f"{kind}.md") for kind in KINDS] for folder in folders}
