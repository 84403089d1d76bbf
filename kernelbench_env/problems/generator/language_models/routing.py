"""Mixtures of experts: choosing them, running them, and adding up what they give."""

from kernelbench_env.problems.generator.language_models import layers, weights
from kernelbench_env.problems.generator.language_models.sheet import Sheet

_GATES = "torch.randn(num_tokens, top_k).softmax(dim=-1)"


def router(sheet: Sheet) -> None:
    """Its scores are in float32, as in real models: in bfloat16 many would tie."""
    count = sheet.size("num_experts", (32, 64), (32, 64, 64, 128, 160, 256, 384))
    sheet.size("top_k", (2, 4), (2, 4, 6, 8, 8))
    hidden, projects = weights.hidden_size(sheet), sheet.chance(40)
    sheet.workloads("num_tokens", sheet.fitting(hidden, 2 * hidden * count) if projects else sheet.fitting(count))
    sheet.say("router", "Chooses each token's experts, best first, and gives their weights.")
    if projects:
        sheet.normal("x", "num_tokens, hidden_size")
        matrix = weights.parameter(sheet, "weight", "num_experts, hidden_size", "hidden_size")
        sheet.write(f"logits = F.linear(x.float(), {matrix}.float())")
    else:
        sheet.input("logits", "torch.randn(num_tokens, num_experts)")
    kind = sheet.choice(("softmax", "softmax", "topk_softmax", "sigmoid", "grouped"))
    if kind == "softmax":
        sheet.say(kind)
        sheet.write("gates, experts = logits.softmax(dim=-1).topk(self.top_k, dim=-1)")
    elif kind == "topk_softmax":
        sheet.say(kind, "The softmax is over those that are chosen.")
        sheet.write("top, experts = logits.topk(self.top_k, dim=-1)", "gates = top.softmax(dim=-1)")
    else:
        sheet.say(kind, "A bias on the sigmoid scores bears only on the choice.")
        bias = sheet.buffer("bias", "torch.randn(num_experts) / 10")
        sheet.write("scores = logits.sigmoid()", f"choice = scores + {bias}")
        if kind == "grouped":
            _best_groups(sheet)
        sheet.write(
            "experts = choice.topk(self.top_k, dim=-1).indices",
            "gates = scores.gather(-1, experts)",
            f"gates = {sheet.choice((1.5, 2.5))} * gates / gates.sum(dim=-1, keepdim=True)",
        )
    sheet.write("return gates, experts.to(torch.int32)")


def combination(sheet: Sheet) -> None:
    hidden, top_k = weights.hidden_size(sheet), sheet.size("top_k", (2, 4), (2, 4, 6, 8))
    sheet.workloads("num_tokens", sheet.fitting(hidden * top_k))
    sheet.say("combine_experts", "Gathers each token's rows of the experts' output, and adds them up by their weights.")
    sheet.normal("outputs", "num_tokens * top_k, hidden_size")
    sheet.input("rows", "torch.randperm(num_tokens * top_k, dtype=torch.int32).view(num_tokens, top_k)")
    sheet.input("gates", _GATES)
    sheet.write("y = (outputs[rows].float() * gates[:, :, None]).sum(dim=1)")
    if sheet.chance(40):
        sheet.say("shared", "A shared expert has a gate of its own.")
        shared, gate = sheet.normal("shared", "num_tokens, hidden_size"), sheet.normal("shared_gate", "num_tokens, 1")
        sheet.write(f"y = y + {shared} * {gate}.float().sigmoid()")
    if sheet.chance(50):
        sheet.say("add", "The sum is added to the residual stream.")
        sheet.write(f"y = y + {sheet.normal('residual', 'num_tokens, hidden_size')}")
    sheet.write("return y.to(outputs.dtype)")


def experts(sheet: Sheet) -> None:
    hidden = weights.hidden_size(sheet, 2560)
    width = sheet.size("intermediate_size", (32, 48, 64), (512, 768, 1024, 1408))
    sheet.size("num_experts", (4, 6), (8, 8, 12, 16))
    top_k = sheet.size("top_k", (2,), (2, 2, 4))
    sheet.workloads("num_tokens", sheet.fitting(top_k * max(hidden, 2 * width), 12 * top_k * hidden * width))
    name, words, code = layers.gate(sheet)
    sheet.say(f"{name}_experts", f"Sends each token through its experts, MLPs gated with {words}, and adds them up.")
    sheet.normal("x", "num_tokens, hidden_size")
    sheet.input("experts", "torch.rand(num_tokens, num_experts).topk(top_k).indices.to(torch.int32)")
    sheet.input("gates", _GATES)
    first = weights.parameter(sheet, "gate_up", "num_experts, 2 * intermediate_size, hidden_size", "hidden_size")
    second = weights.parameter(sheet, "down", "num_experts, hidden_size, intermediate_size", "intermediate_size")
    sheet.write(
        "out = torch.zeros_like(x, dtype=torch.float32)",
        f"for expert, (gate_up, down) in enumerate(zip({first}, {second})):",
        "    tokens, places = torch.where(experts == expert)",
        "    gate, up = F.linear(x[tokens], gate_up).chunk(2, dim=-1)",
        f"    out.index_add_(0, tokens, F.linear({code.format('gate')} * up, down) * gates[tokens, places, None])",
        "return out.to(x.dtype)",
    )


def _best_groups(sheet: Sheet) -> None:
    sheet.constant("num_groups", 8)
    sheet.constant("top_groups", sheet.choice((3, 4)))
    sheet.say("", "Only the groups with the best two experts' sums are open.")
    sheet.write(
        "groups = choice.unflatten(-1, (self.num_groups, -1))",
        "best = groups.topk(2, dim=-1).values.sum(dim=-1).topk(self.top_groups, dim=-1).indices",
        "closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(-1, best, False)",
        'choice = groups.masked_fill(closed[..., None], float("-inf")).flatten(1)',
    )
