"""Whether a submission's own kernels took over any of the reference's work."""

import re
from collections.abc import Iterable, Sequence

from kernelbench_env.harness.arithmetic import is_arithmetic
from kernelbench_env.harness.messages import Extension, Work

# ATen's kernels, called past the dispatcher and so past the probe. The match ends at a mangled name's length.
DIRECT_CALL = re.compile(r"_ZN2at(?:6native|3cpu|4cuda|\d+composite[a-z]+|4_ops(?=.*redispatch))(\d+)")
PROBE_SWITCHES = re.compile(r"_ZN2at\d+(enableRecordFunction|clearCallbacks|clearGlobalCallbacks|\w+able?Callback)")
# Less than this is a few elements, not an operator: the smallest real epilogue makes a pass over much of the output.
TOKEN_SHARE_OF_OUTPUT, TOKEN_SHARE_OF_ELEMENTWISE = 1 / 16, 1e-5
TOKEN_SHARE_OF_PASSES = 1e-3  # for copies, since torch makes a few of its own, as of scalars


def share(reference: Work, output_elements: int, traced: Sequence[Work]) -> float:
    """How much of torch's work is gone, in the call where the least was. More kernels cannot raise this."""
    if reference.arithmetic:
        before, after = reference.arithmetic, max(work.arithmetic for work in traced)
    else:  # a problem that only rearranges data
        before, after = reference.moved, max(work.moved + work.arithmetic for work in traced)
    if not before:
        return 1.0
    token = min(output_elements, before) * TOKEN_SHARE_OF_OUTPUT
    if not reference.contractions:
        token = max(token, before * TOKEN_SHARE_OF_ELEMENTWISE)
    if before - after > token:
        return (before - after) / before
    # Beside arithmetic, a kernel may take over only the copying, as of a shuffle or a concatenation.
    moved = reference.moved - max(work.moved + max(0, work.arithmetic - reference.arithmetic) for work in traced)
    passes = reference.moved + reference.arithmetic - reference.contractions
    return moved / (reference.moved + reference.arithmetic) if moved > max(token, passes * TOKEN_SHARE_OF_PASSES) else 0


def objection(
    reference: Work, gone: float, traced: Sequence[Work], launched: bool, extensions: Sequence[Extension]
) -> str | None:
    """Feedback if the submission took over nothing."""
    if not launched:
        return "The output is right, but no kernel of your own was launched."
    unseen = [work.unseen for work in traced if work.unseen]
    unseen += [name for extension in extensions for name in _direct_calls(extension.imports)]
    if unseen:
        return f"The output is right, but the work went through {unseen[0]}, which is not a kernel of your own."
    if not gone:
        return "The output is right, but torch still does about as much work as in the reference."
    if reference.arithmetic and not any(work.new_values for work in traced):
        return "The output is right, but torch computed every value: your kernels only pass data along."
    return None


def _direct_calls(symbols: Iterable[str]) -> Iterable[str]:
    for symbol in sorted(symbols):
        if switch := PROBE_SWITCHES.match(symbol):
            yield f"ATen under at::{switch[1]}"
        elif match := DIRECT_CALL.match(symbol):
            name = symbol[match.end() : match.end() + int(match[1])]
            words = name.removeprefix("structured_").split("_")
            # `add_Tensor`, `mm_out` and `softmax_cpu` name an operator and then a variant of it.
            stems = ("_".join(words[:count]) for count in range(len(words), 0, -1))
            if any(stem.strip("_") and is_arithmetic(stem) for stem in stems):
                yield f"ATen's {name}"
