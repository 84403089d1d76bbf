"""A model's weights, plain or quantised. A projection keeps the variance of what it is given.

Quantised weights are arguments of `forward`, and so are new in every call. As parameters, the best-paid answer would
dequantise them once and keep the result, which is of no use to someone who quantised to save memory.
"""

from kernelbench_env.problems.generator.language_models.sheet import BF16, Sheet

PLAIN, QUANTISED = "bf16", ("int8", "int4", "int4", "int4_zeros", "fp8", "fp8_blocks")

_DESCRIPTIONS = {
    "int8": "Weights are int8, with a scale for each output channel.",
    "int4": "Weights are int4, two to a byte with the low bits first, and have a scale for each group of inputs.",
    "int4_zeros": "Weights are int4, two to a byte with the low bits first, and have a scale and a zero by group.",
    "fp8": "Weights are fp8, with a scale for each output channel.",
    "fp8_blocks": "Weights are fp8, with a scale for each square block.",
}
_BY_CHANNEL = """def dequantize(weight, scale):
    return weight.to(torch.bfloat16) * scale[:, None]"""
_INT4 = """def dequantize(packed, scale{}):
    weight = torch.stack([packed & 15, packed >> 4], dim=-1).view(*scale.shape, -1)
    return ((weight.to(torch.bfloat16) - {}) * scale[:, :, None]).flatten(1)"""
_BY_BLOCK = """def dequantize(weight, scale):
    rows, columns = scale.shape
    blocks = weight.float().view(rows, -1, columns, weight.shape[1] // columns)
    return (blocks * scale[:, None, :, None]).view(weight.shape).to(torch.bfloat16)"""
_HELPERS = {"int8": _BY_CHANNEL, "fp8": _BY_CHANNEL, "fp8_blocks": _BY_BLOCK}
_HELPERS |= {"int4": _INT4.format("", "8"), "int4_zeros": _INT4.format(", zero", "zero[:, :, None]")}
_DEVIATIONS = {"int8": " / 73", "int4": " / 5", "int4_zeros": " / 5"}  # undone by the scale
_RMS_NORM = """def rms_norm(x, weight):
    y = x.float()
    y = y * torch.rsqrt(y.square().mean(dim=-1, keepdim=True) + {})
    return (y * weight.float()).to(x.dtype)"""


def hidden_size(sheet: Sheet, most: int = 8192) -> int:
    sizes = (768, 896, 1024, 1536, 2048, 2304, 2560, 3072, 3584, 4096, 4096, 5120, 7168, 8192)
    return sheet.size("hidden_size", (64, 96, 128, 192), [size for size in sizes if size <= most])


def parameter(sheet: Sheet, name: str, shape: str, inputs: str) -> str:
    return sheet.layer(name, f"nn.Parameter(torch.randn({shape}, {BF16}) / {inputs}**0.5)")


def norm_weight(sheet: Sheet, name: str, size: str = "hidden_size") -> str:
    return sheet.layer(name, f"nn.Parameter(1 + torch.randn({size}, {BF16}) / 4)")


def define_rms_norm(sheet: Sheet) -> None:
    sheet.helper(_RMS_NORM.format(sheet.choice(("1e-5", "1e-6"))))


def use_format(sheet: Sheet, kind: str) -> None:
    """Once, before any `projection` of that kind. Every size of a projection is a multiple of a group and a block."""
    sheet.size("group_size", (16, 32), (32, 64, 128, 128))
    sheet.size("block_size", (32,), (128,))
    if kind != PLAIN:
        sheet.helper(_HELPERS[kind])
        sheet.say(kind, _DESCRIPTIONS[kind])


def projection(sheet: Sheet, kind: str, name: str, outputs: str, inputs: str) -> str:
    """The code of a matrix in bfloat16."""
    if kind == PLAIN:
        return parameter(sheet, name, f"{outputs}, {inputs}", inputs)
    if kind == "int8":
        draw, scales = f"torch.randint(-127, 128, ({outputs}, {inputs}), dtype=torch.int8)", f"{outputs}, {BF16}"
    elif kind.startswith("int4"):
        draw = f"torch.randint(0, 256, ({outputs}, {inputs} // 2), dtype=torch.uint8)"
        scales = f"{outputs}, {inputs} // group_size, {BF16}"
    else:
        draw = f"torch.randn({outputs}, {inputs}, {BF16}).to(torch.float8_e4m3fn)"
        scales = f"{outputs}, {BF16}" if kind == "fp8" else f"{outputs} // block_size, {inputs} // block_size"
    parts = [sheet.input(name, draw)]
    parts += [sheet.input(f"{name}_scale", f"(torch.rand({scales}) + 0.5) / {inputs}**0.5{_DEVIATIONS.get(kind, '')}")]
    if kind == "int4_zeros":
        zeros = f"torch.randint(6, 10, ({outputs}, {inputs} // group_size), dtype=torch.uint8)"
        parts += [sheet.input(f"{name}_zero", zeros)]
    return f"dequantize({', '.join(parts)})"
