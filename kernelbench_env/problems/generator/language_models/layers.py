"""What works on each token by itself: norms, gated activations, projections and MLPs."""

from kernelbench_env.problems.generator.language_models import weights
from kernelbench_env.problems.generator.language_models.sheet import BF16, Sheet

_GATES = (
    *[("swiglu", "SiLU", "F.silu({0})")] * 3,
    ("geglu", "GELU", "F.gelu({0})"),
    ("geglu", "tanh GELU", 'F.gelu({0}, approximate="tanh")'),
    ("reglu", "squared ReLU", "F.relu({0}).square()"),
)
_INTERMEDIATE = (2816, 4864, 5632, 6144, 8192, 8960, 9728, 11008, 12288, 14336)


def gate(sheet: Sheet) -> tuple[str, str, str]:
    """Its name, the activation's name, and the activation's code."""
    return sheet.choice(_GATES)


def norm(sheet: Sheet) -> None:
    hidden, shape = weights.hidden_size(sheet), "num_tokens, hidden_size"
    sheet.workloads("num_tokens", sheet.fitting(hidden))
    sheet.normal("x", shape)
    place = sheet.choice(("before", "before", "before", "after", "gated", "none"))
    kind, eps = sheet.choice(("rms", "rms", "rms", "offset_rms", "layer")), sheet.choice(("1e-5", "1e-6"))
    if place == "before":
        sheet.say("add", "Adds to the residual stream, and returns that too.")
        sheet.write(f"residual = x + {sheet.normal('residual', shape)}", "y = residual.float()")
    elif place == "gated":
        sheet.say("gated", "Gates its input with SiLU.")
        sheet.write(f"y = x.float() * F.silu({sheet.normal('gate', shape)}.float())")
    else:
        sheet.write("y = x.float()")
    small = f"nn.Parameter(torch.randn(hidden_size, {BF16}) / 4)"
    weight = sheet.layer("weight", small) if kind == "offset_rms" else weights.norm_weight(sheet, "weight")
    if kind == "layer":
        sheet.say("layer_norm", "Applies a layer norm.")
        bias = sheet.layer("bias", small)
        sheet.write(f"y = F.layer_norm(y, y.shape[-1:], {weight}.float(), {bias}.float(), {eps})")
    else:
        sheet.say(f"{kind}_norm", "Applies an RMS norm.")
        sheet.write(
            f"y = y * torch.rsqrt(y.square().mean(dim=-1, keepdim=True) + {eps})",
            f"y = y * {weight}.float()" if kind == "rms" else f"y = y * (1 + {weight}.float())",
        )
    if place == "after":
        sheet.say("add", "Adds the result to the residual stream.")
        sheet.write(f"y = y + {sheet.normal('residual', shape)}")
    result = _quantised(sheet) if sheet.chance(20) and place != "after" else "y.to(x.dtype)"
    sheet.write(f"return {result}{', residual' * (place == 'before')}")


def activation(sheet: Sheet) -> None:
    width = sheet.size("intermediate_size", (160, 256, 352), (768, 1408, 2048, *_INTERMEDIATE))
    sheet.workloads("num_tokens", sheet.fitting(2 * width))
    sheet.normal("x", "num_tokens, 2 * intermediate_size")
    (name, words, code), interleaved = gate(sheet), sheet.chance(25)
    sheet.say(name, f"A {words} gate, whose two parts {'are interleaved' if interleaved else 'lie side by side'}.")
    sheet.write("y = x.float()")
    if sheet.chance(25):
        sheet.say("bias", "A bias comes first.")
        sheet.write(f"y = y + {sheet.layer('bias', f'nn.Parameter(torch.randn(2 * intermediate_size, {BF16}) / 4)')}")
    sheet.write("gate, up = y[:, 0::2], y[:, 1::2]" if interleaved else "gate, up = y.chunk(2, dim=-1)")
    sheet.write(f"y = {code.format('gate')} * up")
    result = _quantised(sheet) if sheet.chance(25) else "y.to(x.dtype)"
    sheet.write(f"return {result}")


def linear(sheet: Sheet) -> None:
    hidden = weights.hidden_size(sheet, 5120)
    outputs = sheet.size("out_features", (64, 160, 256), (1024, 2048, 2560, 3072, 4096, 6144, 8192, 11008))
    sheet.workloads("num_tokens", sheet.fitting(max(hidden, outputs), 2 * hidden * outputs))
    sheet.normal("x", "num_tokens, hidden_size")
    if sheet.chance(25):
        _norm_first(sheet, "x")
    sheet.say("linear", "Applies a linear layer.")
    weights.use_format(sheet, kind := sheet.choice(weights.QUANTISED))
    arguments = ["x", weights.projection(sheet, kind, "weight", "out_features", "hidden_size")]
    if sheet.chance(30):
        arguments.append(sheet.layer("bias", f"nn.Parameter(torch.randn(out_features, {BF16}) / 4)"))
    result, ending = f"F.linear({', '.join(arguments)})", sheet.choice(("", "", "residual", "lora"))
    if ending == "residual":
        sheet.say("add", "The result is added to the residual stream.")
        result += f" + {sheet.normal('residual', 'num_tokens, out_features')}"
    elif ending == "lora":
        sheet.say("lora", "It has a low-rank adapter.")
        sheet.size("rank", (4, 8), (8, 16, 32, 64))
        down = weights.parameter(sheet, "lora_a", "rank, hidden_size", "hidden_size")
        up = weights.parameter(sheet, "lora_b", "out_features, rank", "rank")
        sheet.write(f"adapted = F.linear(F.linear(x, {down}), {up})")
        result += " + 0.5 * adapted"
    sheet.write(f"return {result}")


def mlp(sheet: Sheet) -> None:
    hidden = weights.hidden_size(sheet, 4096)
    fitting = [size for size in _INTERMEDIATE if size > hidden]
    width = sheet.size("intermediate_size", (224, 256, 352), fitting)
    sheet.workloads("num_tokens", sheet.fitting(width, 6 * hidden * width))
    sheet.normal("x", "num_tokens, hidden_size")
    extent, (name, words, code) = sheet.choice(("half", "whole", "block")), gate(sheet)
    source = _norm_first(sheet, "y") if extent == "block" else "x"
    if extent == "half":
        sheet.say(f"{name}_projection", f"The gate and up projections of an MLP, gated with {words}.")
    else:
        sheet.say(f"{name}_mlp", f"Applies an MLP gated with {words}{', and adds the input' * (extent == 'block')}.")
    weights.use_format(sheet, kind := sheet.choice((*weights.QUANTISED, *[weights.PLAIN] * 4)))
    for part in ("gate", "up"):
        matrix = weights.projection(sheet, kind, f"{part}_proj", "intermediate_size", "hidden_size")
        sheet.write(f"{part} = F.linear({source}, {matrix})")
    result = f"{code.format('gate')} * up"
    if extent != "half":
        matrix = weights.projection(sheet, kind, "down_proj", "hidden_size", "intermediate_size")
        result = f"{'x + ' * (extent == 'block')}F.linear({result}, {matrix})"
    sheet.write(f"return {result}")


def _norm_first(sheet: Sheet, target: str) -> str:
    sheet.say("rms_norm", "Starts with an RMS norm.")
    weights.define_rms_norm(sheet)
    sheet.write(f"{target} = rms_norm(x, {weights.norm_weight(sheet, 'norm_weight')})")
    return target


def _quantised(sheet: Sheet) -> str:
    """The code of `y` in eight bits, and of its scales."""
    kind, grouped = sheet.choice(("fp8", "int8")), sheet.chance(40)
    sheet.size("group_size", (32,), (128,))
    sheet.say(f"to_{kind}", f"Quantises the result to {kind}, with a scale for each {'group' if grouped else 'token'}.")
    sheet.write(f"y = y.detach(){'.unflatten(-1, (-1, self.group_size))' * grouped}")
    sheet.write(f"scale = y.abs().amax(dim=-1, keepdim=True).clamp(min=1e-8) / {448 if kind == 'fp8' else 127}")
    cast = "to(torch.float8_e4m3fn)" if kind == "fp8" else "round().to(torch.int8)"
    return f"(y / scale).{cast}{'.flatten(1)' * grouped}, scale.squeeze(-1)"
