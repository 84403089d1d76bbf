"""The code that draws a `random` input.

A definition gives only a name, a shape and a dtype, so the formats' own runners go by conventional names to draw what
needs a range, and so do we. Each range is made from a plain draw in a way that survives the judge's variations of it,
or else is off centre, which the judge leaves alone. Norms' weights are drawn too, where a runner would make them ones.
"""

import re

from kernelbench_env.problems.definitions.schema import Tensor
from kernelbench_env.problems.files import NotAProblem

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_INTEGERS = {"bool": "0, 2", "int8": "-128, 128", **dict.fromkeys(("int16", "int32", "int64"), "-1024, 1024")}
_UNIFORM = "torch.empty({shape}, dtype={dtype}).uniform_"
_DECAYS = {
    "A": _UNIFORM + "(-1, -0.001)",
    "A_log": _UNIFORM + "(-5, -1)",
    "A_cumsum": _UNIFORM + "(-0.1, 0).cumsum(-1)",
    "g": _UNIFORM + "(-5, 0)",
}
_NORMAL = "torch.randn({shape}, dtype={dtype})"


def drawn(name: str, tensor: Tensor, sizes: list[str], reference: str) -> str:
    """`sizes` is the code of its shape."""
    if tensor.dtype in _FLOATS:
        code = _floats(name, (tensor.description or "").lower(), sizes, reference)
    elif tensor.dtype in _FP8:
        code = "torch.randn({shape}).clamp(-2, 2).to({dtype})"
    elif tensor.dtype in _INTEGERS:
        code = f"torch.randint({_INTEGERS[tensor.dtype]}, {{shape}}, dtype={{dtype}})"
    else:
        raise NotAProblem(f"it has a random input of dtype {tensor.dtype!r}, which we cannot draw")
    code = code.format(shape=f"[{', '.join(sizes)}]", dtype=f"torch.{tensor.dtype}")
    return code + ".item()" * (tensor.shape is None)


def _floats(name: str, description: str, sizes: list[str], reference: str) -> str:
    is_square = len(sizes) > 1 and sizes[-1] == sizes[-2]
    if is_square and (name in ("attention_mask", "causal_mask") or _says(description, "attention mask", "causal")):
        return "torch.full({shape}, torch.finfo({dtype}).min, dtype={dtype}).triu(1)"
    if re.fullmatch(r"(x|text|aspect_ratio|drop|attention)_mask", name) or (
        name.endswith("_mask") and re.search(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked", description)
    ):
        return "torch.randint(0, 2, {shape}).to({dtype})"
    if wave := re.fullmatch(r"(?:rope_)?(cos|sin)(?:_cached)?", name):
        return f"{_NORMAL}.{wave[1]}()"
    if re.fullmatch(r"(\w+_)?(r?std|var|variance)\d*", name):
        return f"{_NORMAL}.abs() + 0.1"
    if name in _DECAYS and re.search(r"\bexp2?\(", reference):  # `A` is also what a matrix product's operand is called
        return _DECAYS[name]
    if re.fullmatch(r"probs|(attn|attention|routing)_weights", name) or _says(description, "softmax", "output"):
        return "torch.randn({shape}).softmax(-1).to({dtype})"
    if len(sizes) > 1 and re.fullmatch(r"(weight|\w+_(weights?|projs?|weight_matrix))\d*", name):
        return f"{_NORMAL} / {sizes[-1]} ** 0.5"
    return _NORMAL


def _says(description: str, *phrases: str) -> bool:
    return all(phrase in description for phrase in phrases)
