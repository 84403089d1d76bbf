"""An endless supply of problems, each a function of its id alone.

Runs record ids, so no change here may alter what an id gives: a test pins their digests. New kinds of problem need a
new prefix. For the same reason the size is part of the id, and never read from the device. `generated/7` and
`generated/cpu/7` have the same operators, as have `generated/llm/7` and `generated/llm/cpu/7`.
"""

from collections.abc import Callable

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.generator import blocks, language_models, steps
from kernelbench_env.problems.generator.draft import Draft

MOST_AT_ONCE = 1_000_000

# By the id's remainder, so that every range has the same mix. Single operators are few, so they come seldom.
_LEVELS = (1, 2, 3, 4, 5, 4, 4, 2, 4, 5, 4, 3, 4, 5, 4, 4, 5, 4, 4, 5)


def generated_problems(numbers: range, gpu: bool, levels: range | None = None, llm: bool = False) -> list[Problem]:
    if len(numbers) > MOST_AT_ONCE:
        raise InputError(f"A range of generated problems holds at most {MOST_AT_ONCE:,}, not {len(numbers):,}.")
    prefix, problems = f"generated/{'llm/' * llm}{'cpu/' * (not gpu)}", []
    for number in numbers:
        level = language_models.level(number) if llm else _level(number)
        if levels is None or level in levels:
            text = language_models.written(number, gpu) if llm else _written(number, gpu)
            problems.append(Problem(id=f"{prefix}{number}", name=text.name(), level=level, source=text.source()))
    if not problems:
        raise InputError(f"That range has no generated problem of that level. Levels run from 1 to {max(_LEVELS)}.")
    return problems


def sized_for(problem: Problem) -> str | None:
    """The kind of device, if it is a generated problem."""
    if not problem.id.startswith("generated/"):
        return None
    return "cpu" if "/cpu/" in problem.id else "cuda"


def _level(number: int) -> int:
    return _LEVELS[number % len(_LEVELS)]


def _written(number: int, gpu: bool) -> Draft:
    _WRITERS[_level(number)](draft := Draft(number, gpu))
    return draft


def _elementwise(draft: Draft) -> None:
    steps.begin(draft)
    draft.choice((steps.activation, steps.activation, steps.combination, steps.per_feature))(draft)


def _reduction(draft: Draft) -> None:
    step = draft.choice((steps.reduction, steps.reduction, steps.norm, steps.ending, steps.scan, steps.resampling))
    steps.begin(draft, steps.GRIDS if step is steps.resampling else steps.LAYOUTS)
    step(draft)


def _product(draft: Draft) -> None:
    steps.begin(draft)
    steps.product(draft)


def _chain(draft: Draft) -> None:
    """Activations alternate with steps that bring both signs back, so that none of them can be left out."""
    steps.begin(draft)
    length = draft.between(2, 5)
    product_at = draft.choice((0, 0, 0, 1, None, None))
    unused = [steps.combination, steps.combination, steps.per_feature, steps.norm, steps.norm]
    unused += [steps.resampling] if draft.is_grid else []
    for place in range(length):
        if place == product_at:
            steps.product(draft)
        elif draft.signed and not draft.curved and draft.chance(75):
            steps.activation(draft)
        else:
            step = draft.choice(unused)
            unused = [other for other in unused if other is not step] or [steps.combination]
            step(draft)
    if draft.chance(50):
        if draft.signed and not draft.curved:  # or a sum of what is linear or normalised would have a shortcut
            steps.activation(draft)
        draft.choice((steps.reduction, steps.reduction, steps.ending, steps.ending, steps.scan))(draft)


def _block(draft: Draft) -> None:
    draft.choice(blocks.BLOCKS)(draft)


_WRITERS: dict[int, Callable[[Draft], None]] = {1: _elementwise, 2: _reduction, 3: _product, 4: _chain, 5: _block}
