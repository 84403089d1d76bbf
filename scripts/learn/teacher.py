"""A program in place of a teacher model. Its answers are right, and terse, since on a CPU every token costs time."""

from scripts.learn.problems import Chain

STYLES = ("slow", "fast", "slow", "lazy")
"""In turn. Only the reward can tell the student which is best."""

_ANSWER = '''```python
import torch
import torch.nn.functional as F
from torch.utils.cpp_extension import load_inline
class ModelNew(torch.nn.Module):
  def forward(self, x):
    {forward}
ext = load_inline("k", """
at::Tensor f(at::Tensor a) {{
  auto b = empty_like(a);
  float *p = (float*)a.data_ptr(), *q = (float*)b.data_ptr();
  for (long n = a.numel(); n--;) {{
    {number} x = *p++;
    {steps}
    *q++ = x;
  }}
  return b;
}}""", functions="f"{flags})
```'''


def answer(chain: Chain, style: str) -> str:
    """`fast` is one vectorised pass, `slow` is unoptimised and in double, and `lazy` leaves two steps to torch."""
    own = chain.in_cpp[:1] if style == "lazy" else chain.in_cpp
    *before, last = ["ext.f(x)", *chain.in_torch[len(own) :]]
    return _ANSWER.format(
        forward="\n    ".join([*(f"x = {step}" for step in before), f"return {last}"]),
        number="double" if style == "slow" else "float",
        steps="\n    ".join(f"x = {step};" for step in own),
        flags="" if style == "slow" else ', extra_cflags=["-Ofast"]',
    )
