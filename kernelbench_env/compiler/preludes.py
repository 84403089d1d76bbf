"""What each half of a split .cu file starts with, in place of what torch's headers and nvcc would have declared."""

import re

from kernelbench_env.compiler.cpp_text import DIRECTIVE, NotUnderstood, defined_macros, masked, words
from kernelbench_env.compiler.prebuilt import NATIVE, Vocabulary
from kernelbench_env.compiler.split import TORCH_WORD

_HALF = r"\bhalf2?\b|__half|2half|bfloat16"
_HALF_HEADERS = ("cuda_fp16.h", "cuda_bf16.h")
# Each costs nvcc time, so a kernel gets it only if it mentions something of the kind.
_DEVICE_HEADERS = {
    _HALF: _HALF_HEADERS,
    r"\bstd\b": ("algorithm", "limits", "type_traits", "utility"),
    r"\bCU[a-z_]|\bCUDA_VERSION\b": ("cuda.h",),
    r"\b(?:Half|BFloat16)\b": ("c10/util/Half.h", "c10/util/BFloat16.h"),
    r"\bC10_(?!CUDA_)|\bCUDA_KERNEL_ASSERT\b": ("c10/macros/Macros.h",),
    r"TensorAccessor": ("ATen/core/TensorAccessor.h",),
    r"\bacc_type\b": ("ATen/AccumulateType.h",),
}
_NAMESPACES = "namespace c10 {} namespace at { using namespace c10; } namespace torch { using namespace at; }\n"


def for_host(text: str) -> str:
    return NATIVE["host.h"] + (_including(_HALF_HEADERS) if re.search(_HALF, masked(text)) else "")


def for_device(text: str, vocabulary: Vocabulary) -> str:
    code = masked(text)
    visible = DIRECTIVE.sub("", code)
    used = words(visible)
    for directive in DIRECTIVE.finditer(code):
        # A macro that only the host code uses, such as CHECK_INPUT, may mention anything.
        defines = defined_macros(directive[0])
        for_host_only = defines and not defines & used and TORCH_WORD.search(directive[0])
        if directive["word"] != "include" and not for_host_only:
            visible += f"\n{directive[0]}"
    for name in (words(visible) & vocabulary.beyond_device) - defined_macros(code):
        if not name.startswith(("C10_", "CUDA_KERNEL_ASSERT")):
            raise NotUnderstood(f"a kernel uses the macro {name}")
    headers = "".join(_including(names) for pattern, names in _DEVICE_HEADERS.items() if re.search(pattern, visible))
    return NATIVE["device.h"] + headers + (_NAMESPACES if re.search(r"\b(?:at|torch)::", visible) else "")


def _including(headers: tuple[str, ...]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)
