"""Small blocks of the kinds that networks are made of."""

from kernelbench_env.problems.generator import steps
from kernelbench_env.problems.generator.draft import BATCH, Draft, Size


def _mlp(draft: Draft) -> None:
    steps.begin(draft, steps.FLAT)
    kind = _feed_forward(draft)
    draft.title = kind.replace(" ", "_").lower(), f"A residual block around a two-layer {kind}."


def _classifier(draft: Draft) -> None:
    steps.begin(draft, steps.FLAT)
    for _ in range(draft.between(1, 2)):
        steps.linear(draft, steps.width(draft, "hidden_dim"))
        if draft.chance(50):
            steps.norm(draft)
        steps.activation(draft, usual=True)
    steps.linear(draft)
    steps.ending(draft)


def _attention(draft: Draft) -> None:
    steps.begin(draft, ["sequence"])
    kind = _attend(draft)
    draft.title = "attention", f"A residual block around multi-head {kind}."
    if draft.chance(40):
        draft.title = "transformer_layer", f"A transformer layer: {kind}, and then a two-layer {_feed_forward(draft)}."


def _token_mixer(draft: Draft) -> None:
    steps.begin(draft, ["sequence"])
    skip = _keep(draft)
    steps.norm(draft)
    length = draft.shape[0]
    layer = draft.layer("mix", "nn.Linear({0}, {0})", length)
    draft.step("mix", "", f"{layer}(x.transpose(1, 2)).transpose(1, 2)", terms=length.value)
    steps.activation(draft, usual=True)
    _add(draft, skip)
    draft.title = "token_mixer", "A residual block that mixes the tokens with a linear layer."
    if draft.chance(50):
        draft.title = (
            "mixer_layer",
            f"Mixes the tokens with a linear layer, then the features with one {_feed_forward(draft)}.",
        )


def _attention_pooling(draft: Draft) -> None:
    steps.begin(draft, ["sequence"])
    tokens, features = _keep(draft, "tokens"), draft.features
    if draft.chance(50):
        steps.norm(draft)
    steps.linear(draft, steps.width(draft, "hidden_dim"))
    steps.activation(draft, usual=True)
    draft.write(
        f"weights = F.softmax({draft.layer('score', 'nn.Linear({}, 1, bias=False)', draft.features)}(x), dim=1)"
    )
    draft.step("pool", "", f"(weights * {tokens}).sum(dim=1)", [features])
    if draft.chance(50):
        steps.norm(draft)
    draft.title = "attention_pooling", "Pools a sequence into one vector, with weights that a small network gives."


def _recurrent_cell(draft: Draft) -> None:
    steps.begin(draft, ["rows"])
    features, hidden, reset = draft.features, steps.width(draft, "hidden_dim"), draft.chance(50)
    state = draft.input("state", [BATCH, hidden])
    if draft.chance(30):
        steps.norm(draft)
    gates = ["update", "reset"] if reset else ["update"]
    draft.write(f"joined = torch.cat([x, {state}], dim=1)")
    for gate in gates:
        draft.write(
            f"{gate} = torch.sigmoid({draft.layer(gate, 'nn.Linear({0} + {1}, {1})', features, hidden)}(joined))"
        )
    seen = f"torch.cat([x, reset * {state}], dim=1)" if reset else "joined"
    draft.write(f"candidate = {draft.layer('candidate', 'nn.Linear({0} + {1}, {1})', features, hidden)}({seen})")
    joined = features.value + hidden.value
    draft.cost([Size("joined", joined)])
    code = f"torch.lerp({state}, {steps.activated(draft, 'candidate')}, update)"
    draft.step("cell", "", code, [hidden], (len(gates) + 1) * joined)
    draft.title = (
        "recurrent_cell",
        f"One step of a recurrent cell with {'update and reset gates' if reset else 'one gate'}.",
    )


def _residual_convolutions(draft: Draft) -> None:
    steps.begin(draft, steps.GRIDS)
    skip, channels = _keep(draft), draft.features
    steps.convolution(draft, draft.choice(("same", "dilated", "pointwise")), steps.width(draft, "hidden_channels"))
    steps.norm(draft)
    steps.activation(draft, usual=True)
    steps.convolution(draft, "same", channels)
    if draft.chance(50):
        steps.norm(draft)
    if excited := draft.chance(30):
        _excite(draft)
    _add(draft, skip)
    if draft.chance(50):
        steps.activation(draft, usual=True)
    draft.title = "residual_block", f"A residual block of two convolutions{' with channel attention' * excited}."


def _separable_convolution(draft: Draft) -> None:
    steps.begin(draft, steps.GRIDS)
    channels, inverted = draft.features, draft.chance(50)
    skip = _keep(draft) if inverted else ""
    if inverted:
        steps.convolution(draft, "pointwise", draft.constant("hidden_channels", 2 * channels.value))
        steps.activation(draft, usual=True)
    steps.convolution(draft, "depthwise")
    steps.norm(draft)
    steps.activation(draft, usual=True)
    if excited := draft.chance(40):
        _excite(draft)
    steps.convolution(draft, "pointwise", channels if inverted else None)
    name, words = "separable_convolution", "A depthwise-separable convolution"
    if inverted:
        _add(draft, skip)
        name, words = "inverted_residual", "An inverted residual block"
    draft.title = name, f"{words}{' with channel attention' * excited}."


def _stem(draft: Draft) -> None:
    steps.begin(draft, steps.GRIDS)
    steps.convolution(draft, draft.choice(("same", "strided", "valid")), steps.width(draft, "hidden_channels"))
    steps.norm(draft)
    steps.activation(draft, usual=True)
    steps.resampling(draft)
    steps.convolution(draft, draft.choice(("same", "pointwise", "depthwise")))
    steps.activation(draft, usual=True)
    if draft.chance(50):
        steps.reduction(draft)


BLOCKS = (
    *(_mlp, _classifier, _attention, _attention, _token_mixer, _attention_pooling, _recurrent_cell),
    *(_residual_convolutions, _separable_convolution, _stem),
)


def _keep(draft: Draft, name: str = "skip") -> str:
    draft.write(f"{name} = x")
    return name


def _add(draft: Draft, skip: str) -> None:
    draft.step("add", "", f"x + {skip}")


def _feed_forward(draft: Draft) -> str:
    skip, features, norm_first, gated = _keep(draft), draft.features, draft.chance(65), draft.chance(50)
    hidden = draft.constant("hidden_dim", draft.choice((2, 3, 4) if draft.shape[1:] else (2,)) * features.value)
    if norm_first:
        steps.norm(draft)
    if gated:
        gate, up = (draft.layer(name, "nn.Linear({}, {}, bias=False)", features, hidden) for name in ("gate", "up"))
        draft.write(f"gate = {gate}(x)")
        code = f"{steps.activated(draft, 'gate')} * {up}(x)"
        draft.step("gate", "", code, [*draft.shape[:-1], hidden], 2 * features.value)
    else:
        steps.linear(draft, hidden)
        steps.activation(draft, usual=True)
    steps.linear(draft, features)
    _add(draft, skip)
    if not norm_first:
        steps.norm(draft)
    return "gated MLP" if gated else "MLP"


def _attend(draft: Draft) -> str:
    (length, features), skip, norm_first = draft.shape, _keep(draft), draft.chance(65)
    heads, head = draft.size("num_heads", (2, 4), (4, 16)), draft.size("head_dim", (16, 32), (32, 128))
    if norm_first:
        steps.norm(draft)
    qkv = draft.layer("qkv", "nn.Linear({}, 3 * {} * {})", features, heads, head)
    count = draft.layer("heads", "{}", heads)
    draft.write(
        "batch, length, _ = x.shape",
        f"q, k, v = {qkv}(x).view(batch, length, 3, {count}, -1).permute(2, 0, 3, 1, 4)",
    )
    draft.cost([length, heads, head, Size("three", 3)], features.value)
    if draft.chance(30):
        draft.write("q, k = F.rms_norm(q, q.shape[-1:]), F.rms_norm(k, k.shape[-1:])")
    draft.write("scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5")
    draft.cost([heads, length, length], 2 * head.value)
    kind = draft.choice(("", "causal ", "causal ", "sliding-window ", "distance-biased "))
    if kind:
        draft.write("position = torch.arange(length, device=x.device)", "distance = position[:, None] - position")
    if kind == "distance-biased ":
        draft.write(f"scores = scores - {draft.choice((0.02, 0.05, 0.1))} * distance.abs()")
    elif kind:
        hidden = "distance < 0" if kind == "causal " else f"distance.abs() > {draft.choice((8, 15, 24))}"
        draft.write(f'scores = scores.masked_fill({hidden}, float("-inf"))')
    draft.write("x = (F.softmax(scores, dim=-1) @ v).transpose(1, 2).flatten(2)")
    out = draft.layer("out", "nn.Linear({} * {}, {})", heads, head, features)
    draft.step("attention", "", f"{out}(x)", terms=heads.value * head.value)
    _add(draft, skip)
    if not norm_first:
        steps.norm(draft)
    return f"{kind}self-attention"


def _excite(draft: Draft) -> None:
    rank = len(draft.shape) - 1
    squeeze = draft.layer("squeeze", "nn.Linear({0}, {0} // 2)", draft.features)
    excite = draft.layer("excite", "nn.Linear({0} // 2, {0})", draft.features)
    draft.write(f"weights = torch.sigmoid({excite}(F.silu({squeeze}(x.flatten(2).mean(dim=2)))))")
    draft.step("excite", "", f"x * weights[:, :{', None' * rank}]")
