"""Generated problems of the kinds that language models run, in bfloat16 and at several workloads."""

from kernelbench_env.problems.generator.language_models import attention, layers, losses, routing
from kernelbench_env.problems.generator.language_models.sheet import Sheet

# Each with its level. By the id's remainder, so that every range has the same mix.
_FAMILIES = (
    *((layers.norm, 2), (layers.linear, 3), (attention.decode, 5), (attention.rotary, 2), (losses.of_logits, 2)),
    *((layers.mlp, 5), (routing.router, 4), (attention.prefill, 5), (layers.activation, 1), (routing.experts, 5)),
    *((layers.norm, 2), (layers.linear, 3), (attention.decode, 5), (attention.rotary, 2), (losses.of_logits, 2)),
    *((layers.mlp, 5), (routing.combination, 2), (attention.prefill, 5), (layers.norm, 2), (losses.with_head, 4)),
)


def level(number: int) -> int:
    return _FAMILIES[number % len(_FAMILIES)][1]


def written(number: int, gpu: bool) -> Sheet:
    _FAMILIES[number % len(_FAMILIES)][0](sheet := Sheet(number, gpu))
    return sheet
